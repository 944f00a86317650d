"""The merger's two chains of steps, each with its own backward pass.

A table has hundreds of cells, and autograd would spend its time on some thirty small operations for each. Here the
loops hold only what depends on the step before, and nothing of the size cells × positions × width is ever stored.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable


class AlternatingGRU(torch.autograd.Function):
    """The states of two GRU cells that take turns, [T, 2, B, D].

    Args:
        inputs: Their input gates, [T, 2, B, 3D]. start: The first state, [B, D].
        weights, biases: Those of their hidden gates, [2, 3D, D] and [2, 3D].
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, start: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
        width, cells = start.shape[1], list(zip(weights.mT, biases, strict=True))
        states, given = [start], inputs.flatten(0, 1)
        for number, (gates, news) in enumerate(zip(*given.split(2 * width, 2), strict=True)):
            weight, bias = cells[number % 2]
            own_gates, own_news = torch.addmm(bias, states[-1], weight).split_with_sizes((2 * width, width), 1)
            reset, keep = (gates + own_gates).sigmoid_().chunk(2, 1)
            states.append(torch.addcmul(news, reset, own_news).tanh_().lerp_(states[-1], keep))
        stacked = torch.stack(states)
        ctx.save_for_backward(inputs, stacked, weights, biases)
        return stacked[1:].unflatten(0, (-1, 2))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor, ...]:
        inputs, stacked, weights, biases = ctx.saved_tensors
        before = stacked[:-1].view(d_states.shape)
        given = inputs.unflatten(3, (3, -1))
        own = (torch.einsum("tcbd,cgd->tcbg", before, weights) + biases[:, None]).view(given.shape)
        reset, keep = (given + own)[..., :2, :].sigmoid().unbind(3)
        new = (given[..., 2, :] + reset * own[..., 2, :]).tanh()
        # What a state's gradient is multiplied by, to give those of its three gates.
        to_new, to_keep = (1 - keep) * (1 - new * new), (before - new) * keep * (1 - keep)
        to_reset = to_new * own[..., 2, :] * reset * (1 - reset)
        to_own = torch.stack([to_reset, to_keep, to_new * reset], 3)

        steps = zip(*(part.flatten(0, 1) for part in (d_states, keep, to_own)), strict=True)
        carried, totals, cells = torch.zeros_like(stacked[0]), [], weights.unbind()
        for number, (direct, kept, factors) in reversed(list(enumerate(steps))):
            totals.append(total := direct + carried)
            carried = torch.addmm(total * kept, (total[:, None] * factors).flatten(1), cells[number % 2])
        d_totals = torch.stack(totals[::-1]).view(d_states.shape)[..., None, :]
        d_own = (d_totals * to_own).flatten(3)
        d_inputs = (d_totals * torch.stack([to_reset, to_keep, to_new], 3)).flatten(3)
        return d_inputs, carried, torch.einsum("tcbg,tcbd->cgd", d_own, before), d_own.sum((0, 2))


def windows(maps: Tensor, side: int) -> Tensor:
    """A view [..., R, C, side, side × 2] of maps [..., R + side − 1, C + side − 1, 2], which have a border of zeros."""
    return maps.flatten(-2).unfold(-2, side, 1).unfold(-2, 2 * side, 2)


def hidden(keys: Tensor, queries: Tensor, near: Tensor, kernels: Tensor) -> Tensor:
    """[B, N, D], from keys [B, N, D], queries [B, 1, D], and each position's window on the two maps, [B, N, K]."""
    return torch.matmul(near, kernels).add_(keys).add_(queries).tanh_()


class Pointing(torch.autograd.Function):
    """Each step's logit for each grid position, [T, B, R × C]. It is 0 after a table's last cell.

    Args:
        keys: [B, R × C, D]. queries: [T, B, D]. vector: [D].
        kernels: [side, side, 2, D], over the last step's attention and over what is covered.
        layout: [B, R, C], the step that covers each position, or −1 for padding.
        active: For each step, how many of the tables, from the first, have not ended.
    """

    @staticmethod
    def forward(
        ctx: Any, keys: Tensor, queries: Tensor, vector: Tensor, kernels: Tensor, layout: Tensor, active: Sequence[int]
    ) -> Tensor:
        (count, rows, columns), side, steps = layout.shape, len(kernels), len(queries)
        maps = keys.new_zeros(steps + 1, count, rows + side - 1, columns + side - 1, 2)
        attention, covered = maps[:, :, side // 2 :, side // 2 :][:, :, :rows, :columns].unbind(4)
        covered.copy_((layout >= 0) & (layout < torch.arange(steps + 1, device=keys.device).view(-1, 1, 1, 1)))
        outside = torch.where(layout.flatten(1) < 0, -torch.inf, 0).to(keys.dtype)
        logits, views, flat = keys.new_zeros(steps, count, rows * columns), windows(maps, side), kernels.flatten(0, 2)
        for step, size in enumerate(active):
            near = views[step, :size].reshape(size, rows * columns, -1)
            own = logits[step, :size] = hidden(keys[:size], queries[step, :size, None], near, flat) @ vector
            attention[step + 1, :size] = (own + outside[:size]).softmax(1).view(size, rows, columns)
        ctx.save_for_backward(keys, queries, vector, kernels, maps)
        ctx.active, ctx.shape = active, (rows, columns)
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, ...]:
        (keys, queries, vector, kernels, maps), (rows, columns) = ctx.saved_tensors, ctx.shape
        side, flat = len(kernels), kernels.flatten(0, 2)
        attention = maps[:, :, side // 2 :, side // 2 :][:, :, :rows, :columns, 0].flatten(2)
        views, to_attention = windows(maps, side), kernels[:, :, 0].flatten(0, 1) * vector
        d_logits = d_logits.clone(memory_format=torch.contiguous_format)
        # All three lack their factor `vector` until the end.
        d_keys, d_queries, d_kernels = torch.zeros_like(keys), torch.zeros_like(queries), torch.zeros_like(flat)
        d_vector = torch.zeros_like(vector)
        for step, size in reversed(list(enumerate(ctx.active))):
            near, own = views[step, :size].reshape(size, rows * columns, -1), d_logits[step, :size, :, None]
            values = hidden(keys[:size], queries[step, :size, None], near, flat)
            d_vector.addmv_(values.flatten(0, 1).T, own.flatten())
            d_sums = torch.ops.aten.tanh_backward(own.expand_as(values), values)
            d_keys[:size].add_(d_sums)
            torch.sum(d_sums, 1, out=d_queries[step, :size])
            d_kernels.addmm_(near.flatten(0, 1).T, d_sums.flatten(0, 1))
            if step:
                d_attention = F.fold(to_attention @ d_sums.mT, (rows, columns), side, padding=side // 2).view(size, -1)
                earlier = torch._softmax_backward_data(d_attention, attention[step, :size], 1, keys.dtype)
                d_logits[step - 1, :size].add_(earlier)
        return d_keys * vector, d_queries * vector, d_vector, (d_kernels * vector).view(kernels.shape), None, None
