"""The inversion encoder: a ResNet, a feature pyramid and three heads. Its tensors have GenForce's names."""

from collections.abc import Sequence

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from onward import Section, winograd
from onward.recipes.stylegan.filters import doubled
from onward.recipes.stylegan.layers import channels_last

_SMALLEST = 64  # the side at which there are three maps of at least 4×4


class Widths(Section):
    width: PositiveInt = Field(
        default=64, description="Channels of the first stage. The others have 2, 8, 16... times."
    )
    widest: PositiveInt = Field(default=512, description="But at most this many.")
    pyramid: PositiveInt = Field(default=512, description="Channels of the feature pyramid.")
    head: PositiveInt = Field(default=512, description="Channels of the 4×4 map that each head reads.")


class Encoder(nn.Module):
    """`heads` has the widths of the codes that each of the three heads gives."""

    def __init__(self, config: Widths, side: int, channels: int, heads: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.side, self.codes = max(side, _SMALLEST), [width for head in heads for width in head]
        self.conv1, self.bn1 = nn.Conv2d(channels, config.width, 7, 2, 3, bias=False), nn.BatchNorm2d(config.width)
        widths = [min(config.width << i + (i > 1), config.widest) for i in range(self.side.bit_length() - 4)]
        self.stages = len(widths)
        for i, (inputs, width) in enumerate(zip([config.width, *widths], widths, strict=False)):
            blocks = [_Block(inputs, width, 2 if i else 1), *[_Block(width, width, 1)] * (i < 4)]
            self.add_module(f"layer{i + 1}", nn.Sequential(*blocks))

        def convs(inputs: Sequence[int], outputs: int) -> nn.ModuleList:
            return nn.ModuleList(nn.Conv2d(width, outputs, 3, padding=1) for width in inputs)

        lateral, merged = convs(widths[-3:], config.pyramid), convs([config.pyramid] * 3, config.pyramid)
        self.fpn = nn.ModuleDict({"lateral_conv_list": lateral, "feature_conv_list": merged})
        self.sam = nn.ModuleDict({"fusion_conv_list": convs([config.pyramid] * 3, config.head)})
        self.head_list = nn.ModuleList(
            nn.ModuleDict({"fc": nn.Linear(16 * config.head, sum(head)), "norm": nn.BatchNorm1d(sum(head))})
            for head in heads
        )
        winograd.adopt(self.to(memory_format=torch.channels_last))  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> list[Tensor]:
        x = channels_last(F.interpolate(images, self.side) if images.shape[2] < self.side else images)
        maps = [F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)]
        for i in range(self.stages):
            maps.append(self.get_submodule(f"layer{i + 1}")(maps[-1]))
        fine, middle, coarse = _each(self.fpn["lateral_conv_list"], maps[-3:])
        middle = middle + doubled(coarse)
        maps = _each(self.fpn["feature_conv_list"], [fine + doubled(middle), middle, coarse])
        fine, middle, coarse = _each(self.sam["fusion_conv_list"], [F.avg_pool2d(x, x.shape[2] // 4) for x in maps])
        read = zip(self.head_list, (fine + coarse, middle + coarse, coarse), strict=True)
        codes = torch.cat([head.norm(head.fc(x.flatten(1))) for head, x in read], 1)  # type: ignore[operator]
        return list(codes.to(images.dtype).split(self.codes, 1))

    def centre_on(self, codes: Sequence[Tensor]) -> None:
        """Start with the mean and spread of these codes, in place of 0 and 1, from where training would take long."""
        norms = [head.get_submodule("norm") for head in self.head_list]
        for norm, part in zip(norms, torch.cat(list(codes), 1).split([n.num_features for n in norms], 1), strict=True):
            norm.load_state_dict({"bias": part.mean(0), "weight": part.std(0)}, strict=False)


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        changes = stride > 1 or inputs != width
        shortcut = [nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)] if changes else []
        self.stride, self.downsample = stride, nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        # Given the stride itself, oneDNN's 1×1 convolution corrupts the heap when it has under 8 channels.
        shortcut = self.downsample(x[:, :, :: self.stride, :: self.stride])
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + shortcut)


def _each(layers: nn.Module, maps: Sequence[Tensor]) -> list[Tensor]:
    return [layer(x) for layer, x in zip(layers.children(), maps, strict=True)]
