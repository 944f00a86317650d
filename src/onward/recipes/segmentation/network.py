"""The whole network, from bytes to logits, and its loss."""

import copy
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from onward import Mean, winograd
from onward.recipes.segmentation import encoder, gcu, resampling
from onward.recipes.segmentation.config import BatchNorm, Encoder, Head, Loss
from onward.recipes.segmentation.heads import Classifier
from onward.recipes.segmentation.inputs import Sample

_BGR_OFFSETS = (102.9801, 115.9465, 122.7717)
_POINTS_FROM_EACH_IMAGE = 256


class Network(nn.Module):
    mean: Tensor
    deviation: Tensor
    class_weights: Tensor

    def __init__(self, body: Encoder, head: Head, loss: Loss, norm: BatchNorm, pixels: Sequence[int]) -> None:
        """`pixels` is how many of each class the training masks have."""
        super().__init__()
        self.encoder = encoder.build(body)
        earlier, channels = self.encoder.feature_info.channels()
        self.head = Classifier(head, channels, earlier if loss.auxiliary else None, len(pixels))
        self.bgr, own = body.normalisation == "bgr", self.encoder.pretrained_cfg
        constants = {
            "mean": torch.tensor(_BGR_OFFSETS) if self.bgr else 255 * torch.tensor(own["mean"]),
            "deviation": torch.ones(3) if self.bgr else 255 * torch.tensor(own["std"]),
            # The floor keeps a few stray pixels from outweighing all others.
            "class_weights": (torch.tensor(pixels) / max(sum(pixels), 1)).clamp(min=1e-4) ** -loss.balance,
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)
        for part, frozen in ((self.encoder, bool(norm.frozen)), (self.head, norm.frozen is True)):
            for layer in (layer for layer in part.modules() if isinstance(layer, _BatchNorm)):
                layer.momentum, layer.training = norm.momentum, not frozen
        winograd.adopt(self)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def features(self, pixels: Tensor, extents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of the last two stages, and the extents in the last one's places. Padding is 0 after normalising."""
        x = ((pixels.flip(3) if self.bgr else pixels) - self.mean) / self.deviation
        earlier, last = self.encoder((x * gcu.inside(extents, *x.shape[1:3])[..., None]).permute(0, 3, 1, 2))
        places = [(extents[:, i] * last.shape[i + 2] - 1) // x.shape[i + 1] + 1 for i in (0, 1)]
        return earlier, last, torch.stack(places, 1)

    def forward(self, pixels: Tensor, extents: Tensor | None = None, auxiliary: bool = False) -> list[Tensor]:
        """From uint8 [N, H, W, 3]: the logits at the encoder's stride, and those of the auxiliary classifier."""
        if extents is None:
            extents = torch.tensor(pixels.shape[1:3], device=pixels.device).expand(len(pixels), 2)
        earlier, last, extents = self.features(pixels, extents)
        return [self.head(last, extents), *([self.head.auxiliary(earlier)] if auxiliary else [])]

    @torch.no_grad()
    def place_vertices(self, batches: Iterable[Sample]) -> None:
        """Start the GCUs at clusters of the features as training will see them. Stored statistics stay as they are."""
        probe, points = copy.deepcopy(self), []
        for pixels, extents, _ in batches:
            _, last, extents = probe.features(pixels.to(self.mean.device), extents.to(self.mean.device))
            real = last.permute(0, 2, 3, 1)[gcu.inside(extents, *last.shape[2:])].cpu()
            points.append(real[torch.randperm(len(real))[: _POINTS_FROM_EACH_IMAGE * len(pixels)]])
        self.head.gcu.place(torch.cat(points))

    def last_layers(self) -> dict[str, Tensor]:
        """The weights that have a row for each class."""
        names = ("head.conv_last.4.", "head.conv_last_deepsup.")
        return {key: value for key, value in self.state_dict().items() if key.startswith(names)}

    def decayed(self) -> set[Tensor]:
        return {layer.weight for layer in self.modules() if isinstance(layer, nn.Conv2d | nn.Linear)}


def terms(logits: Sequence[Tensor], targets: Tensor, class_weights: Tensor, auxiliary: float) -> dict[str, Mean]:
    """Cross-entropy over the labelled pixels of the whole batch, of the main logits and of any auxiliary ones."""
    labelled, classes = targets >= 0, targets.clamp(min=0).long()
    weights = class_weights[classes] * labelled
    main, *others = (resampling.resized(each, (targets.shape[1], targets.shape[2])) for each in logits)
    found = {"pixels": Mean(F.cross_entropy(main, classes, reduction="none"), weights)}
    for other in others:
        found["auxiliary"] = Mean(F.cross_entropy(other, classes, reduction="none"), weights, auxiliary)
    return found | {"accuracy": Mean(main.detach().max(1).indices == targets, labelled)}
