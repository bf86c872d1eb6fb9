"""Ranking and decision metrics for multi-label classification.

Scores and targets are [N, C] tensors or arrays, on any device. Targets are 0, 1 or ``UNKNOWN``,
and unknown ones are skipped. Results are fractions, on the CPU. The work is done in blocks, so
the memory that it takes does not grow with N × C.
"""

from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from threading import Thread
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlic_fast._labels import UNKNOWN

__all__ = [
    "average_precision",
    "decide",
    "evaluate",
    "per_label",
    "precision_recall_curve",
    "tune_thresholds",
]

Matrix = Tensor | np.ndarray
Threshold = float | Sequence[float] | Tensor | np.ndarray | None

_BLOCK = 1 << 22  # elements handled at a time
_TILE = 1 << 15  # elements transposed at a time: source and result both stay in the L2 cache
_MIN_POSITIVES = 10  # with fewer, the best F1 says more about the sample than about the label
_MAX_CUT = 12.0  # a float32 probability cannot tell much larger logits apart


def average_precision(scores: Matrix, targets: Matrix, *, method: str = "step") -> Tensor:
    """Each label's average precision, [C] float64; NaN for a label with no positives.

    ``"step"`` is the mean precision at the positives, with tied scores grouped, as in
    scikit-learn. ``"envelope"`` first raises each precision to the best at any higher recall
    (VOC 2010), and ``"11-point"`` averages that envelope at recalls 0, 0.1, ..., 1 (VOC 2007).
    """
    if method not in _AREAS:
        raise ValueError(f"method must be one of {', '.join(_AREAS)}; got {method!r}")
    scores, targets = _checked_pair("scores", scores, targets)
    areas = [
        _AREAS[method](*ranking.at_positives()) if len(ranking.positives) else np.nan
        for ranking in _rankings("scores", scores, targets)
    ]
    return torch.tensor(areas, dtype=torch.float64)


def precision_recall_curve(scores: Matrix, targets: Matrix) -> list[tuple[Tensor, Tensor]]:
    """For each label, (precision, recall) at each of its positives, from the best score down."""
    scores, targets = _checked_pair("scores", scores, targets)
    points = (ranking.at_positives() for ranking in _rankings("scores", scores, targets))
    return [
        (torch.from_numpy(hits / predicted), torch.from_numpy(hits / len(hits)))
        for hits, predicted in points
    ]


def decide(logits: Matrix, *, threshold: Threshold = 0.5, top_k: int | None = None) -> Tensor:
    """The predicted labels, [N, C] bool.

    A label is predicted when its probability is above ``threshold`` (a number or [C]) and it is
    among the image's ``top_k``, where ties go to the lower index. ``None`` turns either rule off.
    """
    logits = _checked_scores("logits", logits)
    return torch.cat([block for _, block in _decisions(logits, threshold, top_k)])


def per_label(
    logits: Matrix, targets: Matrix, *, threshold: Threshold = 0.5, top_k: int | None = None
) -> dict[str, Tensor]:
    """Each label's figures, all [C], for the decisions of :func:`decide`.

    ``AP``, ``precision``, ``recall`` and ``F1`` are float64, and NaN for a label with no
    positives. ``known``, ``positives``, ``predicted`` and ``true_positives`` count images.
    """
    if threshold is None and top_k is None:
        raise ValueError("threshold and top_k are both None, which would predict every label")
    logits, targets = _checked_pair("logits", logits, targets)
    counts = np.zeros((4, logits.shape[1]), np.int64)
    for rows, decisions in _decisions(logits, threshold, top_k):
        block, said = _to_numpy(targets[rows]), decisions.numpy()
        is_known, is_positive = block != UNKNOWN, block == 1
        masks = is_known, is_positive, said & is_known, said & is_positive
        counts += [mask.sum(0, dtype=np.int32) for mask in masks]
    known, positives, predicted, hits = torch.from_numpy(counts)
    scored = torch.where(positives > 0, hits.double(), torch.nan)
    return {
        "AP": average_precision(logits, targets),
        "precision": scored / predicted.clamp(min=1),
        "recall": scored / positives,
        "F1": 2 * scored / (predicted + positives),
        "known": known,
        "positives": positives,
        "predicted": predicted,
        "true_positives": hits,
    }


def evaluate(
    logits: Matrix, targets: Matrix, *, threshold: Threshold = 0.5, top_k: int | None = None
) -> dict[str, Any]:
    """The field's summary figures, as Python numbers, for the decisions of :func:`decide`.

    ``mAP``, ``CP`` and ``CR`` are means over the labels that have positives, and the indices of
    the others are ``labels_without_positives``. ``OP``, ``OR`` and ``accuracy`` pool all known
    decisions. ``CF1`` and ``OF1`` are harmonic means, and ``N+`` counts the labels that were
    predicted rightly at least once. A figure with nothing to measure is NaN.
    """
    labels = per_label(logits, targets, threshold=threshold, top_k=top_k)
    known, positives, predicted, hits = (
        int(labels[key].sum()) for key in ("known", "positives", "predicted", "true_positives")
    )
    precision, recall = float(labels["precision"].nanmean()), float(labels["recall"].nanmean())
    return {
        "mAP": float(labels["AP"].nanmean()),
        "CP": precision,
        "CR": recall,
        "CF1": 2 * precision * recall / (precision + recall) if precision + recall else 0.0,
        "OP": hits / max(predicted, 1) if known else np.nan,
        "OR": hits / positives if positives else np.nan,
        "OF1": 2 * hits / (predicted + positives) if predicted + positives else np.nan,
        "accuracy": 1 - (predicted + positives - 2 * hits) / known if known else np.nan,
        "N+": int(labels["true_positives"].count_nonzero()),
        "labels_without_positives": (labels["positives"] == 0).nonzero().flatten().tolist(),
    }


def tune_thresholds(logits: Matrix, targets: Matrix) -> Tensor:
    """Thresholds for a high F1 on each label, as [C] float32 probabilities.

    A label with at least 10 positives, and a negative, gets the threshold of its own best F1.
    The others share the threshold of the best F1 over all decisions, or 0.5 if all labels
    together have fewer than 10 positives.
    """
    logits, targets = _checked_pair("logits", logits, targets)
    grid = np.linspace(-_MAX_CUT, _MAX_CUT, 481)
    hits, sizes = np.zeros((2, len(grid)), np.int64)
    cuts = np.full(logits.shape[1], np.nan)
    total = 0
    for label, ranking in enumerate(_rankings("logits", logits, targets)):
        positives = len(ranking.positives)
        if positives == len(ranking.scores):  # with no negatives, the lowest cut always wins
            continue
        total += positives
        hits += _count_from(ranking.positives, grid)
        sizes += _count_from(ranking.scores, grid) + positives
        if positives >= _MIN_POSITIVES:
            cuts[label] = ranking.best_cut()
    shared = 0.0
    if total >= _MIN_POSITIVES and hits.any():
        f1 = hits / sizes
        best = grid[f1 == f1.max()]
        shared = best[len(best) // 2]
    cuts = np.nan_to_num(cuts, nan=shared).clip(-_MAX_CUT, _MAX_CUT)
    return torch.from_numpy(cuts).sigmoid().float()


class _Ranking(NamedTuple):
    """One label's scores in ascending order: of all known images, and of the positives alone.

    Every metric needs only how many scores reach each positive's. So values are sorted, which
    numpy does with SIMD, and no permutation is ever computed.
    """

    scores: np.ndarray
    positives: np.ndarray

    def at_positives(self) -> tuple[np.ndarray, np.ndarray]:
        """(true positives, predictions) with the cut at each positive, from the best down."""
        hits = _count_from(self.positives, self.positives)
        return hits[::-1], _count_from(self.scores, self.positives)[::-1]

    def best_cut(self) -> float:
        """The middle of the gap between scores at which F1 is highest."""
        hits, predicted = self.at_positives()
        first = len(self.scores) - predicted[np.argmax(hits / (predicted + len(hits)))]
        lowest_in = float(self.scores[first])
        highest_out = float(self.scores[first - 1]) if first else lowest_in - 1
        return float(np.clip([highest_out, lowest_in], -_MAX_CUT, _MAX_CUT).mean())


def _count_from(ascending: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    return len(ascending) - ascending.searchsorted(cuts.astype(ascending.dtype, copy=False))


def _envelope(hits: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate((hits / predicted)[::-1])[::-1]


def _eleven_point(hits: np.ndarray, predicted: np.ndarray) -> float:
    reached = (10 * hits).searchsorted(np.arange(11) * len(hits))  # in integers: 3/10 is 0.3
    return _envelope(hits, predicted)[reached].mean()


_AREAS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "step": lambda hits, predicted: (hits / predicted).sum() / len(hits),
    "envelope": lambda hits, predicted: _envelope(hits, predicted).mean(),
    "11-point": _eleven_point,
}


def _rankings(name: str, scores: Tensor, targets: Tensor) -> Iterator[_Ranking]:
    images, labels = scores.shape
    width = max(_BLOCK // max(images, 1), 16)  # narrower blocks would waste most of a cache line
    for start in range(0, labels, width):
        columns = slice(start, start + width)
        block = _transposed(_to_numpy(_widened(scores[:, columns])))
        _refuse_nan(name, block.T, 0, start)
        truth = _to_numpy(targets[:, columns])
        positive, known = truth == 1, truth != UNKNOWN
        if (invalid := known & ~positive & (truth != 0)).any():
            row, column = np.argwhere(invalid)[0]
            raise ValueError(
                f"targets must be 0, 1 or UNKNOWN ({UNKNOWN}); "
                f"targets[{row}, {start + column}] is {truth[row, column]}"
            )
        sizes = [images] * len(block)
        if not known.all():
            unknown = _transposed(~known)
            np.putmask(block, unknown, np.inf)  # they sort last, and are cut off there
            sizes = images - unknown.sum(1)
        positives = [row.compress(m) for row, m in zip(block, _transposed(positive), strict=True)]
        _sort_rows(block)
        for ranked, size, hits in zip(block, sizes, positives, strict=True):
            hits.sort()
            yield _Ranking(ranked[:size], hits)


def _sort_rows(block: np.ndarray) -> None:
    """In place, on as many threads as torch uses."""
    own, *others = np.array_split(block, min(torch.get_num_threads(), 1 + block.size // _TILE))
    helpers = [Thread(target=part.sort) for part in others]  # a pool refuses work once main ends
    for helper in helpers:
        helper.start()
    own.sort()
    for helper in helpers:
        helper.join()


def _transposed(matrix: np.ndarray) -> np.ndarray:
    """A contiguous copy of the transpose, made in tiles: one pass would miss the cache per item."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    step = max(_TILE // matrix.shape[1], 64)
    for start in range(0, len(matrix), step):
        result[:, start : start + step] = matrix[start : start + step].T
    return result


def _decisions(
    logits: Tensor, threshold: Threshold, top_k: int | None
) -> Iterator[tuple[slice, Tensor]]:
    images, labels = logits.shape
    if top_k is not None and (isinstance(top_k, bool) or not isinstance(top_k, Integral)):
        raise TypeError(f"top_k must be an integer or None; got {top_k!r}")
    if top_k is not None and top_k < 1:
        raise ValueError(f"top_k must be at least 1; got {top_k}")
    cuts = None if threshold is None else _logit_cuts(threshold, labels)
    step = max(_BLOCK // max(labels, 1), 1)
    for start in range(0, max(images, 1), step):
        rows = slice(start, start + step)
        block = _widened(logits[rows]).cpu()
        _refuse_nan("logits", block.numpy(), start, 0)
        keep = torch.ones_like(block, dtype=torch.bool) if cuts is None else block > cuts.to(block)
        if top_k is not None and top_k < labels:
            last = block.topk(top_k).values[:, -1:]
            above, tied = block > last, block == last
            places = top_k - above.sum(1, keepdim=True)
            keep &= above | (tied & (tied.cumsum(1, dtype=torch.int32) <= places))
        yield rows, keep


def _logit_cuts(threshold: Threshold, labels: int) -> Tensor:
    """Thresholds as logits, where a probability near 0 or 1 is not lost to rounding."""
    try:
        values = torch.as_tensor(threshold, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError):
        raise TypeError(f"threshold must be a number, [C] or None; got {threshold!r}") from None
    if values.shape not in ((), (labels,)):
        raise ValueError(f"threshold must be a number or [{labels}]; got {list(values.shape)}")
    if (invalid := ~((values >= 0) & (values <= 1))).any():
        raise ValueError(f"threshold is a probability, 0 to 1; got {float(values[invalid][0])}")
    return values.logit()


def _checked_scores(name: str, matrix: Matrix) -> Tensor:
    if not isinstance(matrix, Tensor):
        try:
            matrix = torch.from_numpy(np.require(matrix, requirements=("C", "W")))
        except (TypeError, ValueError):
            raise TypeError(f"{name} must be a tensor or an array of numbers") from None
    if matrix.layout != torch.strided or matrix.is_complex():
        raise TypeError(f"{name} must be dense and real; got {matrix.layout}, {matrix.dtype}")
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be [images, labels]; got {list(matrix.shape)}")
    return matrix.detach()


def _checked_pair(name: str, scores: Matrix, targets: Matrix) -> tuple[Tensor, Tensor]:
    scores, targets = _checked_scores(name, scores), _checked_scores("targets", targets)
    if scores.shape != targets.shape:
        raise ValueError(f"targets is {list(targets.shape)}, but {name} is {list(scores.shape)}")
    return scores, targets


def _refuse_nan(name: str, block: np.ndarray, first_row: int, first_column: int) -> None:
    if np.isnan(block.max(initial=0)):
        row, column = np.argwhere(np.isnan(block))[0]
        raise ValueError(f"{name}[{first_row + row}, {first_column + column}] is NaN")


def _widened(scores: Tensor) -> Tensor:
    """Scores in a float type that numpy sorts quickly, with their order and ties intact."""
    exact_in_single = scores.is_floating_point() and scores.dtype != torch.float64
    return scores.float() if exact_in_single else scores.double()


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()
