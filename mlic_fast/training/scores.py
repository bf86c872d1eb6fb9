"""The scores by which a run is judged: of its folds, its validation set and its test set."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mlic_fast._progress import Note, Track
from mlic_fast.data import LabelSet
from mlic_fast.data.split import fold_numbers
from mlic_fast.inference.features import Features
from mlic_fast.inference.scoring import feature_logits
from mlic_fast.metrics.matrices import Rows, whole
from mlic_fast.metrics.ranking import Ranking
from mlic_fast.training.fit import Fit
from mlic_fast.training.folds import Again, fold_logits
from mlic_fast.training.plan import Plan
from mlic_fast.training.resolving import scored_folds
from mlic_fast.training.selection import Candidate

TRAINING_SAMPLE = 500
"""With no held-out scores, this many training images are scored for the report."""


class Scores(NamedTuple):
    """The logits of ``data``.

    Attributes:
        rows: [N], the places of its images among all that were given.
        held_out: Whether the logits come from heads that did not learn from these images.
        folds: The number of such heads, if they are not the run's own.
        features: The precomputed ones from which the run's own head gives these logits, if any.
    """

    data: LabelSet
    logits: Rows
    rows: np.ndarray
    held_out: bool = True
    folds: int = 0
    features: Tensor | Features | None = None
    ranking: Ranking | None = None


def on_validation(plan: Plan, best: Candidate) -> Scores | None:
    if (data := plan.splits.validation) is None or best.logits is None:
        return None
    features, rows = plan.precomputed.get(data), plan.splits.rows[data]
    return Scores(data, best.logits, rows, features=features, ranking=best.ranking)


def on_test(plan: Plan, score: Callable[[LabelSet], Rows]) -> Scores | None:
    data = plan.splits.test
    return None if data is None else Scores(data, score(data), plan.splits.rows[data])


def on_folds(plan: Plan, fit: Fit, track: Track, note: Note) -> Scores | None:
    """The training images, each by a head that has seen neither it nor its group."""
    data, recipe, own = plan.splits.train, plan.recipe, plan.own
    if not recipe.folds:
        return None
    folds, given = (
        fold_numbers(data, recipe.folds, recipe.seed, plan.groups(data)),
        plan.splits.rows[data],
    )
    if not folds.any():
        return None
    assert callable(fit.phase.source)  # folds go with fixed features
    features, count = fit.phase.source(data), min(scored_folds(recipe, len(data)), folds.max() + 1)
    # An earlier run would pass on what it has learned from the images that are to be scored.
    earlier = None if plan.splitter.seen[given].any() else own.earlier
    if own.earlier and not earlier:
        note(
            f"{own.earlier.run.folder} trained on some of these images, so the folds start without "
            "it. Their score may be lower than the model's."
        )
    again = Again(plan.model, recipe.image_size, recipe, None, plan.vectors, own.loss, earlier)
    heads, rows = again.heads(data, features, folds, count, track), np.flatnonzero(folds < count)
    logits = fold_logits(heads, folds[rows], features.take(rows), len(data.names))
    return Scores(
        _answerable(data, folds).subset(rows), whole(logits), given[rows], folds=int(count)
    )


def _answerable(data: LabelSet, folds: np.ndarray) -> LabelSet:
    """A label's positives become unknown if all lie in one fold, whose head never met any.

    If all its negatives do, so does the whole label, as positives alone would calibrate it wrongly.
    """
    ones = data.positive_matrix().tocoo()
    spread = np.unique(np.stack([ones.col, folds[ones.row]]), axis=1)[0]
    alone = np.bincount(spread)[ones.col] == 1
    parts = (data.subset(folds == fold) for fold in np.unique(folds))
    has_negatives = [(part.counts + part.unknown_counts < len(part)).numpy() for part in parts]
    lopsided = np.flatnonzero(np.sum(has_negatives, 0) == 1)
    if not (alone.any() or len(lopsided)):
        return data
    rows, labels = np.meshgrid(np.arange(len(data)), lopsided)
    return data._with_unknown(np.append(ones.row[alone], rows), np.append(ones.col[alone], labels))


def on_training_sample(plan: Plan, fit: Fit) -> Scores:
    batches, random = fit.trainer.batches, np.random.default_rng(plan.recipe.seed)
    rows = np.sort(random.permutation(len(batches.data))[:TRAINING_SAMPLE])
    sample, given = batches.data.subset(rows), plan.splits.rows[plan.splits.train][rows]
    if not callable(source := fit.phase.source):
        return Scores(sample, fit.judge.scorer(sample)(), given, held_out=False)
    logits = feature_logits(plan.model, features := source(batches.data).take(rows))
    return Scores(sample, logits, given, False, features=features if plan.precomputed else None)
