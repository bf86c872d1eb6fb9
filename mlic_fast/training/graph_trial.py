"""How far a label should lean on its neighbours, as found on held-out training images.

Labels that occur together often look alike, but not in every data set. Where they do not, mixing
their classifiers does harm.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from mlic_fast import metrics, ops
from mlic_fast.data import LabelSet
from mlic_fast.graph import Graph
from mlic_fast.training.closed_form import ridge_classifiers

_FACTORS = (1.0, 0.5, 0.25, 0.1, 0.01)
_FEWEST_IMAGES, _MOST_IMAGES, _MOST_LABELS = 20, 4096, 4096  # to score

Read = Callable[[Sequence[int]], Iterable[tuple[Tensor, Tensor]]]
"""From rows of the training set to batches of their pooled features and their targets."""


def best_factor(data: LabelSet, read: Read, link: Callable[[Tensor], Graph]) -> float:
    """By what to multiply the weights of the edges between labels.

    The ridge regression and the graph, which ``link`` makes of pair counts, both come from the
    other images. A graph that had seen the held-out ones would give their labels away.
    """
    random = np.random.default_rng(0)
    held, rest = np.split(random.permutation(len(data)), [min(len(data) // 5, _MOST_IMAGES)])
    present = np.flatnonzero(data.subset(held).counts.numpy())
    if len(held) < _FEWEST_IMAGES or len(present) < 2:
        return 1.0
    labels = torch.from_numpy(random.permutation(present)[:_MOST_LABELS])
    graph = link(ops.cooccurrence(data.subset(rest).positives))
    own = ridge_classifiers(read(np.sort(rest).tolist()), len(data.names)).cpu()
    source, target = graph.edge_index
    kept = torch.bincount(target, graph.weight * (source == target), graph.num_nodes)
    alone, mixed = kept[labels, None] * own[labels], (graph @ own)[labels]

    batches = [(x.cpu(), targets[:, labels]) for x, targets in read(held.tolist())]
    x, targets = map(torch.cat, zip(*batches, strict=True))
    precisions = torch.stack(
        [metrics.average_precision(x @ alone.lerp(mixed, factor).T, targets) for factor in _FACTORS]
    )
    # The highest factor is taken that lies within two standard errors of the best.
    losses = precisions[precisions.mean(1).argmax()] - precisions
    good = losses.mean(1) <= 2 * losses.std(1) / len(labels) ** 0.5
    return _FACTORS[int(good.byte().argmax())]
