"""Where and how a run computes. Everything is decided by rule, so that a restart decides the same."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import psutil
import torch

from onward.cluster.placement import Placement, cpu_count
from onward.data.seeding import generators_preserved
from onward.engine.allocator import freed_memory_kept
from onward.errors import OnwardError
from onward.precision import tf32
from onward.products import quick_products
from onward.settings import Settings

HALF_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    workers: int

    @classmethod
    def choose(cls, settings: Settings, place: Placement) -> "Hardware":
        device = _device(settings.device, place)
        # On a CPU the cores are busy with arithmetic, and a spawned worker would need a main guard in the script.
        spare = (
            min(8, max(0, cpu_count() // place.local_size - 1))
            if device.type == "cuda" and sys.platform == "linux"
            else 0
        )
        return cls(device, settings.precision, spare if settings.workers is None else settings.workers)

    @property
    def widest(self) -> torch.dtype:
        return torch.float32 if self.device.type == "mps" else torch.float64

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision in HALF_PRECISIONS:
            return torch.autocast(self.device.type, HALF_PRECISIONS[self.precision])
        return contextlib.nullcontext()

    def memory_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return torch.mps.driver_allocated_memory() if self.device.type == "mps" else psutil.Process().memory_info().rss

    def why_not_compile(self, setting: str | bool) -> str | None:
        if setting is False:
            return "compile=false"
        if setting == "auto" and self.device.type == "mps":
            return "compilation for MPS is experimental; compile=true tries it"
        compiler = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))
        if self.device.type == "cpu" and not shutil.which(compiler):
            return f"the C++ compiler {compiler} was not found; install it, or name another in CXX"
        if self.device.type == "cuda" and not find_spec("triton"):
            return "Triton is not installed"
        return None

    def suited_to(self, weights: Iterable[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
        """The switches that depend on the models."""
        return quick_products(weights) if self.device.type == "cpu" else contextlib.nullcontext()

    @contextlib.contextmanager
    def configured(self, settings: Settings) -> Iterator[None]:
        """Set torch's process-wide switches for the run, and put them back afterwards."""
        with contextlib.ExitStack() as undo:

            def switch(owner: Any, name: str, value: Any) -> None:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

            if self.device.type == "cuda":
                if settings.deterministic:
                    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                    switch(torch.backends.cudnn, "benchmark", False)
                undo.enter_context(torch.cuda.device(self.device))
                undo.enter_context(tf32(self.precision == "tf32"))
            # A CPU needs this too: with several threads, the gradient of an indexing is summed in any order.
            if settings.deterministic or self.device.type == "cpu":
                undo.callback(
                    torch.use_deterministic_algorithms,
                    torch.are_deterministic_algorithms_enabled(),
                    warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
                )
                torch.use_deterministic_algorithms(True, warn_only=not settings.deterministic)
                switch(torch.utils.deterministic, "fill_uninitialized_memory", False)
            if self.device.type == "cpu":
                undo.enter_context(freed_memory_kept())
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(settings.threads or torch.get_num_threads())
            undo.enter_context(generators_preserved(self.device))
            undo.enter_context(torch.enable_grad())
            yield


def _device(name: str, place: Placement) -> torch.device:
    present = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if present["mps"] and place.size == 1 else "cpu"
    kind, _, index = name.partition(":")
    if kind not in present or not (index or "0").isdigit():
        raise OnwardError(f"device: {name!r} is none of auto, cpu, cuda, cuda:N and mps.")
    if int(index or 0) >= present[kind]:
        raise OnwardError(f"device: {name} is not available on this machine. Use device=auto.")
    if kind == "mps" and place.size > 1:
        raise OnwardError("device: several processes cannot share mps. Use one process, or device=cpu.")
    if kind == "cuda" and place.size > 1 and not index:  # Slurm may show each task only its own GPU
        return torch.device(kind, place.local_rank % present[kind])
    if kind == "cuda":
        return torch.device(kind, int(index) if index else torch.cuda.current_device())
    return torch.device(kind)
