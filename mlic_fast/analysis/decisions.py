"""Changing how a stored run decides: thresholds for a goal, and calibrated probabilities."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlic_fast._checks import check_number
from mlic_fast.analysis.held_out import HeldOut
from mlic_fast.data.names import listing, name_key
from mlic_fast.inference import Run
from mlic_fast.inference.decisions import stored_decisions
from mlic_fast.metrics import calibration
from mlic_fast.metrics.goals import goal_cuts, positives_needed
from mlic_fast.metrics.matrices import Rows, checked_pair
from mlic_fast.metrics.ranking import rank
from mlic_fast.metrics.tallying import tally
from mlic_fast.runs import folder as files


def set_thresholds(
    run: Run,
    scores: HeldOut,
    *,
    recall: float | None = None,
    precision: float | None = None,
    labels: Iterable[str] | None = None,
    confidence: float = 0.95,
    store: bool = True,
) -> dict[str, Any]:
    """Give each label the tightest threshold at which a recall or a precision is likely to hold.

    A label for which the scores cannot show that keeps its threshold. The result is what
    ``mlic-fast thresholds --json`` prints.

    Args:
        scores: From `held_out_scores`.
        recall: The share of a label's images that must be found.
        precision: The share of a label's predictions that must be right.
        labels: The names of those to change; by default all.
        confidence: How sure the bound is, for each label.
    """
    measure, goal = checked_goal(recall, precision, confidence)
    chosen, needed = label_indices(run, labels), positives_needed(goal, confidence)
    logits, targets = _on_its_scale(run, scores)
    ranking = rank("logits", logits, targets)
    cuts = torch.from_numpy(goal_cuts(ranking, measure, goal, confidence))
    if measure == "precision":  # with no negatives, any cut would pass
        cuts[torch.from_numpy(~ranking.scored)] = torch.nan
    found = [label for label in chosen if not cuts[label].isnan()]
    new = run.thresholds.clone()
    new[found] = _probabilities(cuts)[found]
    before, after = (
        tally(logits, targets, each, ranking=ranking).per_label() for each in (run.thresholds, new)
    )
    rows = {
        run.labels[label]: {
            "set": not cuts[label].isnan(),
            "positives": int(ranking.positives[label]),
            "threshold": float(new[label]),
            **{key: float(after[key][label]) for key in ("recall", "precision")},
            **{f"{key}_before": float(before[key][label]) for key in ("recall", "precision")},
        }
        for label in chosen
    }
    if store and found:
        if run.calibration is not None:
            cuts = (cuts - run.calibration.shift) / run.calibration.scale
        with _amended(run) as stored:
            goals, values = stored.setdefault("threshold_goals", {}), _probabilities(cuts).tolist()
            for label in found:
                first = goals.get(run.labels[label], {}).get("before", stored["thresholds"][label])
                goals[run.labels[label]] = {
                    measure: goal,
                    "confidence": confidence,
                    "before": first,
                }
                stored["thresholds"][label] = values[label]
    summary = {measure: goal, "confidence": confidence, "positives_needed": needed}
    return summary | {"basis": scores.basis, "labels": rows}


def reset_thresholds(run: Run, labels: Iterable[str] | None = None) -> list[str]:
    """Give labels the thresholds that training left, and return the names of those that change.

    Args:
        labels: The names of those to change; by default all.
    """
    chosen = label_indices(run, labels)
    with _amended(run) as stored:
        goals = stored.get("threshold_goals", {})
        changed = [label for label in chosen if run.labels[label] in goals]
        for label in changed:
            goal = goals.pop(run.labels[label])
            stored["thresholds"][label] = goal.get("before", stored["thresholds"][label])
    return [run.labels[label] for label in changed]


def calibrate(run: Run, scores: HeldOut, *, store: bool = True) -> dict[str, Any]:
    """Make the run's probabilities match how often each label is present. No decision changes.

    The result has the reliability ``before`` and ``after``, as ``mlic-fast calibrate --json``
    prints it.

    Args:
        scores: From `held_out_scores`.
    """
    counts = calibration.counted_logits(*_on_its_scale(run, scores))
    if not counts.sum((1, 2)).all():
        raise ValueError("calibration needs both positives and negatives")
    fit = calibration.fitted(counts)
    result = {
        "basis": scores.basis,
        "before": calibration.reliability(counts),
        "after": calibration.reliability(counts, fit),
    }
    if store:
        scale, shift = fit.scale, fit.shift
        if run.calibration is not None:
            scale, shift = scale * run.calibration.scale, fit(run.calibration.shift)
        with _amended(run) as stored:
            stored["calibration"] = {"scale": scale.tolist(), "shift": shift.tolist(), **result}
    return result


def reset_calibration(run: Run) -> None:
    """Let the run give its model's own probabilities again."""
    with _amended(run) as stored:
        stored.pop("calibration", None)


def checked_goal(
    recall: float | None, precision: float | None, confidence: float
) -> tuple[str, float]:
    goals = [(k, v) for k, v in {"recall": recall, "precision": precision}.items() if v is not None]
    if len(goals) != 1:
        raise ValueError("give either a recall or a precision, such as --recall 0.95")
    for name, value in (*goals, ("confidence", confidence)):
        check_number(name, value, -np.inf, np.inf)
        if not 0 < value < 1:
            raise ValueError(f"{name} must lie between 0 and 1, as 0.95 does; got {value}")
    return goals[0]


def label_indices(run: Run, labels: Iterable[str] | None) -> list[int]:
    if labels is None:
        return list(range(len(run.labels)))
    names = [labels] if isinstance(labels, str) else list(labels)
    places = {name_key(name): place for place, name in enumerate(run.labels)}
    if unknown := [name for name in names if name_key(name) not in places]:
        raise ValueError(f"{run.folder} has no label {listing(unknown)}: {listing(run.labels)}")
    return sorted({places[name_key(name)] for name in names})


def _on_its_scale(run: Run, scores: HeldOut) -> tuple[Rows, Rows]:
    """The logits and the targets. The run's calibration may have changed since they were taken."""
    logits, targets = checked_pair("logits", scores.logits, scores.targets)
    if (old := scores.calibration) is not run.calibration:
        undone = old and calibration.Calibration(1 / old.scale, -old.shift / old.scale)
        logits = calibration.calibrated(calibration.calibrated(logits, undone), run.calibration)
    return logits, targets


def _probabilities(cuts: Tensor) -> Tensor:
    """In float32, rounded down, so that the positive just above a cut is still predicted."""
    return cuts.sigmoid().float().nextafter(torch.zeros(()))


@contextmanager
def _amended(run: Run) -> Iterator[dict[str, Any]]:
    """Gives the run's description. If the block succeeds, that is saved, and the run follows it."""
    yield (description := files.amendable(run.folder))
    files.write_json(run.folder / files.DESCRIPTION, description)
    vars(run).update(stored_decisions(description))
    vars(run).pop("evaluation", None)
