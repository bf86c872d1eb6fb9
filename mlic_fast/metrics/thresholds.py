"""Thresholds for a high F1. A label with few examples takes that of the labels like it."""

import numpy as np
import torch
from torch import Tensor

from mlic_fast.metrics.matrices import Rows, block_pairs
from mlic_fast.metrics.ranking import Ranking, first_highest
from mlic_fast.metrics.tallying import BANDS, band_of

_ENOUGH = 10  # positives; with fewer, the best F1 says more about the sample than about the label
_MAX_CUT = 12.0  # a float32 probability cannot tell much larger logits apart
_GRID = np.linspace(-_MAX_CUT, _MAX_CUT, 481)  # the cuts that labels may share


def tuned_thresholds(
    logits: Rows, targets: Rows, ranking: Ranking, counts: Tensor | np.ndarray | None
) -> Tensor:
    """What `tune_thresholds` returns, from the ``ranking`` and at most one more pass."""
    labels = len(ranking.known)
    bands = np.zeros(labels, np.int64) if counts is None else band_of(counts, labels)
    usable = ranking.positives < ranking.known  # with no negatives, the lowest cut always wins

    # A label's own cut lies in the middle of the gap between scores at which its F1 is highest.
    sizes = ranking.hits + ranking.above + ranking.positives[ranking.labels]
    best = first_highest(ranking.hits / sizes, ranking.labels)
    evidence = ranking.positives[ranking.labels] if counts is None else ranking.hits
    best = best[(evidence[best] >= _ENOUGH) & usable[ranking.labels[best]]]
    lowest_in, highest_out = (part[best].astype(float) for part in (ranking.scores, ranking.below))
    highest_out = np.where(highest_out > -np.inf, highest_out, lowest_in - 1)
    cuts = np.full(labels, np.nan)
    cuts[ranking.labels[best]] = np.clip([highest_out, lowest_in], -_MAX_CUT, _MAX_CUT).mean(0)

    if np.isnan(cuts).any():
        shared = _shared_cuts(logits, targets, ranking, np.where(usable, bands, len(BANDS)))
        cuts = np.where(np.isnan(cuts), shared[bands], cuts)
    return torch.from_numpy(cuts).sigmoid().float()


def _shared_cuts(logits: Rows, targets: Rows, ranking: Ranking, bands: np.ndarray) -> np.ndarray:
    """For each band, the cut of the best F1 over its decisions. One past the last is left out."""
    positives = _histogram(ranking.scores, bands[ranking.labels])
    negatives = np.zeros_like(positives)
    for _, block, truth in block_pairs("logits", logits, targets):
        negatives += _histogram(np.where(truth == 0, block, -np.inf), bands)
    overall = _best_cut(positives.sum(0), negatives.sum(0), 0.0)
    return np.array([_best_cut(*pair, overall) for pair in zip(positives, negatives, strict=True)])


def _histogram(scores: np.ndarray, bands: np.ndarray) -> np.ndarray:
    """[bands, cuts + 1]: how many scores reach exactly so many of the grid's cuts."""
    bins = len(_GRID) + 1
    reached = (scores * ((bins - 2) / (2 * _MAX_CUT)) + bins // 2).clip(0, bins - 1).astype(np.intp)
    reached += bands * bins
    return np.bincount(reached.ravel(), minlength=(len(BANDS) + 1) * bins).reshape(-1, bins)[:-1]


def _best_cut(positives: np.ndarray, negatives: np.ndarray, otherwise: float) -> float:
    hits, alarms = (counts[:0:-1].cumsum()[::-1] for counts in (positives, negatives))
    if positives.sum() < _ENOUGH or not hits.any():
        return otherwise
    f1 = hits / (hits + alarms + positives.sum())
    best = _GRID[f1 == f1.max()]
    return best[len(best) // 2]
