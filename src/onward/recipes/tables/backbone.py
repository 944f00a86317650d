"""A ResNet without its pooling, under a feature pyramid and a path back up."""

from functools import partial
from pathlib import Path
from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn

from onward.readers.extras import explained, optional
from onward.readers.weights import read_file, require_fit
from onward.recipes.tables.config import Backbone
from onward.recipes.tables.frame import Conv, Frame


def _norm(channels: int, settings: Backbone) -> nn.Module:
    return nn.Identity() if settings.norm == "none" else nn.BatchNorm2d(channels)


class Block(nn.Module):
    def __init__(self, before: int, width: int, stride: int, settings: Backbone) -> None:
        super().__init__()
        conv = partial(Conv, out_channels=width, bias=settings.norm == "none")
        self.conv1, self.bn1 = conv(before, kernel_size=3, stride=stride), _norm(width, settings)
        self.conv2, self.bn2 = conv(width, kernel_size=3), _norm(width, settings)
        # The stride is taken beforehand, as oneDNN writes out of bounds in the gradient of a narrow, strided 1×1 layer.
        self.stride, shortcut = stride, (nn.Conv2d(before, width, 1, bias=False), _norm(width, settings))
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor, frame: Frame) -> Tensor:
        change = self.bn2(self.conv2(self.bn1(self.conv1(x, frame)).relu_(), frame))
        return (change + self.downsample(x[..., :: self.stride, :: self.stride] if self.stride > 1 else x)).relu_()


class ResNet(nn.Module):
    """Its weights have torchvision's and timm's names."""

    def __init__(self, settings: Backbone) -> None:
        super().__init__()
        self.settings, before = settings, settings.widths[0]
        self.conv1, self.bn1 = (
            Conv(3, before, 7, settings.stride, bias=settings.norm == "none"),
            _norm(before, settings),
        )
        self.stages: list[nn.ModuleList] = []
        for number, (width, depth) in enumerate(zip(settings.widths, settings.depths, strict=True), 1):
            blocks = [Block(before, width, min(number, 2), settings)]
            self.stages.append(nn.ModuleList(blocks + [Block(width, width, 1, settings) for _ in range(depth - 1)]))
            self.add_module(f"layer{number}", self.stages[-1])
            before = width
        for name, layer in self.named_modules() if settings.norm == "none" else ():
            if isinstance(layer, Conv):  # nothing else keeps the signal's size
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu").detach().mul_(0.3 if "conv2" in name else 1)
        self.train()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and self.settings.norm != "frozen")

    def forward(self, x: Tensor, frame: Frame) -> list[Tensor]:
        x, features = self.bn1(self.conv1(x, frame)).relu_(), []
        for stage in self.stages:
            for block in stage:
                x = block(x, frame)
            features.append(x)
        return features

    def fill_first_weights(self) -> None:
        if origin := self.settings.weights:
            given = read_file(Path(origin).expanduser())
        elif origin := self.settings.pretrained:
            remedy = "Give a file as backbone.weights, or set backbone.pretrained=null."
            with explained(f"backbone.pretrained: cannot get the weights of {origin}", remedy):
                given = optional("timm", "tables").create_model(origin, pretrained=True).state_dict()
        else:
            return
        counters = {key: value for key, value in self.state_dict().items() if key.endswith("num_batches_tracked")}
        given = counters | {key: value for key, value in given.items() if not key.startswith("fc.")}
        remedy = "Set backbone.widths, .depths and .norm to match, or backbone.pretrained=null."
        require_fit({"backbone": self.state_dict()}, {"backbone": given}, origin, remedy)
        self.load_state_dict(given)


class Pyramid(nn.Module):
    """Returns the finest level for the splitter, and the embedder's level of the path back up."""

    def __init__(self, settings: Backbone, level: int) -> None:
        super().__init__()
        width = settings.pyramid
        self.lateral = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in settings.widths)
        self.smooth = nn.ModuleList(Conv(width, width, 3) for _ in range(level))
        self.upward = nn.ModuleList(Conv(width, width, 3) for _ in range(level - 1))

    def forward(self, features: list[Tensor], frame: Frame) -> tuple[Tensor, Tensor]:
        sums = [lateral(x) for lateral, x in zip(self.lateral, features, strict=True)]
        for level in reversed(range(len(sums) - 1)):
            sums[level] = sums[level] + frame.doubled(sums[level + 1])
        finest, *coarser = (smooth(x, frame) for smooth, x in zip(self.smooth, sums, strict=False))
        x = finest
        for conv, level in zip(self.upward, coarser, strict=True):
            x = conv(F.avg_pool2d(x, 2) + level, frame)  # which is what a bilinear halving comes to
        return finest, x
