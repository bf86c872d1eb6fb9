"""All that the figures and the report need of scores [N, C], in memory that grows as N + C."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mlic_fast._labels import UNKNOWN
from mlic_fast.metrics.decisions import Bonus, Threshold, checked_bonus, decider, leaders
from mlic_fast.metrics.matrices import Rows, block_pairs
from mlic_fast.metrics.ranking import Positives, Ranking, first_highest

TOP = 5
"""The number of each image's best labels that a tally keeps."""

BANDS = {"mAP_frequent": 101, "mAP_middling": 11, "mAP_rare": 0}
"""The fewest training images that a label of each band has."""

UNSCORED = ("labels_without_positives", "labels_without_negatives")
"""The keys of the figures that list the labels on which no model can be told from another."""


@dataclass(frozen=True)
class Tally:
    """What `tally` counts, for one rule of deciding.

    Attributes:
        predicted: [C], each label's predictions whose target is known.
        hits: [C], those of them that are right.
        image_accuracy: [N], the share of each image's known labels that are decided rightly.
        mistaken: [N, 2], the labels of each image's surest false alarm and miss, or -1.
        mistaken_logits: [N, 2], their logits.
        best: [N, TOP], each image's best labels in order, with any bonus, and then -1.
        best_targets: [N, TOP], their targets.
        best_known_targets: [N, TOP], the same for the most probable known labels.
    """

    ranking: Ranking
    predicted: np.ndarray
    hits: np.ndarray
    image_accuracy: np.ndarray
    mistaken: np.ndarray
    mistaken_logits: np.ndarray
    best: np.ndarray
    best_targets: np.ndarray
    best_known_targets: np.ndarray

    def per_label(self) -> dict[str, Tensor]:
        return _per_label(self.ranking, self.predicted, self.hits)

    def figures(self, counts: Tensor | np.ndarray | None = None) -> dict[str, Any]:
        """What `evaluate` returns."""
        labels = self.per_label()
        figures = _decision_figures(labels) | self._top_figures()
        if counts is not None:
            bands = band_of(counts, len(self.hits))
            for band, name in enumerate(BANDS):
                figures[name] = _mean(labels["AP"].numpy()[bands == band])
        positives, known = self.ranking.positives, self.ranking.known
        unscored = positives == 0, (positives == known) & (known > 0)
        return figures | {
            k: np.flatnonzero(v).tolist() for k, v in zip(UNSCORED, unscored, strict=True)
        }

    def guessing(self) -> dict[str, float]:
        """What a model scores that knows each label's base rate, and does not look at the image.

        Each figure is for the guess that suits it. All but ``accuracy`` guess yes.
        """
        positives, known = self.ranking.positives, self.ranking.known
        rates = positives / known.clip(min=1)
        common, mean = np.argsort(-rates, kind="stable"), _mean(rates[self.ranking.scored])
        with np.errstate(invalid="ignore"):  # nothing to measure gives NaN
            overall = 2 * positives[common].cumsum() / (known[common].cumsum() + positives.sum())
            accuracy = np.maximum(positives, known - positives).sum() / np.float64(known.sum())
        return {
            "mAP": mean,
            "CF1": 2 * mean / (mean + 1),
            "OF1": float(overall.max(initial=0)),
            "accuracy": float(accuracy),
            **{f"P@{k}": _mean(rates[common[:k]]) for k in (1, 3, TOP)},
        }

    def annotation(self) -> dict[str, Any]:
        """The figures for predicting each image's `TOP` best labels."""
        predicted, hits = (
            np.bincount(self.best[chosen], minlength=len(self.hits))
            for chosen in (self.best_targets != UNKNOWN, self.best_targets == 1)
        )
        return _decision_figures(_per_label(self.ranking, predicted, hits))

    def _top_figures(self) -> dict[str, float]:
        right, known = self.best_known_targets == 1, self.best_known_targets != UNKNOWN
        positives = np.bincount(self.ranking.images, minlength=len(right))
        gains = 1 / np.log2(np.arange(TOP) + 2)
        ideal = np.append(0, gains.cumsum())[positives.clip(max=TOP)]
        with np.errstate(invalid="ignore"):  # an image with nothing to measure gives NaN
            shares = {f"P@{k}": right[:, :k].sum(1) / known[:, :k].sum(1) for k in (1, 3, TOP)}
            shares[f"nDCG@{TOP}"] = right @ gains / ideal
        return {name: _mean(values) for name, values in shares.items()}

    def arrays(self) -> dict[str, np.ndarray]:
        """The content by name, from which `from_arrays` makes the same tally."""
        return {
            f"{prefix}{field.name}": getattr(part, field.name)
            for prefix, part in (("ranking.", self.ranking), ("", self))
            for field in fields(part)
            if field.name != "ranking"
        }

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], shape: tuple[int, int]) -> Self:
        """Raises ValueError unless ``arrays`` can be a tally of scores of this ``shape``."""
        (images, labels), positives = shape, np.size(arrays.get("ranking.scores", ()))
        # The shape of each array, and the least and the greatest value if it holds integers.
        forms: dict[str, tuple[Any, ...]] = {
            "ranking.ptr": ((labels + 1,), 0, positives),
            "ranking.known": ((labels,), 0, images),
            "ranking.images": ((positives,), 0, images - 1),
            "ranking.scores": ((positives,),),
            "ranking.above": ((positives,), 0, images),
            "ranking.below": ((positives,),),
            "predicted": ((labels,), 0, images),
            "hits": ((labels,), 0, images),
            "image_accuracy": ((images,),),
            "mistaken": ((images, 2), -1, labels - 1),
            "mistaken_logits": ((images, 2),),
            "best": ((images, TOP), -1, labels - 1),
            "best_targets": ((images, TOP), UNKNOWN, 1),
            "best_known_targets": ((images, TOP), UNKNOWN, 1),
        }
        for name, (size, *limits) in forms.items():
            values = arrays.get(name)
            if values is None or (values.shape, values.dtype.kind) != (size, "fi"[bool(limits)]):
                raise ValueError(f"it has no {name} of shape {list(size)}")
            if limits and not ((limits[0] <= values) & (values <= limits[1])).all():
                raise ValueError(f"its {name} is out of range")
        ptr = arrays["ranking.ptr"]
        if (ptr[0], ptr[-1]) != (0, positives) or (np.diff(ptr) < 0).any():
            raise ValueError("its ranking.ptr is out of order")
        ranking = Ranking(*(arrays[f"ranking.{field.name}"] for field in fields(Ranking)))
        return cls(ranking, *(arrays[field.name] for field in fields(cls)[1:]))


def tally(
    logits: Rows,
    targets: Rows,
    threshold: Threshold = 0.5,
    top_k: int | None = None,
    *,
    bonus: Bonus = None,
    ranking: Ranking | None = None,
) -> Tally:
    """Count in two passes over the logits, or in one if their ``ranking`` is given."""
    if threshold is None and top_k is None:
        raise ValueError("threshold and top_k are both None, which would predict every label")
    images, labels = logits.shape
    decide, positives = decider(labels, threshold, top_k, bonus), Positives(logits.shape)
    added = checked_bonus(bonus, labels)
    predicted, hits = np.zeros(labels, np.int64), np.zeros(labels, np.int64)
    accuracy, best = np.full(images, np.nan), np.full((images, TOP), -1)
    mistaken, mistaken_logits = np.full((images, 2), -1), np.zeros((images, 2))
    best_targets, best_known = (np.full((images, TOP), UNKNOWN, np.int8) for _ in range(2))

    for first, block, truth in block_pairs("logits", logits, targets):
        positive, unknown = positives.add(first, block, truth)
        decided, rows = decide(block).ravel(), slice(first, first + len(block))
        if not block.size:
            continue
        said = np.flatnonzero(decided)
        alarms, misses = said[truth.ravel()[said] == 0], positive[~decided[positive]]
        np.add.at(predicted, alarms % labels, 1)
        np.add.at(hits, positive[decided[positive]] % labels, 1)

        wrong = np.bincount(np.append(alarms, misses) // labels, minlength=len(block))
        known = labels - np.bincount(unknown // labels, minlength=len(block))
        accuracy[rows] = (known - wrong) / np.where(known, known, np.nan)
        for kind, (places, sign) in enumerate([(alarms, 1), (misses, -1)]):
            worst = places[first_highest(sign * block.ravel()[places], places // labels)]
            mistaken[first + worst // labels, kind] = worst % labels
            mistaken_logits[first + worst // labels, kind] = block.ravel()[worst]

        best[rows] = leaders(block if added is None else block + added, TOP)
        best_targets[rows] = _targets_at(truth, best[rows])
        is_same = added is None and not len(unknown)
        among_known = best[rows] if is_same else leaders(block, TOP, unknown)
        best_known[rows] = _targets_at(truth, among_known)

    ranking = positives.ranked(logits, targets) if ranking is None else ranking
    by_image = accuracy, mistaken, mistaken_logits, best, best_targets, best_known
    return Tally(ranking, predicted + hits, hits, *by_image)


def band_of(counts: Tensor | np.ndarray, labels: int) -> np.ndarray:
    """[C]: the place of each label's band in `BANDS`, from its number of training images."""
    try:
        values = torch.as_tensor(counts, dtype=torch.float64, device="cpu").detach().numpy()
    except (TypeError, ValueError):
        raise TypeError(f"counts must be [{labels}] numbers; got {counts!r}") from None
    if values.shape != (labels,) or not (values >= 0).all():
        raise ValueError(f"counts must hold a number, 0 or more, for each of {labels} labels")
    return (values[:, None] < list(BANDS.values())).sum(1)


def _targets_at(truth: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.where(columns < 0, UNKNOWN, np.take_along_axis(truth, columns, 1).astype(np.int8))


def _mean(values: np.ndarray) -> float:
    """Of those that are not NaN. The sum is exact, so their order does not matter."""
    measured = values[~np.isnan(values)]
    return math.fsum(measured) / len(measured) if len(measured) else math.nan


def _per_label(ranking: Ranking, said: np.ndarray, right: np.ndarray) -> dict[str, Tensor]:
    known, positives, predicted, hits = map(
        torch.tensor, (ranking.known, ranking.positives, said, right)
    )
    scored = torch.where(torch.from_numpy(ranking.scored), hits.double(), torch.nan)
    return {
        "AP": torch.from_numpy(np.where(ranking.scored, ranking.average_precision(), np.nan)),
        "base_rate": positives.double() / known,
        "precision": scored / predicted.clamp(min=1),
        "recall": scored / positives,
        "F1": 2 * scored / (predicted + positives),
        "known": known,
        "positives": positives,
        "predicted": predicted,
        "true_positives": hits,
    }


def _decision_figures(labels: dict[str, Tensor]) -> dict[str, Any]:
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
    }
