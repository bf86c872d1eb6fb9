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
from mlic_fast.analysis.methods import Method, check_same_features, methods_of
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
    if first.ndim != 1 or first.shape != second.shape:
        raise ValueError(
            f"first and second must both be [n]; got {list(first.shape)} and {list(second.shape)}"
        )
    return _over_seeds(first[None], second[None])


def _over_seeds(first: Tensor, second: Tensor) -> PairedTest:
    """Of scores [seeds, n]. The doubt is that from the items, plus that from each side's seeds.

    Both hold the noise of single scores, so the test errs on the careful side. The degrees of
    freedom are Welch's. With one seed a side, this is the plain paired test.
    """
    from scipy import stats

    sides = [side.detach().cpu().double() for side in (first, second)]
    differences = sides[0].mean(0) - sides[1].mean(0)
    differences = differences[known := ~differences.isnan()]
    pairs, mean = len(differences), float(differences.mean())
    if pairs < 2:
        return PairedTest(pairs, mean, note="too few pairs to test")
    if differences.abs().max() < 1e-12:
        return PairedTest(pairs, 0.0, (0.0, 0.0), 0.0, 1.0, "equal on every pair")
    if differences.max() - differences.min() < 1e-12:  # t would be infinite, even for two pairs
        return PairedTest(pairs, mean, note="the same difference on every pair")
    samples = [differences, *(side[:, known].mean(1) for side in sides if len(side) > 1)]
    error, freedom, reach = welch([sample.tolist() for sample in samples])
    p = float(2 * stats.t.sf(abs(mean / error), freedom))
    return PairedTest(pairs, mean, (mean - reach, mean + reach), mean / error, p)


def welch(samples: Sequence[Sequence[float]]) -> tuple[float, float, float]:
    """The doubt in a sum or difference of the samples' means. Some sample must vary.

    That is its standard error, its degrees of freedom, and half the width of its 95% interval.
    """
    from scipy import stats

    parts = [(float(np.var(each, ddof=1)) / len(each), len(each) - 1) for each in samples]
    error = math.sqrt(sum(variance for variance, _ in parts))
    freedom = error**4 / sum(variance**2 / own for variance, own in parts)
    return error, freedom, float(stats.t.ppf(0.975, freedom)) * error


def compare_runs(
    runs: Sequence[Run],
    data: LabelSet,
    *,
    threshold: float | None = None,
    batch_size: int = 32,
    feature_cache: str | os.PathLike[str] | None = None,
    features: FeatureSource | list[FeatureSource] | None = None,
    track: Track = untracked,
) -> dict[str, Any]:
    """Score ``runs`` on the labels that they share, and test every pair of methods.

    Runs that differ only in their seed are one method. Each run decides at its own thresholds,
    unless a ``threshold`` is given for all. ``features`` take the place of the images, and may be
    a list with those of each run. The result is what ``mlic-fast compare --json`` prints;
    ``docs/file-formats.md`` lists its keys.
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
    paths = data.paths if features is None else None
    inputs = [_rows_for(data, source) for source in for_each_run(runs, features)]

    rows, paired = [], []
    for run, own, given in zip(runs, columns, inputs, strict=True):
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
    rivals = methods
    if len(methods) == 1:
        rivals = [Method(row["run"], [place]) for place, row in enumerate(rows)]
        notes.append("These runs are seeds of one method, so the tests rank runs and not methods.")
    elif any(len(method.runs) == 1 for method in methods):
        notes.append(
            "A method with one run is tested as that run, and another seed may change the verdict."
        )
    return {
        "images": len(data),
        "labels": len(names),
        "runs": rows,
        "methods": [method.summary(rows) for method in methods],
        "tests": [test for measure in MEASURES for test in _tests(rivals, paired, measure)],
        "notes": notes,
    }


def for_each_run(runs: Sequence[Run], features: Any) -> list[Any]:
    """``features`` are those of all the runs, or a list with each one's."""
    given = [*features] if isinstance(features, list | tuple) else [features]
    if len(given) == 1:
        check_same_features([] if features is None else runs)
        return given * len(runs)
    if len(given) != len(runs):
        raise ValueError(
            f"give features once, or once for each of the {len(runs)} runs; got {len(given)}"
        )
    return given


def _rows_for(data: LabelSet, source: FeatureSource | None) -> FeatureSource | None:
    if source is None:
        return None
    numbered, opened = paired_features(data, source, "features")
    return opened.of(numbered)


def _tests(
    rivals: Sequence[Method], paired: Sequence[dict[str, Tensor]], measure: str
) -> Iterator[dict[str, Any]]:
    scores = [torch.stack([paired[run][measure] for run in each.runs]) for each in rivals]
    results = [_over_seeds(*pair) for pair in combinations(scores, 2)]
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
