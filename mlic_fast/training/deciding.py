"""From held-out scores to a run's calibration and thresholds."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlic_fast._labels import UNKNOWN
from mlic_fast.data import LabelSet
from mlic_fast.inference.decisions import stored_cuts
from mlic_fast.metrics.calibration import (
    Bins,
    Calibration,
    calibrated,
    counted_logits,
    fitted,
    reliability,
)
from mlic_fast.metrics.decisions import Cuts, as_cuts, as_thresholds, rare_bonus
from mlic_fast.metrics.matrices import Rows, held_if_small
from mlic_fast.metrics.ranking import Ranking, rank
from mlic_fast.metrics.smoothed import f1_cuts
from mlic_fast.metrics.tallying import Tally, tally
from mlic_fast.metrics.thresholds import tuned_thresholds
from mlic_fast.training.recipe import Recipe
from mlic_fast.training.resolving import MANY_LABELS

# A label with fewer examples must be this probable, or its false alarms would swamp the rest.
_FEWEST_EXAMPLES, _RARE_THRESHOLD = 5, 0.05

Scored = tuple[Rows, LabelSet, Ranking | None]
"""The logits of a set, and their ranking if it is at hand."""


@dataclass(frozen=True)
class Decisions:
    """``cuts`` [C] are for the model's own logits. The ``reliability`` is before and after.

    The ``rare_weight`` is for the calibrated logits.
    """

    cuts: Tensor
    calibration: Calibration | None = None
    reliability: dict[str, Any] = field(default_factory=dict)
    rare_weight: float = 0.0
    label_counts: Tensor | None = None

    @property
    def thresholds(self) -> Tensor:
        """As the run will show them."""
        return as_thresholds(self._calibrated_cuts)

    @property
    def _calibrated_cuts(self) -> Tensor:
        return self.cuts if self.calibration is None else self.calibration(self.cuts)

    def described(self) -> dict[str, Any]:
        """Their keys in the run's description."""
        keys: dict[str, Any] = {**stored_cuts(self.cuts), "thresholds_tuned": bool(self.cuts.any())}
        keys |= {"rare_weight": self.rare_weight} if self.rare_weight else {}
        if (fit := self.calibration) is None:
            return keys
        return keys | {"calibration": {"scale": fit.scale, "shift": fit.shift, **self.reliability}}

    def tally(self, logits: Rows, data: LabelSet, ranking: Ranking | None = None) -> Tally:
        """What the run will count of its model's ``logits``."""
        if ranking is not None and (fit := self.calibration) is not None:
            own = Calibration(*(each[ranking.labels] for each in (fit.scale, fit.shift)))
            scores, below = (
                own(torch.from_numpy(each)) for each in (ranking.scores, ranking.below)
            )
            ranking = dataclasses.replace(ranking, scores=scores.numpy(), below=below.numpy())
        logits, targets = calibrated(logits, self.calibration), held_if_small(data.lazy_targets)
        bonus = rare_bonus(self.rare_weight, self.label_counts)
        return tally(logits, targets, Cuts(self._calibrated_cuts), bonus=bonus, ranking=ranking)


def decided(
    held_out: Sequence[Scored], train: LabelSet, recipe: Recipe, *, calibrates: bool
) -> Decisions:
    """A label of which the ``held_out`` sets say nothing is predicted above one half."""
    counts = train.counts.numpy()
    halves = Decisions(torch.zeros(len(counts), dtype=torch.float64))
    # That loss makes the model tell what is true. Its held-out labels would tell what is tagged.
    if not held_out or (calibrates and recipe.loss == "missing_labels"):
        return halves
    largest = max(held_out, key=lambda scored: len(scored[1]))
    if not calibrates:
        return Decisions(_banded_cuts(largest, train))
    bins = counted_logits(*((logits, data.lazy_targets) for logits, data, _ in held_out))
    negatives, positives = bins.counts.sum(2)
    if not (negatives.any() and positives.any()):
        return halves

    fit = fitted(bins)
    if len(counts) >= MANY_LABELS:  # each rare label's best F1 would bury a picture in tags
        cuts = _banded_cuts(largest, train)
    else:
        half, least = (_own_logits(fit, chance) for chance in (0.5, _RARE_THRESHOLD))
        found = f1_cuts(bins, fit, _mostly_unknown(held_out, bins))
        found = np.where(counts < _FEWEST_EXAMPLES, found.clip(min=least), found)
        cuts = torch.from_numpy(np.where((counts > 0) & (negatives > 0), found, half))
    return Decisions(cuts, fit, {"before": reliability(bins), "after": reliability(bins, fit)})


def _mostly_unknown(held_out: Sequence[Scored], bins: Bins) -> np.ndarray | float:
    """[C, bins]: the images with no target, for the labels that lack one on most images.

    The few that have one were often picked by their scores, as in a review, and leave gaps.
    """
    is_sparse = 2 * bins.counts.sum((0, 2)) < sum(len(data) for _, data, _ in held_out)
    if not is_sparse.any():
        return 0
    pairs = ((logits, (data.targets == UNKNOWN).char()) for logits, data, _ in held_out)
    return counted_logits(*pairs).counts[1] * is_sparse[:, None]


def _own_logits(fit: Calibration, probability: float) -> np.ndarray:
    return ((as_cuts(probability, 1) - fit.shift) / fit.scale).numpy()


def _banded_cuts(scored: Scored, train: LabelSet) -> Tensor:
    (logits, data, ranking), counts = scored, train.counts
    ranking = ranking or rank("logits", logits, data.lazy_targets)
    return as_cuts(tuned_thresholds(logits, data.lazy_targets, ranking, counts), len(counts))
