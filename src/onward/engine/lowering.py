"""Handing a captured graph to Inductor."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from onward import keyed


def lower(graph: torch.fx.GraphModule, inputs: list[Any], cuda_graphs: bool) -> Callable[..., Any]:
    options: dict[str, Any] = {"triton.cudagraphs": True} if cuda_graphs else {}
    if not any(isinstance(value, Tensor) and not value.is_cpu for value in inputs):
        options["pre_grad_custom_pass"] = _VectorDropout()
    return torch._inductor.compile(graph, inputs, options)


def _dropout(x: Tensor, p: float) -> Tensor:
    return keyed.dropout(x, p, torch.randint(2**62, x.shape[:1], device=x.device))


class _VectorDropout(CustomGraphPass):
    """On a CPU, Inductor draws dropout masks one value at a time. The hash in `keyed` is vectorised."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=F.dropout):
            call = inspect.signature(F.dropout).bind(*node.args, **node.kwargs)
            call.apply_defaults()
            x, p, training, inplace = call.arguments.values()
            example = x.meta.get("example_value")
            static = example is not None and example.ndim > 1 and all(isinstance(n, int) for n in example.shape)
            if static and training is True and inplace is False and isinstance(p, float) and 0 < p < 1:
                node.target, node.args, node.kwargs = _dropout, (x, p), {}

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__, keyed.__file__))
