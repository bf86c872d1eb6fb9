"""Probabilities that match how often a label is present: Platt scaling, a label at a time.

One pass counts each label's positives and negatives in narrow bins of the logit. All else is
computed from those counts.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit, log_expit
from torch import Tensor

from mlic_fast.metrics.matrices import LazyMatrix, Rows, checked_block, row_slices, to_numpy

_STEP, _LIMIT = 0.25, 24
_LOGITS = np.arange(-_LIMIT, _LIMIT + _STEP, _STEP)
_LABELS_AT_ONCE, _NEWTON_STEPS = 2048, 30
_SMALLEST_SCALE = 0.05  # a positive scale keeps each label's order of images, and so its AP
# How firmly a label's scale and shift are held near those that suit all labels together. A rare
# label then takes those, and a label that is never wrong does not get an infinite scale.
_FIRMNESS = np.array([10.0, 1.0])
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
        return logits * self.scale.to(logits) + self.shift.to(logits)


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


def counted_logits(logits: Rows, targets: Rows) -> np.ndarray:
    """[2, C, bins]: the negatives and the positives of each label in each bin."""
    labels, bins = logits.shape[1], len(_LOGITS)
    counts, starts = np.zeros((2, labels * bins), np.int32), bins * np.arange(labels, dtype="i4")
    for rows in row_slices(logits.shape):
        values, truth = checked_block("logits", logits[rows], rows.start), to_numpy(targets[rows])
        places = np.rint((values.clip(-_LIMIT, _LIMIT) + _LIMIT) / _STEP).astype("i4") + starts
        for target in (0, 1):
            counts[target] += np.bincount(places[truth == target], minlength=labels * bins)
    return counts.reshape(2, labels, bins)


def fitted(counts: np.ndarray) -> Calibration:
    shared = _regression(counts.sum(1, keepdims=True), np.array([1.0, 0.0]), np.ones(2))[0]
    parts = np.split(counts, range(_LABELS_AT_ONCE, counts.shape[1], _LABELS_AT_ONCE), axis=1)
    each = np.concatenate([_regression(part, shared, _FIRMNESS) for part in parts])
    return Calibration(*torch.from_numpy(each.T.copy()))


def reliability(counts: np.ndarray, calibration: Calibration | None = None) -> dict[str, Any]:
    """For each tenth of the probability: its mean, the share of positives, and the ``pairs``.

    ``error`` is the gap between the first two, averaged over the pairs of an image and a label.
    """
    sums = np.zeros((3, _PLOTTED_BINS))
    for start in range(0, counts.shape[1], _LABELS_AT_ONCE):
        own = slice(start, start + _LABELS_AT_ONCE)
        pairs, logits = counts[:, own].sum(0), np.broadcast_to(_LOGITS, counts[0, own].shape)
        if calibration is not None:
            scale, shift = calibration.scale[own, None], calibration.shift[own, None]
            logits = logits * scale.numpy() + shift.numpy()
        bins = (expit(logits) * _PLOTTED_BINS).astype(int).clip(max=_PLOTTED_BINS - 1).ravel()
        for row, weights in zip(sums, (pairs * expit(logits), counts[1, own], pairs), strict=True):
            row += np.bincount(bins, weights.ravel(), _PLOTTED_BINS)
    expected, found, pairs = sums[:, sums[2] > 0]
    return {
        "probability": (expected / pairs).tolist(),
        "observed": (found / pairs).tolist(),
        "pairs": pairs.astype(int).tolist(),
        "error": float(np.abs(expected - found).sum() / max(pairs.sum(), 1)),
    }


def _regression(counts: np.ndarray, centre: np.ndarray, firmness: np.ndarray) -> np.ndarray:
    """[C, 2]: each label's logistic regression on its logit, by Newton's method."""
    inputs, (negatives, positives) = np.stack([_LOGITS, np.ones_like(_LOGITS)]), counts
    products, pairs = np.einsum("ib,jb->bij", inputs, inputs).reshape(-1, 4), negatives + positives

    def cost(values: np.ndarray) -> np.ndarray:
        logits = values @ inputs
        misfit = (negatives * logits - pairs * log_expit(logits)).sum(1)
        return misfit + (values - centre) ** 2 @ firmness / 2

    values, length = np.tile(centre, (len(pairs), 1)), np.ones((len(pairs), 1))
    lowest = cost(values)
    for _ in range(_NEWTON_STEPS):
        chances = expit(values @ inputs)
        slope = (pairs * chances - positives) @ inputs.T + firmness * (values - centre)
        bend = ((pairs * chances * (1 - chances)) @ products).reshape(-1, 2, 2) + np.diag(firmness)
        tried = values - length * np.linalg.solve(bend, slope[..., None])[..., 0]
        tried[:, 0] = tried[:, 0].clip(min=_SMALLEST_SCALE)
        if np.abs(tried - values).max() < 1e-4:
            break
        better = (now := cost(tried)) < lowest  # a step that overshoots is tried again, shorter
        values[better], lowest[better] = tried[better], now[better]
        length = np.where(better[:, None], (2 * length).clip(max=1), length / 4)
    return values
