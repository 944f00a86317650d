"""Compiling a function whole or not at all.

Compiled and eager code round differently, so for a resumed run to match an unbroken one, the choice between them may
not depend on what this process has seen. Hence no graph breaks and no recompilation: a function is compiled once for
each layout that its caller names, and a failure is final and is stored with the checkpoints.
"""

import contextlib
import re
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from onward.cluster.signals import children_shielded
from onward.cluster.watch import pulse
from onward.engine.memory import is_out_of_memory
from onward.engine.shapes import Varying
from onward.products import gain_in, with_onednn

CHANGED_STATE = "it reads a Python value that changed between steps"
SIDE_EFFECTS = "it, or the model, changes Python objects (appends to a list, sets an attribute)"
COMPILER_FAILED = "the compiler failed"  # perhaps for want of disk or a header, so a restart tries again
CHANGED_SIZE = "it branches on a size that varies, or reads a Python value that changed"
ABOUT_PYTHON = (CHANGED_STATE, CHANGED_SIZE, SIDE_EFFECTS)  # failures that compiling less of the step would not avoid


class Captured:
    """Calls `function` compiled, or says why it cannot: `failures[name]`, shared by the run, holds the reason."""

    def __init__(self, function: Callable[..., Any], name: str, failures: dict[str, str], graphs: bool) -> None:
        self.function, self.name, self.failures, self.graphs = function, name, failures, graphs
        self.programs: dict[Hashable, _Program] = {}
        self.used_onednn = False  # in the last call, as its backward pass should too

    @property
    def failure(self) -> str | None:
        return self.failures.get(self.name)

    def __call__(self, layout: Hashable, *arguments: Any) -> Any:
        """The function's result, or None if it could not be compiled, in which case nothing has run. With a `Varying`
        layout, the last argument is the batch.
        """
        if self.name in self.failures:
            return None
        varying = layout if isinstance(layout, Varying) else None
        if (program := self.programs.get(layout)) is None:
            # A CUDA graph would be recorded, and kept, for each size.
            program = self.programs[layout] = _Program(self.function, self.graphs and not varying)
        try:
            if varying and not program.warm:
                program.prepare(repr(varying), *arguments[:-1], varying.stand_in(arguments[-1]))
            result, self.used_onednn = program(*arguments), program.uses_onednn
            return result
        except Exception as error:
            if program.started or is_out_of_memory(error):
                raise
            self.failures[self.name] = (
                _reason(error) if not program.warm else CHANGED_SIZE if varying else CHANGED_STATE
            )
            self.programs.clear()
            return None


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class _Prepared(Exception):
    pass


class _Program:
    def __init__(self, function: Callable[..., Any], graphs: bool) -> None:
        self.function, self.graphs = function, graphs
        self.warm = self.started = self.preparing = self.uses_onednn = False
        # Dynamo caches by code object. A copy gives this program a cache, and a recompilation limit, of its own.
        entry = types.FunctionType(_call.__code__.replace(), globals())
        self.compiled = torch.compile(entry, backend=self._backend, fullgraph=True, dynamic=False)

    def __call__(self, *arguments: Any) -> Any:
        self.started = False
        if self.warm:
            return self.compiled(self.function, *arguments)
        with (
            pulse.patient(),
            _kernels_searched(self.graphs),
            torch._dynamo.config.patch(trace_autograd_ops=True),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            result = self.compiled(self.function, *arguments)
        self.warm = True
        return result

    def prepare(self, tag: str, *arguments: Any) -> None:
        """Compile without running. Code is tuned to the sizes that it is compiled for, so the cache must know them."""
        self.preparing = True
        with contextlib.suppress(_Prepared), torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
            self(*arguments)
        self.warm, self.preparing = True, False

    def _backend(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        from onward.engine.lowering import lower  # imports Inductor, which takes seconds

        if self.warm:
            raise RuntimeError(CHANGED_STATE)
        if _changes_python_objects():
            raise RuntimeError(SIDE_EFFECTS)
        self.uses_onednn = gain_in(graph.graph)
        with children_shielded():  # or a stop signal would kill the compiler, and the step would run in another tier
            lowered = lower(graph, inputs, self.graphs)

        def run(*values: Any) -> Any:
            if self.preparing:
                raise _Prepared
            self.started = True
            return with_onednn(lowered, *values) if self.uses_onednn else lowered(*values)

        return run


@contextlib.contextmanager
def _kernels_searched(fixed_on_gpu: bool) -> Iterator[None]:
    """cuDNN times its kernels for a program's shapes and remembers the best, without doing so for every other shape."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark
    cudnn.benchmark = before or (fixed_on_gpu and not torch.are_deterministic_algorithms_enabled())
    try:
        yield
    finally:
        cudnn.benchmark = before


def _changes_python_objects() -> bool:
    """Whether the code being traced does. They are not checkpointed, so it would compile differently after a restart.
    Each model of `transformers` sets a collector of its outputs, but also puts it back.
    """
    effects = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.side_effects
    sources = (repr(variable.source) for variable in effects._get_modified_vars() if _existed(variable))
    return any("output_capturing" not in source for source in sources)


def _existed(variable: Any) -> bool:
    kinds = torch._dynamo.variables.base
    return isinstance(variable.mutation_type, kinds.AttributeMutationExisting | kinds.ValueMutationExisting)


def keep_in_place(tensors: Sequence[Tensor]) -> None:
    """Promise that tensors keep their address, without which a CUDA graph may not write to them."""
    for tensor in tensors:
        if tensor.is_cuda:
            torch._dynamo.mark_static_address(tensor)


def _reason(error: Exception) -> str:
    """The first line of the compiler's complaint, and the last line of the user's code that it names."""
    text = str(error).strip() or type(error).__name__
    if SIDE_EFFECTS in text:
        return SIDE_EFFECTS
    if "Constraints violated" in text:
        return CHANGED_SIZE
    if isinstance(error, torch._dynamo.exc.BackendCompilerFailed):
        return f"{COMPILER_FAILED} ({' '.join(text.splitlines()[:2]).strip()[:200]})"
    places = re.findall(r'File "([^"]+)", line (\d+)', text.partition("from user code")[2])
    own = [f" at {file}:{line}" for file, line in places if not re.search(r"[/\\](torch|onward[/\\]engine)[/\\]", file)]
    return text.splitlines()[0].rstrip(":. ")[:200] + "".join(own[-1:])
