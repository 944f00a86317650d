"""The perceptual loss: VGG16's features at relu4_3."""

from torch import Tensor, nn

from onward import winograd
from onward.generative.features import timm_network

NAME = "vgg16.tv_in1k"

_UP_TO_RELU4_3 = 23


class Perception(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, weights: str | None) -> None:
        super().__init__()
        vgg = timm_network(NAME, weights, "loss.perceptual", "loss.vgg_weights", features_only=True)
        self.layers = nn.Sequential(*list(vgg.children())[:_UP_TO_RELU4_3]).eval().requires_grad_(False)
        winograd.adopt(self.layers)
        for name, key in (("mean", "mean"), ("deviation", "std")):
            self.register_buffer(name, Tensor(vgg.pretrained_cfg[key])[:, None, None])

    def forward(self, made: Tensor, real: Tensor) -> Tensor:
        """The mean squared difference for each pair of images from −1 to 1, grey or in colour."""
        first, second = (self.layers(((x + 1) / 2 - self.mean) / self.deviation).float() for x in (made, real))
        return (first - second).square().mean((1, 2, 3))
