"""Heads that are linear in the features, and so can score all patches at once, and fold."""

from dataclasses import dataclass
from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast._checks import check_choice, check_count, check_flag, check_number
from mlic_fast.models._carried import Anchor
from mlic_fast.models._pooling import (
    PEAK_SHARE,
    POOLINGS,
    merged_bias,
    peak_logits,
    peak_places,
)
from mlic_fast.models._standardizer import Standardizer
from mlic_fast.models._summary import Summary
from mlic_fast.models.backbones import evaluating
from mlic_fast.models.base import PooledHead


@dataclass(frozen=True)
class Reading:
    """The options that say how an `AffineHead` reads its features, besides ``pooling``."""

    standardize: bool = False
    grid: int | None = None
    peak_share: float = PEAK_SHARE

    def checked(self, pooling: str) -> Self:
        check_choice("pooling", pooling, POOLINGS)
        check_flag("standardize", self.standardize)
        check_number("peak_share", self.peak_share, 0.0, 1.0, high_included=True)
        if self.grid is not None:
            check_count("grid", self.grid, 1)
            if pooling != "peaks":
                raise ValueError(f"grid goes with pooling=peaks, not with {pooling}")
        return self


AS_THEY_ARE = Reading()


class AffineHead(PooledHead):
    """A head whose `score` is x·Wᵀ + b, so that it can score all patches at once."""

    def __init__(self, pooling: str, width: int, reading: Reading) -> None:
        super().__init__(pooling)
        self.standardizer = Standardizer(width) if reading.standardize else None
        self.grid, self.peak_share = reading.grid, reading.peak_share
        self.anchor: Anchor | None = None

    def _affine(self) -> tuple[Tensor, Tensor | None]:
        """The W [C, D] and b [C] of `score`."""
        raise NotImplementedError

    def _set_biases(self, values: Tensor) -> None:
        """Let `score` add these values [C] last, if it has a bias."""
        raise NotImplementedError

    def _set_classifiers(self, weights: Tensor) -> None:
        """Make these [C, D] the labels' own classifiers in `score`, if they have any."""

    def forward(self, features: Tensor) -> Tensor:
        x = self.compact(features)
        if self.pooling == "peaks" and x.ndim > 2:
            return peak_logits(x, *self._on_raw_features(), self.peak_share)
        if self.anchor is not None:
            return self._merged(lambda rows: F.linear(rows, *self._on_raw_features()), x)
        return super().forward(x if self.standardizer is None else self.standardizer(x))

    def widened(self, cached: Tensor) -> Tensor:
        return cached if self.pooling == "peaks" else super().widened(cached)

    def locate(self, features: Tensor) -> Tensor:
        if self.pooling != "peaks":
            return super().locate(features)
        return peak_places(features, self.classifiers(), self.grid)

    def classifiers(self) -> Tensor:
        return self._on_raw_features()[0]

    def start_from(self, summary: Summary) -> None:
        if self.standardizer is not None:
            self.standardizer.fit(summary)
            self.start_biases(summary.log_odds, pooled=summary.pooled)

    def start_biases(self, values: Tensor, *, pooled: bool = False) -> None:
        self._set_biases(values / (1 if pooled else merged_bias(self.pooling)))

    def start_classifiers(self, weights: Tensor) -> None:
        gain = 1.0 if self.standardizer is None else self.standardizer.gain
        self._set_classifiers(weights / gain)

    def add_anchor(self) -> Anchor:
        with evaluating(self):
            self.anchor = Anchor(*self.classifiers().shape)
        return self.anchor

    def anchor_at(self, old: "AffineHead") -> None:
        """Let the first labels score as those of ``old`` do."""
        assert self.anchor is not None
        with evaluating(self), evaluating(old):
            own, wanted = self._unanchored(), old._on_raw_features()
            count, offsets = len(wanted[0]), (self.anchor.weight, self.anchor.bias)
            for offset in offsets:
                offset.zero_()
            for offset, now, target in zip(offsets, self.anchor(*own), wanted, strict=True):
                offset[:count] = (0 if target is None else target.to(offset)) - now[:count]

    def _on_raw_features(self) -> tuple[Tensor, Tensor | None]:
        return self._unanchored() if self.anchor is None else self.anchor(*self._unanchored())

    def _unanchored(self) -> tuple[Tensor, Tensor | None]:
        affine = self._affine()
        return affine if self.standardizer is None else self.standardizer.absorbed(*affine)

    def _folded(self) -> "LinearHead":
        reading = Reading(grid=self.grid, peak_share=self.peak_share)
        return LinearHead(self.pooling, *self._on_raw_features(), reading)


class LinearHead(AffineHead):
    """Pooling and one matrix [C, D]: the baseline, and what the graph heads fold into."""

    form = "linear"

    def __init__(
        self,
        pooling: str,
        weight: Tensor,
        bias: Tensor | None = None,
        reading: Reading = AS_THEY_ARE,
    ) -> None:
        super().__init__(pooling, weight.shape[1], reading)
        self.weight = nn.Parameter(weight.detach())
        self.bias = None if bias is None else nn.Parameter(bias.detach())

    def score(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def _affine(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias

    def _set_biases(self, values: Tensor) -> None:
        if self.bias is not None:
            self.bias.copy_(values)

    def _set_classifiers(self, weights: Tensor) -> None:
        self.weight.copy_(weights)

    def _folded(self) -> "LinearHead":
        return self if self.standardizer is self.anchor is None else super()._folded()
