"""Compiling a function whole or not at all.

Compiled and eager code round differently, so for a resumed run to match an unbroken one, the choice between them may
not depend on what this process has seen. Hence no graph breaks and no recompilation: a function is compiled once for
each layout that its caller names, and a failure is final and is stored with the checkpoints.
"""

import re
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from onward.cluster.signals import children_shielded
from onward.cluster.watch import pulse
from onward.engine.memory import is_out_of_memory

CHANGED_STATE = "it reads a Python value that changed between steps"
SIDE_EFFECTS = "it, or the model, changes Python objects (appends to a list, sets an attribute)"
COMPILER_FAILED = "the compiler failed"  # perhaps for want of disk or a header, so a restart tries again
ABOUT_PYTHON = (CHANGED_STATE, SIDE_EFFECTS)  # failures that compiling less of the step would not avoid


class Captured:
    """Calls `function` compiled, or says why it cannot: `failures[name]`, shared by the run, holds the reason."""

    def __init__(self, function: Callable[..., Any], name: str, failures: dict[str, str], graphs: bool) -> None:
        self.function, self.name, self.failures, self.graphs = function, name, failures, graphs
        self.programs: dict[Hashable, _Program] = {}

    @property
    def failure(self) -> str | None:
        return self.failures.get(self.name)

    def __call__(self, layout: Hashable, *arguments: Any) -> Any:
        """The function's result, or None if it could not be compiled, in which case nothing has run."""
        if self.name in self.failures:
            return None
        if (program := self.programs.get(layout)) is None:
            program = self.programs[layout] = _Program(self.function, self.graphs)
        try:
            return program(*arguments)
        except Exception as error:
            if program.started or is_out_of_memory(error):
                raise
            self.failures[self.name] = CHANGED_STATE if program.warm else _reason(error)
            self.programs.clear()
            return None


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class _Program:
    def __init__(self, function: Callable[..., Any], graphs: bool) -> None:
        self.function, self.graphs = function, graphs
        self.warm = self.started = False
        # Dynamo caches by code object. A copy gives this program a cache, and a recompilation limit, of its own.
        entry = types.FunctionType(_call.__code__.replace(), globals())
        self.compiled = torch.compile(entry, backend=self._backend, fullgraph=True, dynamic=False)

    def __call__(self, *arguments: Any) -> Any:
        self.started = False
        if self.warm:
            return self.compiled(self.function, *arguments)
        with (
            pulse.patient(),
            # Python state is not checkpointed, so code that changes it would compile differently after a restart.
            torch._dynamo.config.patch(trace_autograd_ops=True, side_effect_replay_policy="error"),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            result = self.compiled(self.function, *arguments)
        self.warm = True
        return result

    def _backend(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        from onward.engine.lowering import lower  # imports Inductor, which takes seconds

        if self.warm:
            raise RuntimeError(CHANGED_STATE)
        with children_shielded():  # or a stop signal would kill the compiler, and the step would run in another tier
            lowered = lower(graph, inputs, self.graphs)

        def run(*values: Any) -> Any:
            self.started = True
            return lowered(*values)

        return run


def keep_in_place(tensors: Sequence[Tensor]) -> None:
    """Promise that tensors keep their address, without which a CUDA graph may not write to them."""
    for tensor in tensors:
        if tensor.is_cuda:
            torch._dynamo.mark_static_address(tensor)


def _reason(error: Exception) -> str:
    """The first line of the compiler's complaint, and the last line of the user's code that it names."""
    text = str(error).strip() or type(error).__name__
    if "side effects happened" in text:
        return SIDE_EFFECTS
    if isinstance(error, torch._dynamo.exc.BackendCompilerFailed):
        return f"{COMPILER_FAILED} ({' '.join(text.splitlines()[:2]).strip()[:200]})"
    places = re.findall(r'File "([^"]+)", line (\d+)', text.partition("from user code")[2])
    own = [f" at {file}:{line}" for file, line in places if not re.search(r"[/\\](torch|onward[/\\]engine)[/\\]", file)]
    return text.splitlines()[0].rstrip(":. ")[:200] + "".join(own[-1:])
