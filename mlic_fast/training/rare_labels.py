"""How far an image's top places should favour rare labels, as found on held-out scores.

Ranked by probability, the commonest labels fill nearly every place. That gives the most right tags,
but many labels are then never named.
"""

from torch import Tensor

from mlic_fast.metrics.decisions import rare_bonus
from mlic_fast.metrics.matrices import Rows
from mlic_fast.metrics.tallying import tally
from mlic_fast.training.resolving import MANY_LABELS

_WEIGHTS = (0.05, 0.1, 0.15, 0.2, 0.25, 0.35, 0.5)
_KEPT = 0.99  # the share of the right tags that must remain
_MOST_SCORES = 1 << 23


def rare_weight(logits: Rows, targets: Rows, counts: Tensor) -> float:
    """The weight with the best F1 over the labels, of those that cost next to no right tags."""
    if len(counts) < MANY_LABELS:
        return 0.0
    rows = slice(0, min(_MOST_SCORES // len(counts) + 1, len(logits)))
    logits, targets = logits[rows], targets[rows]
    plain = tally(logits, targets)
    found = {0.0: plain.annotation()}
    for weight in _WEIGHTS:
        counted = tally(logits, targets, bonus=rare_bonus(weight, counts), ranking=plain.ranking)
        if (figures := counted.annotation())["OF1"] < _KEPT * found[0.0]["OF1"]:
            break
        found[weight] = figures
    return max(found, key=lambda weight: found[weight]["CF1"])
