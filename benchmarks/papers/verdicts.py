"""How the runs of three seeds decide a claim. The rules are the same for every paper."""

import math
import statistics
from collections.abc import Sequence

HOLDS, FAILS, UNTOLD = "holds", "does not hold", "cannot be told here"

LEAST_GAIN = 0.2
"""A smaller difference, in points, counts as none."""
_ERRORS = 2  # standard errors of a difference between two means

Scores = Sequence[float]
"""One for each seed, in points."""


def difference(first: Scores, second: Scores) -> tuple[float, float]:
    """That of the means, and by how much the seeds leave it in doubt."""
    error = math.sqrt(sum(statistics.variance(each) / len(each) for each in (first, second)))
    return statistics.mean(first) - statistics.mean(second), _ERRORS * error


def above(first: Scores, second: Scores, by: float = LEAST_GAIN) -> str:
    """Whether ``first`` lies more than ``by`` above ``second``, which may be negative."""
    gap, doubt = difference(first, second)
    return HOLDS if gap - doubt > by else FAILS if gap + doubt < by else UNTOLD


def all_of(verdicts: Sequence[str]) -> str:
    return FAILS if FAILS in verdicts else UNTOLD if UNTOLD in verdicts else HOLDS
