"""How the runs of three seeds decide a claim. The rules are the same for every paper."""

import statistics
from collections.abc import Sequence

from mlic_fast.analysis.comparison import welch

HOLDS, FAILS, UNTOLD = "holds", "does not hold", "cannot be told here"

LEAST_GAIN = 0.2
"""A smaller difference, in points, counts as none."""

Scores = Sequence[float]
"""One for each seed, in points."""


def difference(first: Scores, second: Scores) -> tuple[float, float]:
    """That of the means, and half the width of Welch's 95% interval around it."""
    gap = statistics.mean(first) - statistics.mean(second)
    if not (statistics.variance(first) or statistics.variance(second)):
        return gap, 0.0
    *_, reach = welch([first, second])
    return gap, reach


def above(first: Scores, second: Scores, by: float = LEAST_GAIN) -> str:
    """Whether ``first`` lies more than ``by`` above ``second``, which may be negative."""
    gap, doubt = difference(first, second)
    return HOLDS if gap - doubt > by else FAILS if gap + doubt < by else UNTOLD


def all_of(verdicts: Sequence[str]) -> str:
    return FAILS if FAILS in verdicts else UNTOLD if UNTOLD in verdicts else HOLDS
