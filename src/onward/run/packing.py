"""Nested state as a JSON tree plus named tensors, which is all that a checkpoint may hold."""

import base64
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.errors import OnwardError


def is_sharded(value: Any) -> bool:
    """Whether this is a `DTensor`, asked without the second that importing that class takes."""
    return hasattr(value, "_local_tensor")


def pack(value: Any, store: Callable[[str, Tensor], None], path: str = "") -> Any:
    """The tree for `value`. Each tensor goes to `store`, under its path. Every JSON object in the tree is a tag."""

    def child(key: object, item: Any) -> Any:
        return pack(item, store, f"{path}/{key}" if path else str(key))

    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and value.is_sparse:
        return {"sparse": child("coo", [value._indices(), value._values(), list(value.shape)])}
    if is_sharded(value):
        store(path, value.detach())
        return {"rows": [path, list(value.shape)]}
    if isinstance(value, Tensor):
        store(path, value.detach())
        return {"tensor": path}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": [child("bytes", torch.tensor(value.ravel().view(np.uint8))), value.dtype.str, value.shape]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        pairs = [[child("key", key), child(key, item)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple | set):
        items = [child(index, item) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple" if isinstance(value, tuple) else "set": items}
    raise OnwardError(
        f"{path} is a {type(value).__name__}, which cannot be saved without pickling it. "
        "Make its state_dict return tensors, arrays, numbers, strings, lists and dicts."
    )


def unpack(tree: Any, fetch: Callable[[str, list[int] | None], Any]) -> Any:
    """`fetch` gets a tensor's path, and its whole shape if its rows lie in the files of several processes."""
    if isinstance(tree, list):
        return [unpack(item, fetch) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((tag, content),) = tree.items()
    if tag in ("tensor", "rows"):
        return fetch(content, None) if tag == "tensor" else fetch(*content)
    return _BUILDERS[tag](unpack(content, fetch))


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
    "array": lambda parts: parts[0].numpy().view(parts[1]).reshape(parts[2]),
    "bytes": base64.b64decode,
    "counter": lambda pairs: Counter(dict(pairs)),
    "dict": dict,
    "tuple": tuple,
    "set": set,
}
