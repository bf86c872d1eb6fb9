"""Changing how a stored run decides: its thresholds, and calibrated probabilities."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlic_fast._checks import check_number
from mlic_fast.analysis.held_out import HeldOut, held_out_scores
from mlic_fast.data.names import listing, name_key
from mlic_fast.inference import Run
from mlic_fast.inference.decisions import EARLIER, read_cuts, stored_cuts, stored_decisions
from mlic_fast.metrics import calibration
from mlic_fast.metrics.decisions import Cuts, as_thresholds
from mlic_fast.metrics.goals import goal_cuts, positives_needed
from mlic_fast.metrics.matrices import Rows, checked_pair
from mlic_fast.metrics.ranking import Ranking, rank
from mlic_fast.metrics.tallying import tally
from mlic_fast.runs import folder as files

EFFECT = ("positives", "recall", "precision", "recall_before", "precision_before")
"""What held-out scores say of a label's new threshold."""


def set_thresholds(
    run: Run,
    scores: HeldOut | None = None,
    *,
    recall: float | None = None,
    precision: float | None = None,
    values: Mapping[str, float] | None = None,
    labels: Iterable[str] | None = None,
    confidence: float = 0.95,
    store: bool = True,
) -> dict[str, Any]:
    """Set thresholds to the tightest at which a goal is likely to hold, or to given ``values``.

    A label for which the scores cannot show the goal keeps its threshold. The result is what
    ``mlic-fast thresholds --json`` prints.

    Args:
        scores: From `held_out_scores`; by default those that the run stores. ``values`` need none.
        recall: The share of a label's images that must be found.
        precision: The share of a label's predictions that must be right.
        values: In place of a goal, a probability for each label to change, as ``predict`` shows it.
        labels: The names of those to change; by default all.
        confidence: How sure the bound is, for each label.
    """
    if values is not None:
        given = checked_values(run, values, (recall, precision, labels))
        return _set_by_hand(run, scores, given, store=store)
    measure, goal = checked_goal(recall, precision, confidence)
    chosen, needed = label_indices(run, labels), positives_needed(goal, confidence)
    scores = held_out_scores(run) if scores is None else scores
    logits, targets = _on_its_scale(run, scores)
    ranking = rank("logits", logits, targets)
    cuts = torch.from_numpy(goal_cuts(ranking, measure, goal, confidence))
    if measure == "precision":  # with no negatives, any cut would pass
        cuts[torch.from_numpy(~ranking.scored)] = torch.nan
    found, new = [label for label in chosen if not cuts[label].isnan()], run.cuts
    new[found] = cuts[found]
    rows = _rows(run, chosen, found, new, _effect(run, new, logits, targets, ranking))
    promise = {measure: goal, "confidence": confidence}
    if store and found:
        _store(run, new, dict.fromkeys(found, promise))
    return promise | {"positives_needed": needed, "basis": scores.basis, "labels": rows}


def reset_thresholds(run: Run, labels: Iterable[str] | None = None) -> list[str]:
    """Give labels the thresholds that training left, and return the names of those that change.

    Args:
        labels: The names of those to change; by default all.
    """
    chosen = label_indices(run, labels)
    with _amended(run) as stored:
        goals = stored.get("threshold_goals", {})
        if changed := [label for label in chosen if run.labels[label] in goals]:
            stored |= stored_cuts(read_cuts(stored))
        for label in changed:
            goal = goals.pop(run.labels[label])
            for key, earlier in EARLIER.items():
                stored[key][label] = goal.get(earlier, stored[key][label])
    return [run.labels[label] for label in changed]


def calibrate(run: Run, scores: HeldOut, *, store: bool = True) -> dict[str, Any]:
    """Make the run's probabilities match how often each label is present. No decision changes.

    The result has the reliability ``before`` and ``after``, as ``mlic-fast calibrate --json``
    prints it.

    Args:
        scores: From `held_out_scores`.
    """
    if scores.incomplete:
        raise ValueError(
            f"{run.folder} takes these labels to be incomplete, and calibrating on them would give "
            "the chance of a tag: give other images, on which every true label is named"
        )
    bins = calibration.counted_logits(_on_its_scale(run, scores))
    if not bins.counts.sum((1, 2)).all():
        raise ValueError("calibration needs both positives and negatives")
    fit = calibration.fitted(bins)
    unmeasured = torch.tensor(np.isin(run.labels, run.by_name) & ~bins.counts.any(2).all(0))
    fit.scale[unmeasured], fit.shift[unmeasured] = 1, 0  # they go on by their names
    result = {
        "basis": scores.basis,
        "before": calibration.reliability(bins),
        "after": calibration.reliability(bins, fit),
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
        raise ValueError(
            "give either a recall or a precision, such as --recall 0.95, or --set LABEL=P"
        )
    for name, value in (*goals, ("confidence", confidence)):
        check_number(name, value, -np.inf, np.inf)
        if not 0 < value < 1:
            raise ValueError(f"{name} must lie between 0 and 1, as 0.95 does; got {value}")
    return goals[0]


def checked_values(
    run: Run, values: Mapping[str, float], others: Iterable[object] = ()
) -> dict[int, float]:
    """The thresholds by their labels' indices. The ``others`` are arguments that must be None."""
    if any(other is not None for other in others):
        raise ValueError("thresholds that are set by hand go with no recall, precision or labels")
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise TypeError(f"values must map the names of labels to probabilities; got {values!r}")
    if not values:
        raise ValueError("values names no label")
    given: dict[int, float] = {}
    for label, (name, value) in zip(_places(run, list(values)), values.items(), strict=True):
        check_number(f"the threshold of {listing([name])}", value, 0, 1, high_included=True)
        if label in given:
            raise ValueError(f"{listing([name])} is given more than one threshold")
        given[label] = float(value)
    return given


def label_indices(run: Run, labels: Iterable[str] | None) -> list[int]:
    if labels is None:
        return list(range(len(run.labels)))
    return sorted(set(_places(run, [labels] if isinstance(labels, str) else list(labels))))


def _places(run: Run, names: list[str]) -> list[int]:
    places = {name_key(name): place for place, name in enumerate(run.labels)}
    if unknown := [name for name in names if name_key(name) not in places]:
        raise ValueError(f"{run.folder} has no label {listing(unknown)}: {listing(run.labels)}")
    return [places[name_key(name)] for name in names]


def _set_by_hand(
    run: Run, scores: HeldOut | None, given: dict[int, float], *, store: bool
) -> dict[str, Any]:
    chosen, new = sorted(given), run.cuts
    new[list(given)] = torch.tensor(list(given.values()), dtype=torch.float64).logit()
    try:
        used = held_out_scores(run) if scores is None else scores
        logits, targets = _on_its_scale(run, used)
        effect = _effect(run, new, logits, targets, rank("logits", logits, targets))
        basis = used.basis
    except ValueError as error:
        if scores is not None:
            raise
        effect, basis = {}, f"Recall and precision are not known: {error}."
    rows = _rows(run, chosen, chosen, new, effect)
    if store:
        _store(run, new, {label: {"threshold": given[label]} for label in chosen})
    return {"basis": basis, "labels": rows}


def _effect(
    run: Run, new: Tensor, logits: Rows, targets: Rows, ranking: Ranking
) -> dict[str, Tensor]:
    """`EFFECT`, each [C], of going from the run's cuts to the ``new`` ones."""
    before, after = (
        tally(logits, targets, Cuts(cuts), ranking=ranking).per_label() for cuts in (run.cuts, new)
    )
    return after | {f"{key}_before": values for key, values in before.items()}


def _rows(
    run: Run, chosen: list[int], changed: list[int], new: Tensor, effect: dict[str, Tensor]
) -> dict[str, dict[str, Any]]:
    columns: dict[str, Any] = {
        "set": np.isin(np.arange(len(new)), changed),
        "threshold": as_thresholds(new),
        "threshold_before": as_thresholds(run.cuts),
        **{key: effect.get(key) for key in EFFECT},
    }
    return {
        run.labels[label]: {k: None if v is None else v[label].item() for k, v in columns.items()}
        for label in chosen
    }


def _store(run: Run, cuts: Tensor, goals: Mapping[int, Mapping[str, float]]) -> None:
    """Save the ``cuts`` of the labels that have ``goals``, and keep what training left for them."""
    if run.calibration is not None:
        cuts = (cuts - run.calibration.shift) / run.calibration.scale
    with _amended(run) as stored:
        stored |= stored_cuts(read_cuts(stored))
        records, new = stored.setdefault("threshold_goals", {}), stored_cuts(cuts)
        for label, goal in goals.items():
            replaced, record = records.get(run.labels[label], {}), dict(goal)
            for key, earlier in EARLIER.items():
                record[earlier] = replaced.get(earlier, stored[key][label])
                stored[key][label] = new[key][label]
            records[run.labels[label]] = record


def _on_its_scale(run: Run, scores: HeldOut) -> tuple[Rows, Rows]:
    """The logits and the targets. The run's calibration may have changed since they were taken."""
    logits, targets = checked_pair("logits", scores.logits, scores.targets)
    if (old := scores.calibration) is not run.calibration:
        undone = old and calibration.Calibration(1 / old.scale, -old.shift / old.scale)
        logits = calibration.calibrated(calibration.calibrated(logits, undone), run.calibration)
    return logits, targets


@contextmanager
def _amended(run: Run) -> Iterator[dict[str, Any]]:
    """Gives the run's description. If the block succeeds, that is saved, and the run follows it."""
    yield (description := files.amendable(run.folder))
    files.write_json(run.folder / files.DESCRIPTION, description)
    vars(run).update(stored_decisions(description))
    vars(run).pop("evaluation", None)
