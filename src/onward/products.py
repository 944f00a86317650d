"""Matrix products at the full rate of an AMD processor with AVX-512.

Torch gives float32 products to MKL, which leaves AVX-512 unused on such a processor and so takes over twice as long as
oneDNN. The one way to have oneDNN take them is to allow it bfloat16, an offer that it takes up only with Intel's AMX.
So the switch is thrown by rule, and a product that needs all 24 bits confirms that nothing is lost.
"""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

#: A call to oneDNN costs some 10 µs more, which only a model with a weight of this many entries earns back.
_SMALLEST_GAINING = 2**14
#: These call the products on small blocks, where MKL is the quicker.
_BLOCKWISE = ("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward")

_BACKENDS: Any = torch.backends


def _mkl_is_slow() -> bool:
    found = getattr(torch.cpu, "get_capabilities", dict)()
    return "AMD" in found.get("cpu_name", "") and bool(found.get("avx512_bf16")) and _BACKENDS.mkl.is_available()


class Rate:
    halved = _mkl_is_slow()


@contextlib.contextmanager
def quick_products(weights: Iterable[Tensor]) -> Iterator[None]:
    """Does nothing if the user chose a precision, or if there is a GPU, to which the switch would allow TF32."""
    switches = _BACKENDS.mkldnn.matmul, _BACKENDS.cuda.matmul
    before = [switch.fp32_precision for switch in switches]
    gains = any(weight.ndim > 1 and weight.numel() >= _SMALLEST_GAINING for weight in weights)
    if not (gains and Rate.halved and set(before) <= {"none", "ieee"}) or torch.cuda.device_count():
        yield
        return
    with contextlib.ExitStack() as undo:
        for switch, value in zip(switches, before, strict=True):
            undo.callback(setattr, switch, "fp32_precision", value)
        undo.callback(torch.set_float32_matmul_precision, "highest")
        torch.set_float32_matmul_precision("medium")  # not oneDNN's switch alone, after which reading this one fails
        if _is_exact():
            undo.enter_context(_blockwise_with_mkl())
            undo.callback(setattr, Rate, "halved", True)
            Rate.halved = False
        else:
            undo.close()
        yield


def _is_exact() -> bool:
    values = torch.linspace(1, 2, 256 * 256, dtype=torch.float32, device="cpu").view(256, 256)
    with torch.autocast("cpu", enabled=False):
        return torch.equal(values @ torch.eye(256, dtype=torch.float32, device="cpu"), values)


@contextlib.contextmanager
def _blockwise_with_mkl() -> Iterator[None]:
    def with_mkl(kernel: Any, *arguments: Any, **options: Any) -> Any:
        switch = _BACKENDS.mkldnn.matmul
        before, switch.fp32_precision = switch.fp32_precision, "ieee"
        try:
            return kernel.call_boxed(*arguments, **options)
        finally:
            switch.fp32_precision = before

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            for name in _BLOCKWISE:
                library.impl(
                    name, partial(with_mkl, torch.library.get_kernel(f"aten::{name}", "CPU")), "CPU", with_keyset=True
                )
        yield
