"""The readout: pooling, standardising, folding and the start, around any classifier of vectors."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast._autocast import without_autocast
from mlic_fast._checks import check_choice
from mlic_fast.models._pooling import PEAK_SHARE, POOLINGS, merged_bias, peak_logits, peak_places
from mlic_fast.models._summary import Standardizer, Summary
from mlic_fast.models.backbones import create_backbone, evaluating
from mlic_fast.models.base import Flag, OptionalSize, OptionGroup, PooledHead, Share, Spec

Affine = tuple[Tensor, Tensor | None]
"""The W [C, D] and the b [C] of x·Wᵀ + b."""


class Classifier(nn.Module):
    """Its ``forward`` takes vectors [N, D] to logits [N, C]. A `Readout` makes a head of it."""

    form: ClassVar[str]
    """The name of its plain PyTorch version in ``reference.twins``."""
    is_affine: ClassVar[bool] = True
    gain: ClassVar[float] = 1.0
    """The factor on its own ``weight`` [C, D] and ``bias`` [C], where it has them."""

    def matrix(self) -> Affine:
        """The W and b that give the same logits or, if it is not affine, its last layer's."""
        raise NotImplementedError

    def start_biases(self, values: Tensor) -> None:
        """Add these values [C] last, if there is a bias."""
        if (bias := getattr(self, "bias", None)) is not None:
            bias.copy_(values / self.gain)

    def start_classifiers(self, weights: Tensor) -> None:
        """Make these [C, D] the labels' own classifiers, if they have any."""
        if (weight := getattr(self, "weight", None)) is not None:
            weight.copy_(weights / self.gain)


class Matrix(Classifier):
    """One matrix [C, D]: the baseline, and what every affine classifier folds into."""

    form = "linear"

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach())
        self.bias = None if bias is None else nn.Parameter(bias.detach())

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def matrix(self) -> Affine:
        return self.weight, self.bias


@dataclass(frozen=True)
class Reading(OptionGroup):
    """The options that say how a `Readout` reads the backbone."""

    pooling: str = "avg"
    standardize: Flag = False
    grid: OptionalSize = None
    peak_share: Share = PEAK_SHARE
    class_token: float = 0.0

    def __post_init__(self) -> None:
        check_choice("pooling", self.pooling, POOLINGS)
        if self.grid is not None and self.pooling != "peaks":
            raise ValueError(f"grid goes with pooling=peaks, not with {self.pooling}")

    def backbone(self, spec: Spec) -> tuple[nn.Module, list[int]]:
        return create_backbone(spec.backbone, spec.pretrained, class_token=self.class_token)


AVERAGED = Reading()


class Readout(PooledHead):
    """Pools and standardises features of this ``width``, and has ``classifier`` score them.

    An affine classifier scores all patches at once, and folds into one `Matrix`.
    """

    form = "readout"

    def __init__(self, classifier: Classifier, width: int, reading: Reading = AVERAGED) -> None:
        super().__init__(reading.pooling)
        self.grid, self.peak_share = reading.grid, reading.peak_share
        self.standardizer = Standardizer(width) if reading.standardize else None
        self.wrapped = classifier

    def forward(self, features: Tensor) -> Tensor:
        if self.is_matrix and self.pooling == "peaks" and features.ndim > 2:
            return peak_logits(self.compact(features), *self.matrix(), self.peak_share)
        return super().forward(features)

    def score(self, x: Tensor) -> Tensor:
        return self.wrapped(x if self.standardizer is None else self.standardizer(x))

    def matrix(self) -> Affine:
        """The classifier's W and b, for features that are not standardised."""
        affine = self.wrapped.matrix()
        return affine if self.standardizer is None else self.standardizer.absorbed(*affine)

    @property
    def is_matrix(self) -> bool:
        return self.wrapped.is_affine

    def fold(self) -> "Readout":
        bare = self.standardizer is None and not self._carried
        if not self.is_matrix or (bare and isinstance(self.wrapped, Matrix)):
            return self
        with evaluating(self), without_autocast(next(self.parameters())):
            weight, bias = self.matrix()
        reading = Reading(self.pooling, grid=self.grid, peak_share=self.peak_share)
        return Readout(Matrix(weight, bias), weight.shape[1], reading)

    def classifiers(self) -> Tensor:
        return self.matrix()[0]

    def widened(self, cached: Tensor) -> Tensor:
        return cached if self.pooling == "peaks" else super().widened(cached)

    def locate(self, features: Tensor) -> Tensor:
        if self.pooling != "peaks":
            return super().locate(features)
        return peak_places(features, self.classifiers(), self.grid)

    def start_from(self, summary: Summary) -> None:
        if self.standardizer is not None:
            self.standardizer.fit(summary)
            self.start_biases(summary.log_odds, pooled=summary.pooled)

    def start_biases(self, values: Tensor, *, pooled: bool = False) -> None:
        self.wrapped.start_biases(values / (1 if pooled else merged_bias(self.pooling)))

    def start_classifiers(self, weights: Tensor) -> None:
        gain = 1.0 if self.standardizer is None else self.standardizer.gain
        self.wrapped.start_classifiers(weights / gain)
