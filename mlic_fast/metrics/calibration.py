"""Probabilities that match how often a label is present: Platt scaling, a label at a time.

One pass counts each label's positives and negatives in narrow bins of the logit. All else is
computed from those counts.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mlic_fast.metrics.matrices import LazyMatrix, Rows, block_pairs, checked_block

_STEP, _BINS_A_SPREAD = 0.25, (8, 24)  # a bin's usual width, and how many may cover one deviation
_SAMPLED = 1 << 21  # so many logits place the bins
PLACES = np.arange(-96, 97)
"""The bins, counted from that of a label's mean logit."""

_INPUTS = np.stack([_STEP * PLACES, np.ones(len(PLACES))])
_LABELS_AT_ONCE, _NEWTON_STEPS = 2048, 30
_SMALLEST_SCALE = 0.05  # a positive scale keeps each label's order of images, and so its AP
# How firmly a label's scale and shift are held near those that suit all labels together. A rare
# label then takes those, and a label that is never wrong does not get an infinite scale.
_FIRMNESS = np.array([20.0, 0.1])
# Many labels compete for an image's top places, where the noise of their own fits would reorder
# them. This was chosen by the cross-validated loss on Flickr8k's val.
_MANY_LABELS, _FIRMNESS_OF_MANY = 200, np.array([1000.0, 30.0])
_PLOTTED_BINS = 10


@dataclass(frozen=True)
class Calibration:
    """Turns each label's logit x into ``scale`` · x + ``shift``. Both are [C] float64."""

    scale: Tensor
    shift: Tensor

    @classmethod
    def neutral(cls, labels: int) -> Self:
        return cls(*(torch.full([labels], value, dtype=torch.float64) for value in (1, 0)))

    def __call__(self, logits: Tensor) -> Tensor:
        return (logits * self.scale.to(logits)).add_(self.shift.to(logits))


def read_calibration(stored: Any, labels: int) -> Calibration:
    scale, shift = (torch.tensor(stored[k], dtype=torch.float64) for k in ("scale", "shift"))
    fits = scale.shape == shift.shape == (labels,)
    if not (fits and (scale > 0).all() and (scale + shift).isfinite().all()):
        raise ValueError("its calibration needs a positive scale and a shift for each label")
    return Calibration(scale, shift)


def calibrated(logits: Rows, calibration: Calibration | None) -> Rows:
    if calibration is None:
        return logits
    if isinstance(logits, Tensor):
        return calibration(logits)
    return LazyMatrix(logits.shape, lambda rows: calibration(logits[rows]))


class Bins(NamedTuple):
    """``counts`` [2, C, bins] of negatives and positives, by ``width`` around ``centres`` [C]."""

    counts: np.ndarray
    centres: np.ndarray
    width: float

    @property
    def offsets(self) -> np.ndarray:
        """[C]: a first guess at the calibrated centres. Logits that vary widely overstate them."""
        return self.centres * min(_STEP / self.width, 1)

    def parts(self) -> Iterator[tuple[slice, "Bins"]]:
        """Some labels at a time."""
        for start in range(0, len(self.centres), _LABELS_AT_ONCE):
            own = slice(start, start + _LABELS_AT_ONCE)
            yield own, Bins(self.counts[:, own], self.centres[own], self.width)

    def probabilities(
        self, calibration: Calibration | None, own: slice = slice(None)
    ) -> np.ndarray:
        """[C, bins]. These labels are the ``own`` ones of the calibration."""
        from scipy.special import expit  # a tenth of a second, which predicting has no use for

        logits = self.centres[:, None] + self.width * PLACES
        if calibration is not None:
            logits = (
                logits * calibration.scale[own, None].numpy() + calibration.shift[own, None].numpy()
            )
        return expit(logits)


def counted_logits(*pairs: tuple[Rows, Rows]) -> Bins:
    """Of these logits with their targets. The bins' width suits how much the logits vary."""
    largest = max((logits for logits, _ in pairs), key=len)
    rows = min(math.ceil(_SAMPLED / largest.shape[1]), len(largest))
    sample = checked_block("logits", largest[0:rows], 0).clip(-1e4, 1e4)
    centres, spread = sample.mean(0), float(np.sqrt(sample.var(0).mean()))
    widest, narrowest = (max(spread / count, 1e-4) for count in _BINS_A_SPREAD)
    width, bins = float(np.clip(_STEP, narrowest, widest)), len(PLACES)
    counts = np.zeros((2, len(centres) * bins), np.int32)
    middles = bins * np.arange(len(centres), dtype="i4") + bins // 2
    for logits, targets in pairs:
        for _, values, truth in block_pairs("logits", logits, targets):
            places = (
                np.rint(((values - centres) / width).clip(*PLACES[[0, -1]])).astype("i4") + middles
            )
            for target in (0, 1):
                np.add.at(counts[target], places[truth == target], np.int32(1))
    return Bins(counts.reshape(2, -1, bins), centres.astype(float), width)


def fitted(bins: Bins) -> Calibration:
    """Each label's logit is stretched around its mean, and then shifted."""
    some = slice(None, None, math.ceil(len(bins.centres) / _LABELS_AT_ONCE))
    sample = Bins(bins.counts[:, some], bins.centres[some], bins.width)
    shared = _regression(sample, np.array([1.0, 0.0]), np.array([1.0, 0.1]), together=True)[0]
    firmness = _FIRMNESS if len(bins.centres) < _MANY_LABELS else _FIRMNESS_OF_MANY
    stretch, shift = np.concatenate(
        [_regression(part, shared, firmness) for _, part in bins.parts()]
    ).T
    scale = stretch * _STEP / bins.width
    return Calibration(*map(torch.tensor, (scale, shift + bins.offsets - scale * bins.centres)))


def reliability(bins: Bins, calibration: Calibration | None = None) -> dict[str, Any]:
    """For each tenth of the probability: its mean, the share of positives, and the ``pairs``.

    ``error`` is the gap between the first two, averaged over the pairs of an image and a label.
    """
    sums = np.zeros((3, _PLOTTED_BINS))
    for own, part in bins.parts():
        pairs, chances = part.counts.sum(0), part.probabilities(calibration, own)
        tenths = (chances * _PLOTTED_BINS).astype(int).clip(max=_PLOTTED_BINS - 1).ravel()
        for row, weights in zip(sums, (pairs * chances, part.counts[1], pairs), strict=True):
            row += np.bincount(tenths, weights.ravel(), _PLOTTED_BINS)
    expected, found, pairs = sums[:, sums[2] > 0]
    return {
        "probability": (expected / pairs).tolist(),
        "observed": (found / pairs).tolist(),
        "pairs": pairs.astype(int).tolist(),
        "error": float(np.abs(expected - found).sum() / max(pairs.sum(), 1)),
    }


def _regression(
    bins: Bins, centre: np.ndarray, firmness: np.ndarray, *, together: bool = False
) -> np.ndarray:
    """[C, 2]: each label's logistic regression, by Newton's method; [1, 2] if ``together``."""
    from scipy.special import expit, log_expit

    (negatives, positives), offsets = bins.counts, bins.offsets[:, None]
    products, pairs = (
        np.einsum("ib,jb->bij", _INPUTS, _INPUTS).reshape(-1, 4),
        negatives + positives,
    )

    def summed(values: np.ndarray) -> np.ndarray:
        return values.sum(0, keepdims=True) if together else values

    def cost(values: np.ndarray) -> np.ndarray:
        logits = values @ _INPUTS + offsets
        misfit = summed(negatives * logits - pairs * log_expit(logits)).sum(1)
        return misfit + (values - centre) ** 2 @ firmness / 2

    values = np.tile(centre, (1 if together else len(pairs), 1))
    length, lowest = np.ones((len(values), 1)), cost(values)
    for _ in range(_NEWTON_STEPS):
        chances = expit(values @ _INPUTS + offsets)
        slope = summed(pairs * chances - positives) @ _INPUTS.T + firmness * (values - centre)
        bend = (summed(pairs * chances * (1 - chances)) @ products).reshape(-1, 2, 2) + np.diag(
            firmness
        )
        step = np.linalg.solve(bend, slope[..., None])[..., 0]
        # A scale that would fall below its limit stops there, and the shift does what it can.
        step[:, 0] = np.minimum(step[:, 0], values[:, 0] - _SMALLEST_SCALE)
        step[:, 1] = (slope[:, 1] - bend[:, 1, 0] * step[:, 0]) / bend[:, 1, 1]
        if np.abs(length * step).max() < 1e-4:
            break
        tried = values - length * step
        better = (now := cost(tried)) < lowest  # a step that overshoots is tried again, shorter
        values[better], lowest[better] = tried[better], now[better]
        length = np.where(better[:, None], (2 * length).clip(max=1), length / 4)
    return values
