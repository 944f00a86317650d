"""Handing a captured graph to Inductor, with what it does badly on a CPU rewritten."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, PatternMatcherPass, register_graph_pattern

from onward import keyed

aten = torch.ops.aten


class _Rewrites(CustomGraphPass):
    def __init__(self) -> None:
        self.patterns = PatternMatcherPass()

    def of(self, operation: Any) -> Callable[[Callable[..., None]], Any]:
        return register_graph_pattern(CallFunctionVarArgs(operation), pass_dict=self.patterns)  # type: ignore[arg-type]

    def __call__(self, graph: torch.fx.Graph) -> None:
        self.patterns.apply(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__, keyed.__file__))


_early, _late = _Rewrites(), _Rewrites()


def lower(graph: torch.fx.GraphModule, inputs: list[Any], cuda_graphs: bool) -> Callable[..., Any]:
    options: dict[str, Any] = {"triton.cudagraphs": True} if cuda_graphs else {}
    if not any(isinstance(value, Tensor) and not value.is_cpu for value in inputs):
        options |= {"joint_custom_pre_pass": _early, "post_grad_custom_post_pass": _late}
    return torch._inductor.compile(graph, inputs, options)


@_early.of(aten.rand.default)
def _vector_draws(match: Match, size: list[Any], **_: Any) -> None:
    """Inductor draws one value at a time, as for each dropout mask. The hash in `keyed` is vectorised."""

    def draw(size: list[int]) -> Tensor:
        return keyed.uniform(torch.randint(2**62, size[:1]), *size[1:])

    if len(size) > 1 and match.output_node().meta["val"].dtype == torch.float32:
        match.replace_by_example(draw, [size])


@_late.of(aten.addmm.default)
def _bias_apart(match: Match, *operands: Any, **factors: Any) -> None:
    """The bias joins the kernel that follows, where `addmm` would first spread it over the result."""
    if not factors and match.output_node().meta["val"].dtype == torch.float32:
        match.replace_by_example(lambda bias, first, second: first @ second + bias, operands)


@torch.library.custom_op("onward::unpool", mutates_args=())
def _unpool(gradient: Tensor, indices: Tensor, height: int, width: int) -> Tensor:
    """Adds each gradient at its index, with the channels last. Of the input, torch's kernel needs only the shape."""
    like = _unpooled(gradient, indices, height, width)
    given = (each.contiguous().movedim(3, 1) for each in (gradient, like, indices))
    return aten.adaptive_max_pool2d_backward(*given).movedim(1, 3).contiguous()


def _unpooled(gradient: Tensor, indices: Tensor, height: int, width: int) -> Tensor:
    return gradient.new_empty(gradient.shape[0], height, width, gradient.shape[3])


_unpool.register_fake(_unpooled)


@_late.of(aten.max_pool2d_with_indices_backward.default)
def _unpool_with_torch(match: Match, gradient: Any, x: Any, *options: Any) -> None:
    """Inductor's own loop searches the windows, one value at a time."""

    def unpool(gradient: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        last = (each.movedim(1, 3).contiguous() for each in (gradient, indices))
        return _unpool(*last, *x.shape[2:]).movedim(3, 1)

    if x.meta["val"].ndim == 4:
        match.replace_by_example(unpool, [gradient, x, options[-1]])
