"""What a head is told about its training set before the first step, and standardising by it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

_SPREAD, _WIDTH = 30.0, 384  # the features at which the default rates were chosen
_AT_ONCE = 1024  # vectors, whose copy in float64 stays in the cache


@dataclass(frozen=True)
class Summary:
    """A few statistics of a training set, on the CPU.

    Attributes:
        mean: [D], of the features' vectors or patches.
        spread: The root mean square distance of those vectors from ``mean``.
        log_odds: [C], of each label among the images for which it is known.
        pooled: Whether each image is one vector.
    """

    mean: Tensor
    spread: float
    log_odds: Tensor
    pooled: bool = False

    @property
    def alike(self) -> bool:
        """Whether the features differ only by rounding, which must not be magnified."""
        return self.spread <= 1e-5 * self.mean.norm().item()

    @classmethod
    def of(cls, batches: Sequence[Tensor], positives: Tensor, known: Tensor) -> Self:
        """From batches [B, D], [B, P, D] or [B, D, h, w], and two counts [C] for the labels."""
        vectors = (as_tokens(batch).flatten(0, 1) for batch in batches)
        parts = [_moments(part) for each in vectors for part in each.split(_AT_ONCE)]
        total = sum(count for count, _, _ in parts)
        mean = torch.stack([count * centre for count, centre, _ in parts]).sum(0) / total
        squares = sum(n * (within + (m - mean).square().sum().item()) for n, m, within in parts)
        spread = (squares / total) ** 0.5
        return cls(mean.float(), spread, log_odds(positives, known), batches[0].ndim == 2)


class Standardizer(nn.Module):
    """x ↦ gain · (x − centre), with the training set's statistics. Until `fit`, it changes nothing.

    Without the centre, a classifier spends its first steps on what all images share. Without the
    gain, each backbone would need a learning rate of its own.
    """

    centre: Tensor
    gain: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("gain", torch.ones(()))

    def fit(self, summary: Summary) -> None:
        self.centre.copy_(summary.mean)
        # Adam moves every weight alike, so a step moves the logit of a wider vector further.
        spread = _SPREAD * min(_WIDTH / len(self.centre), 1) ** 0.5
        self.gain.fill_(1.0 if summary.alike else spread / summary.spread)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre) * self.gain

    def absorbed(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The classifier that gives for raw features what this one gives for standardised ones."""
        weight = weight * self.gain
        shift = (weight * self.centre).sum(1)  # a matrix product would be rounded under autocast
        return weight, -shift if bias is None else bias - shift


def _moments(x: Tensor) -> tuple[int, Tensor, float]:
    """The number of these vectors, their mean, and their mean squared distance from it."""
    x = x.cpu().to(torch.float64, copy=True)  # not every device has float64
    mean = x.mean(0)
    return len(x), mean, x.sub_(mean).square_().sum().item() / len(x)


def log_odds(positives: Tensor, known: Tensor) -> Tensor:
    """Half an example on each side keeps them finite. A label with no known target is unlikely."""
    return ((positives + 0.5) / (known - positives + 0.5)).log().float().where(known > 0, -10)


def as_tokens(features: Tensor) -> Tensor:
    """Vectors [B, D], tokens or a map [B, D, h, w], as tokens [B, P, D]."""
    if features.ndim == 4:
        return features.flatten(2).transpose(1, 2)
    return features[:, None] if features.ndim == 2 else features
