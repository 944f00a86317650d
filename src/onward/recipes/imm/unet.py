"""The DDPM++ UNet with two time inputs. Its tensors have the names of the released checkpoints."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onward import OnwardError, keyed, winograd
from onward.precision import unmixed
from onward.recipes.imm.augment import EDITS
from onward.recipes.imm.config import Network
from onward.recipes.imm.layers import initialised
from onward.recipes.imm.process import Salt

_HALF = math.sqrt(0.5)
_NEARLY_ZERO = 1e-5
_RESAMPLE: dict[str, Callable[[Tensor], Tensor]] = {
    "same": lambda x: x,
    "down": lambda x: F.avg_pool2d(x, 2),
    "up": lambda x: F.interpolate(x, scale_factor=2),
}


class UNet(nn.Module):
    def __init__(self, config: Network, shape: tuple[int, int, int], classes: int, augmented: bool) -> None:
        super().__init__()
        self.classes, self.patch, self.base = classes, config.patch, config.width
        widths = [config.width * factor for factor in config.multipliers]
        if shape[1] % (unit := config.patch * 2 ** (len(widths) - 1)):
            raise OnwardError(
                f"This UNet needs a side that is a multiple of {unit}, not {shape[1]}. Change data.side, or shorten "
                "network.multipliers."
            )
        channels, sides = shape[0] * config.patch**2, [shape[1] // config.patch >> i for i in range(len(widths))]
        code, embedding = config.width, 4 * config.width
        self.map_label = _linear(classes, code) if classes else None
        self.map_augment = _linear(EDITS, code, bias=False) if augmented else None
        self.map_layer0, self.map_layer1 = _linear(code, embedding), _linear(embedding, embedding)
        self.map_layer0_s, self.map_layer1_s = _linear(code, embedding), _linear(embedding, embedding)

        self.enc, self.dec = nn.ModuleDict(), nn.ModuleDict()
        width, skips = config.width, [config.width]

        def add(to: nn.ModuleDict, side: int, name: str, inputs: int, outputs: int, attends: bool = False) -> int:
            resample = name if name in _RESAMPLE else "same"
            salt = Salt.DROPOUT + len(self.enc) + len(self.dec)
            to[f"{side}x{side}_{name}"] = Block(inputs, outputs, embedding, resample, attends, config.dropout, salt)  # type: ignore[arg-type]
            return outputs

        self.enc[f"{sides[0]}x{sides[0]}_conv"] = _conv(channels, width, 3)
        for side, wanted in zip(sides, widths, strict=True):
            if side != sides[0]:
                skips.append(add(self.enc, side, "down", width, width))
            for i in range(config.depth):
                skips.append(width := add(self.enc, side, f"block{i}", width, wanted, side in config.attention))
        for side, wanted in zip(sides[::-1], widths[::-1], strict=True):
            for name in ("in0", "in1") if side == sides[-1] else ("up",):
                add(self.dec, side, name, width, width, attends=name == "in0")
            for i in range(config.depth + 1):
                attends = i == config.depth and side in config.attention
                width = add(self.dec, side, f"block{i}", width + skips.pop(), wanted, attends)
        self.dec[f"{sides[0]}x{sides[0]}_aux_norm"] = _norm(width)
        self.dec[f"{sides[0]}x{sides[0]}_aux_conv"] = _conv(width, channels, 3, _NEARLY_ZERO)
        winograd.adopt(self)

    def forward(
        self, x: Tensor, tau1: Tensor, tau2: Tensor, labels: Tensor, seeds: Tensor, edits: Tensor | None = None
    ) -> Tensor:
        condition = self.condition(tau1, tau2, labels, edits)
        (first, *down), (*up, (_, norm), (_, last)) = self.enc.values(), self.dec.items()
        skips = [first(F.pixel_unshuffle(x, self.patch).contiguous(memory_format=torch.channels_last))]
        for block in down:
            skips.append(block(skips[-1], condition, seeds))
        x = skips[-1]
        for name, block in up:
            x = block(torch.cat([x, skips.pop()], 1) if "block" in name else x, condition, seeds)
        return F.pixel_shuffle(last(F.silu(norm(x))), self.patch)

    def condition(self, tau1: Tensor, tau2: Tensor, labels: Tensor, edits: Tensor | None) -> Tensor:
        with unmixed(tau1):
            frequencies = torch.logspace(0, -1, self.base // 2, 10_000, dtype=tau1.dtype, device=tau1.device)
            angles = torch.stack([tau1, tau2])[..., None] * frequencies
            first, second = torch.cat([angles.sin(), angles.cos()], 2)
            if self.map_label is not None:
                one_hot = labels[:, None] == torch.arange(self.classes, device=labels.device)
                first = first + self.map_label(one_hot.to(first.dtype) * math.sqrt(self.classes))
            if self.map_augment is not None and edits is not None:
                first = first + self.map_augment(edits.to(first.dtype))
            first, second = F.silu(self.map_layer0(first)), F.silu(self.map_layer0_s(second))
            return F.silu(self.map_layer1(first) + self.map_layer1_s(second))


class Block(nn.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        embedding: int,
        resample: Literal["same", "down", "up"],
        attends: bool,
        dropout: float,
        salt: int,
    ) -> None:
        super().__init__()
        self.resample, self.attends, self.dropout, self.salt = resample, attends, dropout, int(salt)
        self.norm0, self.conv0 = _norm(inputs), _conv(inputs, outputs, 3)
        self.affine = _linear(embedding, outputs)
        self.norm1, self.conv1 = _norm(outputs), _conv(outputs, outputs, 3, _NEARLY_ZERO)
        self.skip = _conv(inputs, outputs, 1) if inputs != outputs or resample != "same" else nn.Identity()
        if attends:
            self.norm2, self.qkv = _norm(outputs), _conv(outputs, 3 * outputs, 1, math.sqrt(0.2))
            self.proj = _conv(outputs, outputs, 1, _NEARLY_ZERO)

    def forward(self, x: Tensor, condition: Tensor, seeds: Tensor) -> Tensor:
        resample = _RESAMPLE[self.resample]
        with unmixed(condition):
            shift = self.affine(condition)[:, :, None, None]
        h = F.silu(self.norm1(self.conv0(resample(F.silu(self.norm0(x)))) + shift))
        if self.training:  # with the mask drawn in the order of memory
            h = keyed.dropout(h.permute(0, 2, 3, 1), self.dropout, seeds, salt=self.salt).permute(0, 3, 1, 2)
        # A 1×1 convolution commutes with resampling, so it runs at the smaller size.
        skip = resample(self.skip(x)) if self.resample == "up" else self.skip(resample(x))
        x = (self.conv1(h) + skip) * _HALF
        return (x + self.proj(self._attend(self.qkv(self.norm2(x))))) * _HALF if self.attends else x

    def _attend(self, qkv: Tensor) -> Tensor:
        count, _, height, width = qkv.shape
        q, k, v = qkv.permute(0, 2, 3, 1).reshape(count, 1, height * width, -1, 3).movedim(-1, 0).contiguous()
        return F.scaled_dot_product_attention(q, k, v).reshape(count, height, width, -1).permute(0, 3, 1, 2)


def _norm(width: int) -> nn.GroupNorm:
    groups = max(n for n in range(1, min(32, width // 4) + 1) if width % n == 0)
    return nn.GroupNorm(groups, width, eps=1e-6)


def _linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    return initialised(nn.Linear(inputs, outputs, bias))


def _conv(inputs: int, outputs: int, size: int, gain: float = 1) -> nn.Conv2d:
    return initialised(nn.Conv2d(inputs, outputs, size, padding=size // 2), gain).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
