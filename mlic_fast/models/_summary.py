"""What a head is told about its training set before the first step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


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
        vectors = (as_tokens(batch).flatten(0, 1).double() for batch in batches)
        parts = [(len(x), x.mean(0).cpu(), x.var(0, correction=0).sum().item()) for x in vectors]
        total = sum(count for count, _, _ in parts)
        mean = torch.stack([count * centre for count, centre, _ in parts]).sum(0) / total
        squares = sum(n * (within + (m - mean).square().sum().item()) for n, m, within in parts)
        spread = (squares / total) ** 0.5
        return cls(mean.float(), spread, log_odds(positives, known), batches[0].ndim == 2)


def log_odds(positives: Tensor, known: Tensor) -> Tensor:
    """Half an example on each side keeps them finite for a label that is never seen."""
    return ((positives + 0.5) / (known - positives + 0.5)).log().float()


def as_tokens(features: Tensor) -> Tensor:
    """Vectors [B, D], tokens or a map [B, D, h, w], as tokens [B, P, D]."""
    if features.ndim == 4:
        return features.flatten(2).transpose(1, 2)
    return features[:, None] if features.ndim == 2 else features
