"""How far apart two sets of feature vectors are. Rows are samples."""

import math

import torch
from torch import Tensor

from onward.generative.data import shuffled

KID_BLOCK = 1000
NEIGHBOURS = 3
MOST_FOR_NEIGHBOURS = 10_000

_ROWS = 2048  # at a time, so that memory grows only with the number of samples


def moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the covariance, with divisor n − 1, in float64."""
    mean = sum(part.double().sum(0) for part in features.split(_ROWS)) / len(features)
    centred = (part.double() - mean for part in features.split(_ROWS))
    return mean, sum(part.T @ part for part in centred) / (len(features) - 1)  # type: ignore[return-value]


def frechet(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> float:
    """Between Gaussians with these moments. With A = RRᵀ, AB has the eigenvalues of the symmetric RᵀBR."""
    (mean, a), (other_mean, b) = first, second
    values, vectors = torch.linalg.eigh(a)
    root = vectors * values.clamp(min=0).sqrt()
    shared = torch.linalg.eigvalsh(root.T @ b @ root).clamp(min=0).sqrt().sum()
    return float((mean - other_mean).square().sum() + a.trace() + b.trace() - 2 * shared)


def kid(made: Tensor, real: Tensor) -> float:
    """The unbiased squared MMD under the kernel (x·y/d + 1)³, averaged over disjoint blocks of at most KID_BLOCK."""

    def mean_kernel(x: Tensor, y: Tensor) -> Tensor:
        kernel = (x.double() @ y.double().T / x.shape[1] + 1) ** 3
        return (kernel.sum() - kernel.trace()) / (len(x) * (len(x) - 1)) if x is y else kernel.mean()

    xs, ys = (rows[shuffled(len(rows))].tensor_split(math.ceil(len(rows) / KID_BLOCK)) for rows in (made, real))
    pairs = [(xs[i % len(xs)], ys[i % len(ys)]) for i in range(max(len(xs), len(ys)))]
    return float(sum(mean_kernel(x, x) + mean_kernel(y, y) - 2 * mean_kernel(x, y) for x, y in pairs) / len(pairs))


def precision_and_recall(made: Tensor, real: Tensor) -> tuple[float, float]:
    """The share of each set that lies within some member of the other's distance to its third neighbour
    (Kynkäänniemi et al., arXiv 1904.06991).
    """

    def covered(points: Tensor, centres: Tensor) -> float:
        nearest = (torch.cdist(part, centres).topk(NEIGHBOURS + 1, largest=False) for part in centres.split(_ROWS))
        radii = torch.cat([found.values[:, -1] for found in nearest])
        return sum(int((torch.cdist(part, centres) <= radii).any(1).sum()) for part in points.split(_ROWS)) / len(
            points
        )

    made, real = (rows[shuffled(len(rows))[:MOST_FOR_NEIGHBOURS]] - real.mean(0) for rows in (made, real))
    return covered(made, real), covered(real, made)
