"""Whether one model is better than another, by paired t-tests."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlic_fast import metrics
from mlic_fast._progress import Track, untracked
from mlic_fast.analysis.methods import Method, methods_of
from mlic_fast.analysis.thresholds import overlap_warnings, thresholds_used, training_counts
from mlic_fast.data import LabelSet
from mlic_fast.data.names import listing, name_key
from mlic_fast.inference import Run
from mlic_fast.inference.features import FeatureSource, paired_features
from mlic_fast.metrics.matrices import Rows, checked_pair
from mlic_fast.metrics.tallying import UNSCORED, Tally, tally

MEASURES = ("accuracy", "AP")


@dataclass(frozen=True)
class PairedTest:
    """A two-sided paired t-test. ``t``, ``p`` and ``interval`` are NaN where it is undefined."""

    pairs: int
    difference: float
    """The mean of first minus second."""
    interval: tuple[float, float] = (math.nan, math.nan)
    """The difference's 95% confidence interval."""
    t: float = math.nan
    p: float = math.nan
    note: str | None = None
    """What is special about the pairs, if anything."""


def paired_t_test(first: Tensor, second: Tensor) -> PairedTest:
    """Test two models' scores [n] on the same items. A pair that holds a NaN is left out."""
    from scipy import stats

    if first.ndim != 1 or first.shape != second.shape:
        raise ValueError(
            f"first and second must both be [n]; got {list(first.shape)} and {list(second.shape)}"
        )
    differences = (first.cpu().double() - second.cpu().double()).detach()
    differences = differences[~differences.isnan()]
    pairs, mean = len(differences), float(differences.mean())
    if pairs < 2:
        return PairedTest(pairs, mean, note="too few pairs to test")
    if differences.abs().max() < 1e-12:
        return PairedTest(pairs, 0.0, (0.0, 0.0), 0.0, 1.0, "equal on every pair")
    if differences.max() - differences.min() < 1e-12:  # t would be infinite, even for two pairs
        return PairedTest(pairs, mean, note="the same difference on every pair")
    test = stats.ttest_1samp(differences.numpy(), 0)
    low, high = map(float, test.confidence_interval())
    return PairedTest(pairs, mean, (low, high), float(test.statistic), float(test.pvalue))


def compare_runs(
    runs: Sequence[Run],
    data: LabelSet,
    *,
    threshold: float | None = None,
    batch_size: int = 32,
    feature_cache: str | os.PathLike[str] | None = None,
    features: FeatureSource | None = None,
    track: Track = untracked,
) -> dict[str, Any]:
    """Score ``runs`` on the labels that they share, and test every pair of methods.

    Runs that differ only in their seed are one method. Each run decides at its own thresholds,
    unless a ``threshold`` is given for all. ``features`` take the place of the images. The result
    is what ``mlic-fast compare --json`` prints; ``docs/file-formats.md`` lists its keys.
    """
    if len(runs) < 2:
        raise ValueError(f"a comparison needs at least two runs; got {len(runs)}")
    columns = _shared_columns(runs)
    names = [runs[0].labels[column] for column in columns[0]]
    shared = set(map(name_key, names))
    unshared = {
        name_key(name): name for run in runs for name in run.labels if name_key(name) not in shared
    }
    notes = [f"Left out, as not every run has them: {listing(unshared.values())}."] * bool(unshared)
    aligned = data.aligned(names)
    notes += aligned.notes[len(data.notes) :]
    runs[0].decision_rule(threshold)  # refused before any image is read
    paths, given = data.paths if features is None else None, None
    if features is not None:
        numbered, opened = paired_features(data, features, "features")
        given = opened.of(numbered)

    rows, paired = [], []
    for run, own in zip(runs, columns, strict=True):
        cache = feature_cache if feature_cache and run.engine.outline().can_freeze else None
        logits = run.lazy_logits(
            paths, features=given, batch_size=batch_size, feature_cache=cache, track=track
        )
        cuts = metrics.Cuts(run.cuts[own]) if threshold is None else threshold
        counted = tally(*checked_pair("logits", _columns(logits, own), aligned.lazy_targets), cuts)
        scores = counted.figures(training_counts(run, counted, own))
        scores = {key: value for key, value in scores.items() if key not in UNSCORED}
        notes += overlap_warnings(run, run.trained_on(data.paths, features=given))
        used = thresholds_used(run, threshold)
        rows.append(
            {
                "run": str(run.folder),
                "model": run.engine.outline().name,
                "thresholds": used,
                **scores,
            }
        )
        paired.append(_paired(counted))

    methods = methods_of(runs)
    rivals = (
        methods if len(methods) > 1 else [Method(row["run"], [i]) for i, row in enumerate(rows)]
    )
    return {
        "images": len(data),
        "labels": len(names),
        "runs": rows,
        "methods": [method.summary(rows) for method in methods],
        "tests": [test for measure in MEASURES for test in _tests(rivals, paired, measure)],
        "notes": notes,
    }


def _tests(
    rivals: Sequence[Method], paired: Sequence[dict[str, Tensor]], measure: str
) -> Iterator[dict[str, Any]]:
    """An item's score is its mean over a method's seeds."""
    means = [torch.stack([paired[run][measure] for run in each.runs]).mean(0) for each in rivals]
    results = [paired_t_test(*pair) for pair in combinations(means, 2)]
    adjusted = _holm([result.p for result in results])
    for (first, second), result, p in zip(combinations(rivals, 2), results, adjusted, strict=True):
        between = {"measure": measure, "first": first.name, "second": second.name}
        yield between | asdict(result) | {"p_holm": p}


def _shared_columns(runs: Sequence[Run]) -> list[list[int]]:
    """Where each run has the labels that all of them have, in one order."""
    places = [{name_key(name): column for column, name in enumerate(run.labels)} for run in runs]
    shared = [key for key in places[0] if all(key in others for others in places)]
    if not shared:
        each = "; ".join(f"{run.folder} has {listing(run.labels, 3)}" for run in runs)
        raise ValueError(f"the runs have no label in common: {each}")
    return [[own[key] for key in shared] for own in places]


def _holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment for making several tests. NaN stays, and is not counted."""
    adjusted = np.array(p_values)
    order = adjusted.argsort()[: np.isfinite(adjusted).sum()]
    adjusted[order] = np.maximum.accumulate(adjusted[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()


def _paired(counted: Tally) -> dict[str, Tensor]:
    """What the tests pair: ``accuracy`` of each image [N], and ``AP`` of each label [C].

    An image's accuracy is the share of its known labels that were decided rightly.
    """
    values = counted.image_accuracy, counted.per_label()["AP"].numpy()
    return dict(zip(MEASURES, map(torch.from_numpy, values), strict=True))


def _columns(logits: Rows, columns: list[int]) -> metrics.LazyMatrix:
    index = torch.tensor(columns)
    return metrics.LazyMatrix((len(logits), len(columns)), lambda rows: logits[rows][:, index])
