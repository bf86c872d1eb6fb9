"""The labels against which held-out scores are good evidence."""

import numpy as np
from scipy.special import expit, logit

from mlic_fast.metrics.calibration import Bins, Calibration, calibrated, counted_logits, fitted
from mlic_fast.metrics.matrices import Rows, block_pairs

# An absent label is doubted above the first probability, and a given one below the second. People
# leave a true label out more often than they add a false one. Both were chosen on VOC 2007 train.
_MISSING, _WRONG = logit(0.8), logit(0.05)
_CLEAR, _FEWEST_CLEAR = 1.0, 3  # in logits from a label's base rate, and in images


def surest_disagreements(
    logits: Rows, targets: Rows, count: int, *, calibrate: bool = True
) -> list[tuple[int, int, int, float]]:
    """At most ``count`` of (row, label, target, probability), the surest first."""
    bins = counted_logits((logits, targets))
    fit = fitted(bins) if calibrate else None
    lowest_missing, highest_wrong = _limits(bins, fit)
    best, places, given = np.empty(0), np.empty(0, np.int64), np.empty(0, np.int8)
    for first, block, truth in block_pairs("logits", calibrated(logits, fit), targets):
        missing, wrong = (
            (truth == 0) & (block > lowest_missing),
            (truth == 1) & (block < highest_wrong),
        )
        against = np.where(missing, block - _MISSING, np.where(wrong, _WRONG - block, 0)).ravel()
        new = np.flatnonzero(against > (best[-1] if len(best) == count else 0))
        best, given = np.append(best, against[new]), np.append(given, truth.ravel()[new])
        places = np.append(places, first * block.shape[1] + new)
        kept = np.argsort(-best, kind="stable")[:count]
        best, places, given = best[kept], places[kept], given[kept]
    probabilities = expit(np.where(given, _WRONG - best, _MISSING + best))
    columns = *np.divmod(places, logits.shape[1]), given, probabilities
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _limits(bins: Bins, fit: Calibration | None) -> np.ndarray:
    """[2, C]: the logits above which a negative, and below which a positive, may be doubted.

    A rare label's probability is low on any image, so it must also be below the base rate. And
    where the model does not clearly know most of a label's positives, the fault is the model's.
    The same holds for the negatives.
    """
    limits = np.empty((2, len(bins.centres)))
    for own, part in bins.parts():
        totals = part.counts.sum(2)
        usual = np.log((totals[1] + 0.5) / (totals[0] + 0.5))
        lead = logit(part.probabilities(fit, own)) - usual[:, None]
        for target, sign in (0, -1), (1, 1):
            clear = (part.counts[target] * (sign * lead > _CLEAR)).sum(1)
            is_known = (clear >= _FEWEST_CLEAR) & (2 * clear >= totals[target])
            limits[target, own] = np.where(is_known, usual, -sign * np.inf)
    return limits
