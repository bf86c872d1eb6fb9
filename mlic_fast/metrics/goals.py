"""The tightest cut at which a label's recall or precision is likely to reach a goal."""

import math

import numpy as np
from scipy.special import betainc

from mlic_fast.metrics.ranking import Ranking, first_highest

_MARGIN = 1e-4  # a label is predicted above its cut, so the cut lies just under a positive
_RELATIVE_MARGIN = 1e-5  # float32 would round that margin away beside a large logit


def positives_needed(goal: float, confidence: float) -> int:
    """With fewer, not even a model that makes no mistake on them would show the goal."""
    return math.ceil(math.log(1 - confidence) / math.log(goal))


def goal_cuts(ranking: Ranking, measure: str, goal: float, confidence: float) -> np.ndarray:
    """[C] logits, or NaN for a label that has no such cut.

    A cut passes if the exact lower bound of Clopper and Pearson on the ``measure`` reaches the
    ``goal``. For recall the highest such cut is taken, and for precision the lowest.
    """
    hits, labels = ranking.hits, ranking.labels
    misses = ranking.positives[labels] - hits if measure == "recall" else ranking.above
    passes = np.flatnonzero(betainc(hits, misses + 1, goal) <= 1 - confidence)
    cuts = np.full(len(ranking.known), np.nan)
    if len(passes):
        scores = ranking.scores[passes].astype(float)
        best = first_highest(scores if measure == "recall" else -scores, labels[passes])
        margins = np.maximum(_MARGIN, _RELATIVE_MARGIN * np.abs(scores[best]))
        cuts[labels[passes[best]]] = scores[best] - margins
    return cuts
