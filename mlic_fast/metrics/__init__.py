"""Ranking and decision metrics for multi-label classification.

Scores and targets are [N, C] tensors or arrays, on any device, or a `LazyMatrix`. Targets may also
be sparse. They are 0, 1 or ``UNKNOWN``, and unknown ones are skipped. Results are fractions, on the
CPU. The work is done in blocks, so the memory that it takes does not grow with N × C.

Where a function takes ``logits``, give ``probabilities=True`` if they have been through a sigmoid.
A hundred or more varied scores that all lie from 0 to 1 are refused unless it is True or False.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlic_fast._checks import check_flag
from mlic_fast.metrics.decisions import Bonus, Cuts, Threshold, decider
from mlic_fast.metrics.matrices import (
    LazyMatrix,
    Matrix,
    Rows,
    blocks,
    checked_block,
    checked_pair,
    checked_scores,
    widened,
)
from mlic_fast.metrics.ranking import rank
from mlic_fast.metrics.tallying import tally
from mlic_fast.metrics.thresholds import tuned_thresholds

__all__ = [
    "Cuts",
    "LazyMatrix",
    "average_precision",
    "decide",
    "evaluate",
    "per_label",
    "precision_recall_curve",
    "tune_thresholds",
]

Given = Matrix | LazyMatrix

_TELLING = 100  # scores; fewer logits may all lie from 0 to 1 by chance


def average_precision(scores: Given, targets: Given, *, method: str = "step") -> Tensor:
    """Each label's average precision, [C] float64; NaN for a label with no positives.

    ``"step"`` is the mean precision at the positives, with tied scores grouped, as in
    scikit-learn. ``"envelope"`` first raises each precision to the best at any higher recall
    (VOC 2010), and ``"11-point"`` averages that envelope at recalls 0, 0.1, ..., 1 (VOC 2007).
    """
    if method not in ("step", *_AREAS):
        raise ValueError(f"method must be one of step, {', '.join(_AREAS)}; got {method!r}")
    ranking = rank("scores", *checked_pair("scores", scores, targets))
    if method == "step":
        return torch.from_numpy(ranking.average_precision())
    points = zip(ranking.by_label(ranking.hits), ranking.by_label(ranking.precisions), strict=True)
    areas = [
        _AREAS[method](hits, np.maximum.accumulate(precisions[::-1])[::-1]) if len(hits) else np.nan
        for hits, precisions in points
    ]
    return torch.tensor(areas, dtype=torch.float64)


def precision_recall_curve(scores: Given, targets: Given) -> list[tuple[Tensor, Tensor]]:
    """For each label, (precision, recall) at each of its positives, from the best score down."""
    return rank("scores", *checked_pair("scores", scores, targets)).curves()


def decide(
    logits: Given,
    *,
    threshold: Threshold = 0.5,
    top_k: int | None = None,
    bonus: Bonus = None,
    probabilities: bool | None = None,
) -> Tensor:
    """The predicted labels, [N, C] bool.

    A label is predicted when its probability is above ``threshold`` (a number, [C] or `Cuts`) and
    it is among the image's ``top_k``, where ties go to the lower index. ``None`` turns a rule off.
    """
    logits = _as_logits(logits, probabilities)
    rule = decider(logits.shape[1], threshold, top_k, bonus)
    parts = [rule(checked_block("logits", block, first)) for first, block in blocks(logits)]
    return torch.from_numpy(np.concatenate(parts))


def per_label(
    logits: Given,
    targets: Given,
    *,
    threshold: Threshold = 0.5,
    top_k: int | None = None,
    bonus: Bonus = None,
    probabilities: bool | None = None,
) -> dict[str, Tensor]:
    """Each label's figures, all [C], for the decisions of :func:`decide`.

    ``AP``, ``precision``, ``recall`` and ``F1`` are float64, and NaN for a label with no
    positives or no negatives. ``base_rate`` is the share of positives, and so the AP of guessing.
    ``known``, ``positives``, ``predicted`` and ``true_positives`` count images.
    """
    logits = _as_logits(logits, probabilities)
    return tally(
        *checked_pair("logits", logits, targets), threshold, top_k, bonus=bonus
    ).per_label()


def evaluate(
    logits: Given,
    targets: Given,
    *,
    threshold: Threshold = 0.5,
    top_k: int | None = None,
    bonus: Bonus = None,
    counts: Tensor | np.ndarray | None = None,
    probabilities: bool | None = None,
) -> dict[str, Any]:
    """The field's summary figures, as Python numbers, for the decisions of :func:`decide`.

    ``mAP``, ``CP`` and ``CR`` are means over the labels that have positives and negatives. The
    others' indices are ``labels_without_positives`` and, if there are any,
    ``labels_without_negatives``. ``OP``, ``OR`` and ``accuracy`` pool all known decisions.
    ``CF1`` and ``OF1`` are harmonic means, and ``N+`` counts the labels that were
    predicted rightly at least once. ``P@1``, ``P@3``, ``P@5`` and ``nDCG@5`` judge each image's
    best known labels, whatever the decisions. A figure with nothing to measure is NaN.

    ``counts`` [C], each label's number of training images, adds ``mAP_frequent`` (over 100),
    ``mAP_middling`` (11 to 100) and ``mAP_rare`` (up to 10).
    """
    logits = _as_logits(logits, probabilities)
    figures = tally(
        *checked_pair("logits", logits, targets), threshold, top_k, bonus=bonus
    ).figures(counts)
    if not figures["labels_without_negatives"]:  # callers may take all other values for numbers
        del figures["labels_without_negatives"]
    return figures


def tune_thresholds(
    logits: Given,
    targets: Given,
    *,
    counts: Tensor | np.ndarray | None = None,
    probabilities: bool | None = None,
) -> Tensor:
    """Thresholds for a high F1 on each label, as [C] float32 probabilities.

    A label with at least 10 positives, and a negative, gets the threshold of its own best F1.
    The others share the threshold of the best F1 over all decisions, or 0.5 if all labels
    together have fewer than 10 positives.

    ``counts`` [C], each label's number of training images, suits a long tail. A label then keeps
    its own threshold only if that finds 10 of its positives. The frequent, the middling and the
    rare labels each share one.
    """
    logits, targets = checked_pair("logits", _as_logits(logits, probabilities), targets)
    return tuned_thresholds(logits, targets, rank("logits", logits, targets), counts)


def _as_logits(scores: Given, probabilities: bool | None) -> Rows:
    given = checked_scores("logits", scores)
    if probabilities is not None:
        check_flag("probabilities", probabilities)
    elif _look_like_probabilities(given):
        raise ValueError(
            "these scores all lie from 0 to 1, and as logits they would predict every label: give "
            "probabilities=True if they have been through a sigmoid, or else probabilities=False"
        )
    if not probabilities:
        return given

    def read(rows: slice) -> Tensor:
        block = given[rows].cpu().double()
        if not ((block >= 0) & (block <= 1)).all():
            raise ValueError("with probabilities=True, every score must be from 0 to 1")
        return block.logit()

    return LazyMatrix((given.shape[0], given.shape[1]), read)


def _look_like_probabilities(scores: Rows) -> bool:
    """Scores that are all equal do not, nor do decisions of 0 and 1, which work as logits.

    Logits nearly always give themselves away in the first row, and then no more is read.
    """
    if scores.shape[0] * scores.shape[1] < _TELLING:
        return False
    first, varied, fractional = widened(scores[:1]), False, False
    for _, block in chain([(0, first)], blocks(scores)):
        values = widened(block)
        if not ((values >= 0) & (values <= 1)).all():
            return False
        varied = varied or bool((values != first[0, 0]).any())
        fractional = fractional or bool(values.frac().any())
    return varied and fractional


def _eleven_point(hits: np.ndarray, envelope: np.ndarray) -> float:
    reached = (10 * hits).searchsorted(np.arange(11) * len(hits))  # in integers: 3/10 is 0.3
    return envelope[reached].mean()


_AREAS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "envelope": lambda hits, envelope: envelope.mean(),
    "11-point": _eleven_point,
}
