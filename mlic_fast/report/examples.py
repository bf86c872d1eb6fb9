"""Which images the report shows."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

_ROWS = 1024  # images handled at a time, so that no mask is as large as the logits


class Example(NamedTuple):
    image: int
    label: int


def worst_mistakes(
    logits: Tensor, targets: Tensor, decisions: Tensor, *, truth: int, count: int
) -> list[Example]:
    """The surest wrong decisions whose target is ``truth``, worst first; all inputs are [N, C].

    An image appears once. A label appears at most three times while others have mistakes to show.
    """
    blocks = zip(logits.split(_ROWS), targets.split(_ROWS), decisions.split(_ROWS), strict=True)
    worst = [
        (-block if truth else block).where((wanted == truth) & (said != truth), -torch.inf).max(1)
        for block, wanted, said in blocks
    ]
    sureness, labels = (torch.cat(parts) for parts in zip(*worst, strict=True))
    images = sureness.argsort(descending=True, stable=True)[: int((sureness > -torch.inf).sum())]
    seen: Counter[int] = Counter()
    varied: list[int] = []
    repeats: list[int] = []
    for rank, label in enumerate(labels[images].tolist()):
        seen[label] += 1
        (varied if seen[label] <= 3 else repeats).append(rank)
    chosen = images[sorted((varied + repeats)[:count])]
    return [Example(image, int(labels[image])) for image in chosen.tolist()]


def best_positives(
    logits: Tensor, targets: Tensor, labels: Iterable[int], *, count: int
) -> list[Example]:
    """For the first ``count`` of ``labels`` that have positives, the one with the highest logit."""
    examples: list[Example] = []
    for label in labels:
        if len(examples) == count:
            break
        if len(images := (targets[:, label] == 1).nonzero().flatten()):
            examples.append(Example(int(images[logits[images, label].argmax()]), label))
    return examples
