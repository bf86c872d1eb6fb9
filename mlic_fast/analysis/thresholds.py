"""A run's figures at its own thresholds, or at others."""

from typing import Any

import numpy as np

from mlic_fast.inference import Run
from mlic_fast.metrics.matrices import Rows, checked_pair
from mlic_fast.metrics.tallying import UNSCORED, Tally, tally

PER_LABEL = ("positives", "base_rate", "AP", "precision", "recall", "F1")
ANNOTATION_NAMES = {"CP": "P", "CR": "R", "CF1": "F1"}
"""What the literature on top-k annotation calls three of the figures."""


def thresholds_used(
    run: Run, threshold: float | None, top_k: int | None = None
) -> str | float | None:
    """How a result names its thresholds: ``"tuned"``, one probability, or None for top-k alone."""
    if threshold is None and top_k is None:
        return "tuned" if run.thresholds_tuned or run.calibration is not None else 0.5
    return threshold


def overlap_warnings(run: Run, trained_on: int | None) -> list[str]:
    """What must be said of scores on images, of which `Run.trained_on` gave this count."""
    if trained_on is None:
        return [f"{run.folder} does not record its training images, so any overlap is unknown."]
    warning = f"{run.folder} trained on {trained_on:,} of these images, which flatters its scores."
    return [warning] if trained_on else []


def training_counts(run: Run, counted: Tally, columns: list[int] | None = None) -> np.ndarray:
    """The training images of each label that was ``counted``: all the run's, or those ``columns``.

    For a run that does not record them, they are estimated from the counted images.
    """
    if run.label_counts is not None:
        return run.label_counts.numpy()[slice(None) if columns is None else columns]
    ranking = counted.ranking
    return np.rint(run.summary["train_images"] * ranking.positives / ranking.known.clip(min=1))


def figures_at(
    run: Run,
    logits: Rows,
    targets: Rows,
    *,
    threshold: float | None = None,
    top_k: int | None = None,
    per_label: bool = False,
) -> dict[str, Any]:
    """What ``mlic-fast evaluate --json`` prints. With neither rule, the run's thresholds decide."""
    rule = run.decision_rule(... if threshold is None else threshold, top_k)
    counted = tally(*checked_pair("logits", logits, targets), **rule)
    scores = counted.figures(training_counts(run, counted))
    thresholds = thresholds_used(run, threshold, top_k)
    if thresholds is None:
        scores |= {name: scores[key] for key, name in ANNOTATION_NAMES.items()}
    scores |= {
        **{key: [run.labels[label] for label in scores[key]] for key in UNSCORED},
        "guessing": counted.guessing(),
        "images": len(logits),
        "thresholds": thresholds,
        "top_k": top_k,
    }
    if per_label:
        columns = counted.per_label()
        rows = zip(*(columns[key].tolist() for key in PER_LABEL), strict=True)
        scores["per_label"] = {
            name: dict(zip(PER_LABEL, row, strict=True))
            for name, row in zip(run.labels, rows, strict=True)
        }
    return scores
