"""Matrix products at the full rate of an AMD processor with AVX-512.

Torch gives float32 products to MKL, which leaves AVX-512 unused on such a processor and so takes over twice as long as
oneDNN. The one way to have oneDNN take them is to allow it bfloat16, an offer that it takes up only with Intel's AMX.
So that is allowed for the length of each product that gains, once one that needs all 24 bits has come out exact.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

#: oneDNN makes a kernel for each new shape, in about the time that MKL needs for this many multiplications.
_LARGE_PRODUCT = 2**26
#: Calling it then costs some 10 µs more than calling MKL.
_LARGE_REPEATED_PRODUCT = 2**20
#: Looking at a product's size costs microseconds, which a model without a weight of this many entries never earns back.
_LARGE_WEIGHT = 2**14
#: Each product, and where its first factor is among the arguments. Compiled code calls other forms of them.
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
_WRITTEN = _PRODUCTS | {"linear": 0, "matmul": 0}
#: These multiply small blocks, which MKL does sooner.
_BLOCKWISE = ("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward")

_BACKENDS: Any = torch.backends


def _mkl_is_slow() -> bool:
    found: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return "AMD" in found.get("cpu_name", "") and bool(found.get("avx512_bf16")) and _BACKENDS.mkl.is_available()


class Rate:
    halved = _mkl_is_slow()  # whether large products now run at half the processor's rate
    restored = False  # whether they would, but for `quick_products`
    thread = 0


@contextlib.contextmanager
def quick_products(weights: Iterable[Tensor]) -> Iterator[None]:
    """Does nothing if the user has chosen a precision for products."""
    Rate.thread = threading.get_ident()
    gains = Rate.halved and any(weight.ndim > 1 and weight.numel() >= _LARGE_WEIGHT for weight in weights)
    if not (gains and _BACKENDS.mkldnn.matmul.fp32_precision in ("none", "ieee") and _is_exact()):
        yield
        return
    kernel = partial(torch.library.get_kernel, dispatch_key="CPU")
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            for name, first in _PRODUCTS.items():
                library.impl(name, _by_size(kernel(f"aten::{name}").call_boxed, first), "CPU", with_keyset=True)
            for name in _BLOCKWISE:
                library.impl(name, partial(_at, "ieee", kernel(f"aten::{name}").call_boxed), "CPU", with_keyset=True)
        Rate.halved, Rate.restored = False, True
        try:
            yield
        finally:
            Rate.halved, Rate.restored = True, False


def gain_in(graph: torch.fx.Graph) -> bool:
    """Whether a captured program's products gain, taken together. Its shapes repeat, so far smaller ones do."""
    if not Rate.restored:
        return False
    sizes = []
    for node in graph.nodes:
        first = _WRITTEN.get(getattr(node.target, "__name__", str(node.target)))
        if first is not None and node.op.startswith("call") and len(node.args) > first:
            factor, result = (each.meta["example_value"] for each in (node.args[first], node))
            sizes.append(result.numel() * factor.shape[-1])
    varying = not all(isinstance(size, int) for size in sizes)
    return varying or sum(sizes) >= _LARGE_REPEATED_PRODUCT * len(sizes)


def with_onednn(function: Callable[..., Any], *arguments: Any) -> Any:
    return _at("bf16", function, *arguments)


def _by_size(kernel: Callable[..., Tensor], first: int) -> Callable[..., Tensor]:
    def product(keys: Any, *arguments: Any, **options: Any) -> Tensor:
        second = arguments[first + 1]
        if not second.ndim or arguments[first].numel() * second.shape[-1] < _LARGE_PRODUCT:
            return kernel(keys, *arguments, **options)
        return _at("bf16", kernel, keys, *arguments, **options)

    return product


def _at(precision: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if threading.get_ident() != Rate.thread:  # the switch is the whole process's, so only one may throw it
        return function(*arguments, **options)
    before = torch._C._get_fp32_precision_getter("mkldnn", "matmul")
    torch._C._set_fp32_precision_setter("mkldnn", "matmul", precision)
    try:
        return function(*arguments, **options)
    finally:
        torch._C._set_fp32_precision_setter("mkldnn", "matmul", before)


def _is_exact() -> bool:
    values = torch.linspace(1, 2, 256 * 256, dtype=torch.float32, device="cpu").view(256, 256)
    with torch.autocast("cpu", enabled=False):
        return torch.equal(_at("bf16", torch.mm, values, torch.eye(256, dtype=torch.float32, device="cpu")), values)
