"""A direction for each image, by which images that look alike are found."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from mlic_fast.inference.features import Features
from mlic_fast.inference.scoring import joined, over_features
from mlic_fast.metrics.matrices import row_slices
from mlic_fast.models import Head

_MOST_TWINS = 5  # of one image; a thousand copies of a blank page would otherwise give a million


def embedded(head: Head, features: Tensor | Features) -> Tensor:
    return joined(over_features(head, lambda x: head.embed(x.float()), features, 64))


def directions(vectors: Tensor) -> Tensor:
    """Unit vectors [N, D] around their mean, since what all images share tells none apart."""
    return F.normalize(vectors.float() - vectors.float().mean(0))


def near_pairs(units: Tensor, similarity: float) -> Iterator[tuple[int, int, float]]:
    """Each image with the earlier ones nearest to it, if their cosine is at least this."""
    for rows in row_slices((len(units), len(units))):
        cosines = (units[rows] @ units[: rows.stop].T).tril_(rows.start - 1)
        close = (cosines.amax(1) >= similarity).nonzero()[:, 0]
        values, others = cosines[close].topk(min(_MOST_TWINS, rows.stop))
        for row, place in (values >= similarity).nonzero().tolist():
            yield int(others[row, place]), rows.start + int(close[row]), float(values[row, place])
