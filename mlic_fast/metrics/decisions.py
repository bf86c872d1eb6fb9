"""Which labels are predicted, by a threshold, a top k or both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mlic_fast._checks import check_count

LEAST_PROBABILITY = torch.finfo(torch.float32).tiny  # some processors take anything less for 0
_GREATEST_PROBABILITY = 1 - 2.0**-24  # the float32 before 1


@dataclass(frozen=True, eq=False)
class Cuts:
    """A ``threshold`` given as ``logits``, a number or [C]. They stay exact near 0 and 1."""

    logits: float | Sequence[float] | Tensor | np.ndarray


Threshold = float | Sequence[float] | Tensor | np.ndarray | Cuts | None
Bonus = Tensor | np.ndarray | None
"""[C]: what is added to each label's logit where labels compete for an image's top places."""


def decider(
    labels: int, threshold: Threshold, top_k: int | None, bonus: Bonus = None
) -> Callable[[np.ndarray], np.ndarray]:
    """The checked rule, as a function from logits [n, C] to decisions [n, C]."""
    if top_k is not None:
        check_count("top_k", top_k, 1)
    cuts = None if threshold is None else as_cuts(threshold, labels).numpy()
    added = checked_bonus(bonus, labels)

    def decide(logits: np.ndarray) -> np.ndarray:
        keep = np.ones(logits.shape, bool) if cuts is None else logits > cuts.astype(logits.dtype)
        if top_k is not None and top_k < labels:
            if added is not None:  # a label below its threshold must not take another's place
                logits = np.where(keep, logits + added, -np.inf)
            last = np.partition(logits, -top_k)[:, -top_k, None]
            among = logits >= last
            for row in np.flatnonzero((surplus := among.sum(1) - top_k) > 0):
                among[row, np.flatnonzero(logits[row] == last[row])[-surplus[row] :]] = False
            keep &= among
        return keep

    return decide


def checked_bonus(bonus: Bonus, labels: int) -> np.ndarray | None:
    if bonus is None:
        return None
    values = torch.as_tensor(bonus, dtype=torch.float32, device="cpu").detach()
    if values.shape != (labels,) or not values.isfinite().all():
        raise ValueError(f"bonus must hold a finite number for each of {labels} labels")
    return values.numpy()


def rare_bonus(weight: float, counts: Tensor | None) -> Tensor | None:
    """The `Bonus` of labels that have these ``counts`` [C] of training images."""
    return -weight * counts.clamp(min=1).log() if weight and counts is not None else None


def leaders(logits: np.ndarray, count: int, left_out: np.ndarray | None = None) -> np.ndarray:
    """Each row's ``count`` best columns in order, or -1 where it has no more. Ties go to the first.

    ``left_out`` holds flat places that take no part.
    """
    found = np.full((len(logits), count), -1)
    rest, rows = np.maximum(logits, np.finfo(logits.dtype).min), np.arange(len(logits))
    if left_out is not None:
        rest.ravel()[left_out] = -np.inf
    for place in range(min(count, logits.shape[1])):  # a few SIMD scans beat one selection
        best = rest.argmax(1)
        found[:, place] = np.where(rest[rows, best] > -np.inf, best, -1)
        rest[rows, best] = -np.inf
    return found


def as_cuts(threshold: Threshold, labels: int) -> Tensor:
    """The checked threshold as [C] float64 logits."""
    given = threshold.logits if isinstance(threshold, Cuts) else threshold
    try:
        values = torch.as_tensor(given, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError):
        raise TypeError(f"threshold must be a number, [C] or None; got {threshold!r}") from None
    if values.shape not in ((), (labels,)):
        raise ValueError(f"threshold must be a number or [{labels}]; got {list(values.shape)}")
    if isinstance(threshold, Cuts):
        if values.isnan().any():
            raise ValueError("a threshold's logit must not be NaN")
        return values.expand(labels)
    if (invalid := ~((values >= 0) & (values <= 1))).any():
        raise ValueError(f"threshold is a probability, 0 to 1; got {float(values[invalid][0])}")
    return values.expand(labels).logit()


def as_thresholds(cuts: Tensor) -> Tensor:
    """Cuts as float32 probabilities. Only an infinite one gives 0 or 1."""
    nearest = cuts.double().sigmoid().float()
    return nearest.where(cuts.isinf(), nearest.clamp(LEAST_PROBABILITY, _GREATEST_PROBABILITY))
