"""Which images the report shows."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mlic_fast.metrics.ranking import Ranking
from mlic_fast.metrics.tallying import Tally


class Example(NamedTuple):
    image: int
    label: int


Shown = list[tuple[Example, float]]
"""Examples, each with its logit."""


def surest_mistakes(counted: Tally, *, truth: int, count: int) -> Shown:
    """The surest wrong decisions whose target is ``truth``, worst first.

    An image appears once. A label appears at most three times while others have mistakes to show.
    """
    labels, logits = counted.mistaken[:, truth], counted.mistaken_logits[:, truth]
    images = np.argsort(logits if truth else -logits, kind="stable")
    images = images[labels[images] >= 0]
    seen: Counter[int] = Counter()
    varied: list[int] = []
    repeats: list[int] = []
    for place, label in enumerate(labels[images].tolist()):
        seen[label] += 1
        (varied if seen[label] <= 3 else repeats).append(place)
    chosen = images[sorted((varied + repeats)[:count])].tolist()
    return [(Example(image, int(labels[image])), float(logits[image])) for image in chosen]


def surest_positives(ranking: Ranking, labels: Iterable[int], *, count: int) -> Shown:
    """For the first ``count`` of ``labels`` that have positives, the one with the highest logit."""
    found = [(label, ranking.ptr[label]) for label in labels if ranking.positives[label]][:count]
    return [(Example(int(ranking.images[i]), c), float(ranking.scores[i])) for c, i in found]
