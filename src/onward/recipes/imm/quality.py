"""Three scores for class-conditional samples. Each catches a way of cheating on the others."""

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from onward import Eval, OnwardError, Stream
from onward.generative.data import ImageSet
from onward.generative.scoring import Draw, Scoring
from onward.readers.extras import optional

_MOST_REAL = 10_000  # the classifier needs a number for every pair


def evaluation(draw: Draw, images: ImageSet, settings: Scoring, seed: int) -> Eval:
    classes, seeds = len(images.classes), seed + torch.arange(settings.count)
    others = settings.path or settings.folder or settings.statistics or settings.weights or settings.side
    if not classes or others:
        raise OnwardError(
            "eval.features=pixels needs classes, and compares with the training images alone. Name a network, as in "
            "eval.features=resnet18.a1_in1k, or set it to null."
        )
    if settings.count <= classes:
        raise OnwardError(f"eval.count: scoring needs more samples than the {classes} classes.")
    kept = torch.linspace(0, len(images) - 1, min(len(images), _MOST_REAL), dtype=torch.float64).round().long()
    return Eval(
        lambda state, batch: {"pixels": draw(state, *batch), "labels": batch[1]},
        Stream(TensorDataset(seeds, seeds % classes)),
        reduce=lambda drawn: scores(drawn["pixels"], drawn["labels"], images.pixels(kept), images.labels[kept]),
        every=settings.every or "end",
        name="quality",
    )


def scores(samples: Tensor, requested: Tensor, real: Tensor, labels: Tensor) -> dict[str, float]:
    """Score uint8 `samples`, drawn for the classes `requested`, against the uint8 training images and their labels.

    accuracy: the share that scikit-learn's default SVC, fitted to the real images, reads as the requested class.
    spread: the mean distance between two samples of a class, relative to real images. Collapse brings it to 0.
    novelty: the mean distance to the nearest training image, relative to that from a training image to the nearest
        other one. Copying brings it to 0.
    """
    samples, real = (images.cpu().flatten(1).double() / 255 for images in (samples, real))
    requested, labels = requested.cpu(), labels.cpu()
    classes, counts = requested.unique(return_counts=True)
    classes = classes[(counts > 1) & ((labels == classes[:, None]).sum(1) > 1)]
    if len(classes) == 0:
        raise OnwardError(f"Scoring needs two samples of the same class, and {len(samples)} gave none. Draw more.")
    return {
        "accuracy": _accuracy(samples, requested, real, labels),
        "spread": _spread(samples, requested, classes) / _spread(real, labels, classes),
        "novelty": _distance_to_nearest(samples, real, rank=1) / _distance_to_nearest(real, real, rank=2),
    }


def _accuracy(samples: Tensor, requested: Tensor, real: Tensor, labels: Tensor) -> float:
    if len(labels.unique()) == 1:
        return (requested == labels[0]).double().mean().item()
    svm = optional("sklearn.svm", "digits")

    # This is SVC() with its default RBF kernel and gamma. Matrix products give that kernel several times faster.
    gamma = 1 / (real.shape[1] * real.var(correction=0))

    def kernel(images: Tensor) -> Tensor:
        return torch.cdist(images, real).square_().mul_(-gamma).exp_()

    classifier = svm.SVC(kernel="precomputed").fit(kernel(real).numpy(), labels.numpy())
    read = torch.cat([torch.from_numpy(classifier.predict(kernel(part).numpy())) for part in samples.split(1000)])
    return (read == requested).double().mean().item()


def _spread(images: Tensor, labels: Tensor, classes: Tensor) -> float:
    return torch.stack([torch.pdist(images[labels == label]).mean() for label in classes]).mean().item()


def _distance_to_nearest(images: Tensor, real: Tensor, *, rank: int) -> float:
    """The mean distance to the `rank`-th nearest real image. A real image is its own first."""
    nearest = [torch.cdist(part, real).topk(rank, largest=False).values[:, -1] for part in images.split(1000)]
    return torch.cat(nearest).mean().item()
