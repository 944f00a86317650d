"""The diffusion transformer with two time inputs. Its tensors have the names of the released checkpoints."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onward import OnwardError
from onward.precision import unmixed
from onward.recipes.imm.config import Network
from onward.recipes.imm.layers import initialised

_TIME_CODE = 256
_SMALL = 0.02


class DiT(nn.Module):
    def __init__(self, config: Network, shape: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        (channels, side, _), width, patch = shape, config.width, config.patch
        if side % patch:
            raise OnwardError(f"network.patch={patch} does not divide the side, {side}. Change one of them.")
        self.classes, self.patch = classes, patch
        self.x_embedder = nn.ModuleDict({"proj": nn.Conv2d(channels, width, patch, patch)})
        self.x_embedder["proj"].weight = nn.Parameter(
            _linear(channels * patch**2, width).weight.detach().view(width, channels, patch, patch)
        )
        nn.init.zeros_(self.x_embedder["proj"].get_parameter("bias"))
        self.pos_embed = nn.Parameter(position_table(width, side // patch)[None])
        self.t_embedder, self.s_embedder = TimeEmbedder(width), TimeEmbedder(width)
        self.y_embedder = nn.ModuleDict({"embedding_table": nn.Embedding(classes + 1, width)})
        nn.init.normal_(self.y_embedder["embedding_table"].get_parameter("weight"), std=_SMALL)
        self.blocks = nn.ModuleList(Block(width, config.heads) for _ in range(config.depth))
        self.final_layer = Output(width, patch**2 * channels)

    def forward(
        self, x: Tensor, tau1: Tensor, tau2: Tensor, labels: Tensor, seeds: Tensor, edits: Tensor | None = None
    ) -> Tensor:
        with unmixed(tau1):
            condition = self.t_embedder(tau1) + self.s_embedder(tau2) + self.y_embedder["embedding_table"](labels)
            tokens = self.x_embedder["proj"](x).flatten(2).mT.contiguous() + self.pos_embed
        condition = F.silu(condition)
        for block in self.blocks:
            tokens = block(tokens, condition)
        across = x.shape[2] // self.patch
        patches = self.final_layer(tokens, condition).view(len(x), across, across, self.patch, self.patch, -1)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(x.shape)


class TimeEmbedder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        first, second = _linear(_TIME_CODE, width), _linear(width, width)
        for layer in (first, second):
            nn.init.normal_(layer.weight, std=_SMALL)
        self.mlp = nn.Sequential(first, nn.SiLU(), second)

    def forward(self, tau: Tensor) -> Tensor:
        angles = _angles(tau, _TIME_CODE // 2)
        return self.mlp(torch.cat([angles.cos(), angles.sin()], 1))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attn = nn.ModuleDict({"qkv": _linear(width, 3 * width), "proj": _linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": _linear(width, 4 * width), "fc2": _linear(4 * width, width)})
        self.adaLN_modulation = Modulation(width, 6)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.adaLN_modulation(condition)
        q, k, v = self.attn["qkv"](_modulate(x, shift, scale)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + gate * self.attn["proj"](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        hidden = F.gelu(self.mlp["fc1"](_modulate(x, mlp_shift, mlp_scale)), approximate="tanh")
        return x + mlp_gate * self.mlp["fc2"](hidden)


class Output(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.linear, self.adaLN_modulation = _linear(width, outputs, gain=0), Modulation(width, 2)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        with unmixed(x):
            return self.linear(_modulate(x, *self.adaLN_modulation(condition)))


class Modulation(nn.Module):
    def __init__(self, width: int, parts: int) -> None:
        super().__init__()
        self.parts = parts
        self.add_module("1", _linear(width, parts * width, gain=0))  # "0" was the SiLU, which all blocks share

    def forward(self, condition: Tensor) -> tuple[Tensor, ...]:
        with unmixed(condition):
            return self.get_submodule("1")(condition)[:, None].chunk(self.parts, 2)


def position_table(width: int, across: int) -> Tensor:
    """For each token, row by row: sines and cosines of its column, then of its row."""
    angles = _angles(torch.arange(across, dtype=torch.float64), width // 4)
    axis = torch.cat([angles.sin(), angles.cos()], 1).float()
    return torch.cat([axis.repeat(across, 1), axis.repeat_interleave(across, 0)], 1)


def _angles(values: Tensor, count: int) -> Tensor:
    return values[:, None] * 10_000 ** (-torch.arange(count, dtype=values.dtype, device=values.device) / count)


def _modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


def _linear(inputs: int, outputs: int, gain: float = 1) -> nn.Linear:
    return initialised(nn.Linear(inputs, outputs), gain)
