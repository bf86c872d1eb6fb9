"""How far the mAP of some images may lie from that of very many like them.

The variance comes from AP's influence function: how much each image moves its labels' AP. That
needs only the positives' ranks, so nothing is resampled. The interval has Wilson's form, which
stays between 0 and 1 and keeps a width at a perfect score.
"""

import math

import numpy as np
from scipy.special import stdtrit

from mlic_fast.metrics.ranking import Ranking


def map_interval(ranking: Ranking, groups: np.ndarray | None = None) -> tuple[float, float] | None:
    """A 90% interval, which holds the measured mAP, or None if no label is scored.

    Few positives flatter AP, so the interval then reaches further down than up.

    Args:
        groups: [N] integers, equal for images that are copies or share a patient.
    """
    if not (count := int(ranking.scored.sum())):
        return None
    images = max(int(ranking.images.max()) + 1, int(ranking.known.max()))
    if groups is None:
        groups = np.arange(images)
    elif np.ndim(groups) != 1 or len(groups) < images:
        raise ValueError(f"groups must hold a number for each image; got {list(np.shape(groups))}")
    weights = ranking.scored / ranking.positives.clip(min=1) / count  # [C]: of each positive in mAP
    measured = float(ranking.average_precision()[ranking.scored].mean())
    groups = np.unique(groups, return_inverse=True)[1]
    size = _effective_size(ranking, weights, measured, groups)
    fair = min(float(weights[ranking.labels] @ _unflattered(ranking, groups)), measured)
    z = float(stdtrit(max(groups.max(), 1), 0.95))  # Student's t: few groups tell little variance
    return _wilson(fair, size, -z), max(_wilson(measured, size, z), measured)


def _effective_size(
    ranking: Ranking, weights: np.ndarray, mean: float, groups: np.ndarray
) -> float:
    """The number of independent trials whose share of successes would vary as this mAP does."""
    moves, of_negatives = _influences(ranking, weights)
    by_image = np.bincount(ranking.images, moves, len(groups))
    by_image -= by_image.mean()
    alone, together = by_image @ by_image, np.square(np.bincount(groups, by_image)).sum()

    # Where there are few mistakes to go by, each positive is a trial, and a group is all copies.
    trials = 1 / (weights**2 @ ranking.positives)
    most, slight = np.square(np.bincount(groups)).sum() / len(groups), trials**-2
    copies = np.clip((together + most * slight) / (alone + slight), 1, most)
    # A label's only positive cannot differ from its mean, so each label lacks one's variance.
    spread, mistake = mean * (1 - mean), copies / trials
    variance = copies * (alone + of_negatives) + copies**2 * spread * (weights @ weights)
    return float((spread + mistake) / (variance + mistake**2))


def _influences(ranking: Ranking, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """How each positive [P] moves mAP, set against a mean negative, and the negatives' variance."""
    labels, hits, above = ranking.labels, ranking.hits, ranking.above
    places, ends = np.arange(len(labels)), ranking.ptr[labels + 1]
    # The first of the positives that tie with each: all of them count one another.
    tops = np.searchsorted(last := ranking.ptr[labels] + hits, last)

    def summed_from(starts: np.ndarray, values: np.ndarray) -> np.ndarray:
        """How the precisions from these places down change, as an image joins the ranks above."""
        sums = np.append(0, (values / np.square(hits + above)).cumsum())
        return (sums[ends] - sums[starts]) * weights[labels]

    own = (ranking.precisions - ranking.average_precision()[labels]) * weights[labels]
    gains, losses = own + summed_from(tops, above), summed_from(places, hits)
    # The negatives between a positive and the one before it all have the same influence.
    between = np.where(places == ranking.ptr[labels], above, np.diff(above, prepend=0))
    negatives = (ranking.known - ranking.positives).clip(min=1)
    mean_loss = np.bincount(labels, between * losses, len(weights)) / negatives
    return gains + mean_loss[labels], float(between @ losses**2 - negatives @ mean_loss**2)


def _unflattered(ranking: Ranking, groups: np.ndarray) -> np.ndarray:
    """[P]: the precision among the images of other groups that score as high as each positive.

    AP counts a positive, and its copies, toward its own precision. One that leads its label has no
    others, and gets the share of labels that a positive leads.
    """
    count, first = len(ranking.images), ranking.ptr[ranking.labels]
    offsets = groups[ranking.images] * count
    places = np.sort(offsets + np.arange(count))  # group by group
    own = places.searchsorted(offsets + first + ranking.hits) - places.searchsorted(offsets + first)
    hits = ranking.hits - own
    others = hits + ranking.above
    leading = (ranking.above[ranking.ptr[:-1][ranking.scored]] == 0).mean()
    return np.where(others > 0, hits / others.clip(min=1), leading)


def _wilson(share: float, size: float, z: float) -> float:
    pull = z * z / size
    reach = z * math.sqrt((share * (1 - share) + pull / 4) / size)
    return min(max((share + pull / 2 + reach) / (1 + pull), 0.0), 1.0)
