"""For each image of a label set, logits from a model that did not train on it."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from mlic_fast._checks import check_count
from mlic_fast._embedded import is_file
from mlic_fast._progress import Note, Track, unnoted, untracked
from mlic_fast.data import LabelSet
from mlic_fast.data.images import UnreadableImage
from mlic_fast.data.names import counted
from mlic_fast.data.split import fold_numbers
from mlic_fast.inference import Run
from mlic_fast.inference.engines.engine import Engine
from mlic_fast.inference.features import Extracted, Features, FeatureSource
from mlic_fast.inference.grouping import Known, groups_of, known_by_numbers, known_by_pixels
from mlic_fast.metrics.calibration import Calibration, calibrated
from mlic_fast.metrics.matrices import LazyMatrix, Rows, held_if_small, whole
from mlic_fast.runs.evaluation import matrices_of, places_of

if TYPE_CHECKING:
    from mlic_fast.training.folds import Again

# With less of the run's training set than this, the heads would be weaker than the run's own.
_ENOUGH_OF_THE_SET = 0.8


@dataclass(frozen=True)
class HeldOut:
    """What `held_out_scores` gives.

    Attributes:
        logits: [N, C], on the run's scale. Many come as a ``LazyMatrix``.
        targets: [N, C], likewise.
        paths: The N images.
        basis: A sentence that says where the logits come from.
        calibration: The one that the logits have had, which was then the run's.
        incomplete: Whether the run takes some of these negatives for untagged positives.
    """

    logits: Rows
    targets: Rows
    paths: Sequence[Path]
    basis: str
    calibration: Calibration | None = None
    incomplete: bool = False


def held_out_scores(
    run: Run,
    data: LabelSet | None = None,
    *,
    folds: int = 4,
    features: FeatureSource | None = None,
    feature_cache: str | os.PathLike[str] | None = None,
    track: Track = untracked,
    note: Note = unnoted,
) -> HeldOut:
    """Scores like those that ``run`` gives to new images, for `set_thresholds` and `calibrate`.

    The images that it trained on have the scores of its own folds, or else are scored by
    cross-validating its head. If that cannot be trained again as it was, they are left out.

    Args:
        data: Labelled images. Without it, the held-out scores that the run stored are used.
    """
    if data is None:
        if features is not None:
            raise ValueError("features go with the label file that they belong to")
        return _stored(run, feature_cache, track)
    check_count("folds", folds, 2)
    scorer = Scorer.of(run, data, features, feature_cache, track)
    if (trained := scorer.trained) is None:
        raise ValueError(
            f"{run.folder} does not record what it trained on in this form, so scores on these "
            "images could flatter it. Leave DATA out to use its validation scores, or train again"
        )
    unscored = trained & (scorer.places < 0)
    why = why_no_folds(run, trained)
    if unscored.any() and not why:
        scores = scorer.cross_validated(trained, folds)
    else:
        groups = scorer.groups([])
        flattered = np.isin(groups, groups[trained]) & (scorer.places < 0)
        if flattered.all():
            raise ValueError(
                f"{run.folder} trained on all these images, and cannot be cross-validated, as "
                f"{why}; give images that it did not train on"
            )
        if unscored.any():
            note(f"Left out {counted(int(unscored.sum()), 'image')} that it trained on, as {why}.")
        if kin := int((flattered & ~unscored).sum()):
            note(f"Left out {counted(kin, 'image')} in a group with one that it trained on.")
        scores = scorer.without_training(~flattered)
    return dataclasses.replace(scores, incomplete=is_incomplete(run) and bool(trained.any()))


def why_no_folds(run: Run, trained: np.ndarray) -> str:
    """What keeps its head from being trained again on the ``trained`` rows as it was, or ""."""
    from mlic_fast.training.losses import list_losses

    summary, recipe = run.summary, run.recipe
    reasons = {
        "its backbone was trained too": not recipe["freeze_backbone"],
        "it began from another run": summary.get("init"),
        "it began from its labels' names": recipe.get("use_names"),
        "it began from a model that you built": summary.get("built"),
        "it had label vectors": summary.get("embeddings"),
        "it had a loss or a transform of your own": (
            summary.get("own") or recipe["loss"] not in list_losses()
        ),
        "this is only a part of its training set": (
            trained.sum() < _ENOUGH_OF_THE_SET * summary["train_images"]
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def could_add_training_set(run: Run, stored: HeldOut) -> bool:
    """Whether folds on the run's training set would score more images than those ``stored``."""
    trained = np.ones(run.summary["train_images"], bool)
    return len(stored.paths) < len(trained) and not why_no_folds(run, trained)


@dataclass(frozen=True)
class Scorer:
    """The ways to score ``data``, which is over the run's labels. ``given`` are its features."""

    run: Run
    data: LabelSet
    given: Features | None
    cache: str | os.PathLike[str] | None
    track: Track

    @classmethod
    def of(
        cls,
        run: Run,
        data: LabelSet,
        features: FeatureSource | None,
        cache: str | os.PathLike[str] | None,
        track: Track,
    ) -> "Scorer":
        """As in ``train``, an array may have a row for each image."""
        if not isinstance(data, LabelSet):
            raise TypeError(f"data must come from read_labels, not be a {type(data).__name__}")
        if isinstance(features, np.ndarray | Tensor) and len(features) == len(data):
            data = data.renumbered()
        data = data if data.names == run.labels else data.aligned(run.labels)
        if features is None:
            run.check_takes_images()
            return cls(run, data, None, cache, track)
        return cls(run, data, run.open_features(features, cache=cache).of(data), None, track)

    @cached_property
    def known(self) -> Known:
        has_pictures = self.run.feature_shape is None and all(map(is_file, self.data.paths))
        if self.given is None or has_pictures:
            return known_by_pixels([self.data], self.track)
        return known_by_numbers([self.given])

    @cached_property
    def trained(self) -> np.ndarray | None:
        """The mask [N] of the images that the run trained on, or None if it does not say."""
        return self.known.among(self.run.folder, self.data.paths)

    @cached_property
    def places(self) -> np.ndarray:
        """[N]: each image's row in the scores of the run's own folds, or -1."""
        stored = self.run.evaluation if self.run.summary.get("folds") else None
        places = None if stored is None else places_of(stored, self.known.marks)
        return np.full(len(self.data), -1) if places is None else places

    @cached_property
    def inputs(self) -> Features | None:
        """What the head is given for each image, or None for a model that is one network."""
        if self.given is not None or not self.run.engine.outline().can_freeze:
            return self.given
        extractor = self.run.extractor(len(self.data), feature_cache=self.cache, track=self.track)
        return Extracted(extractor.features(self.data.paths))

    def groups(self, features: Sequence[Features]) -> np.ndarray:
        return groups_of([self.data], self.known, features, self.run.engine.outline().head)

    def without_training(self, kept: np.ndarray) -> HeldOut:
        """The ``kept`` images, by the run's stored folds where they have a place, or by the run."""
        run, data, places = self.run, self.data.subset(kept), self.places[kept]
        new = np.flatnonzero(kept)[places < 0]
        own: Rows = torch.empty(0, len(run.labels))
        if len(new) and (at_hand := self.given or vars(self).get("inputs")):
            own = run.lazy_logits(features=at_hand.take(new))
        elif len(new):
            paths = self.data.paths.take(new)
            own = run.lazy_logits(paths, feature_cache=self.cache, track=self.track)
        if len(new) == len(data):
            basis = f"The scores are the run's own, on {counted(len(data), 'image')}."
            return HeldOut(own, data.lazy_targets, data.paths, basis, run.calibration)
        assert run.evaluation is not None  # the places are in it
        stored, paths = run.evaluation.logits[places[places >= 0]], data.subset(places >= 0).paths
        moved = _as_predict_runs(run, stored, paths, self.cache, self.track)
        logits = _interleaved(places < 0, own, moved)
        basis = _folds_basis(len(stored), run.summary["folds"], len(new))
        return HeldOut(logits, data.lazy_targets, data.paths, basis, run.calibration)

    def cross_validated(
        self, seen: np.ndarray, count: int, *, like_the_run: bool = True
    ) -> HeldOut:
        """Heads that are trained on the other folds score the ``seen`` rows, and the run the rest.

        Heads that are not ``like_the_run`` get the default recipe, and none of its calibration.
        """
        from mlic_fast.training.folds import fold_logits

        run, data = self.run, self.data
        if (inputs := self.inputs) is None:
            return self.without_training(np.ones(len(data), bool))
        groups, folds = self.groups([inputs]), np.full(len(data), -1)
        seen = np.isin(groups, groups[seen])
        if (size := len(np.unique(groups[seen]))) < 2 * count:
            raise ValueError(f"{count} folds need at least {2 * count} distinct images, not {size}")
        folds[seen] = fold_numbers(data.subset(seen), count, 0, groups[seen])
        again = self._again(int(seen.sum()) * (count - 1) // count, like_the_run)
        heads = [*again.heads(data, inputs, folds, count, self.track), again.like.head.fold()]
        fit = run.calibration if like_the_run else None
        logits = calibrated(fold_logits(heads, folds, inputs, len(run.labels)), fit)
        basis = _folds_basis(int(seen.sum()), count, int((~seen).sum()))
        return HeldOut(logits, data.lazy_targets, data.paths, basis, fit)

    def _again(self, images: int, like_the_run: bool) -> "Again":
        from mlic_fast.training.folds import Again
        from mlic_fast.training.recipe import Recipe
        from mlic_fast.training.resolving import head_recipe

        run, model, size = self.run, self.run.engine.model(), self.run.recipe["image_size"]
        if not like_the_run:
            return Again(
                model, size, head_recipe(run.recipe | {"balance": False}, images, len(run.labels))
            )
        # It stops where the run's kept weights are from, to score as they do.
        changes: dict[str, Any] = {"ema": 0.0} if run.summary["weights"] == "raw" else {}
        return Again(model, size, Recipe(**run.recipe | changes), run.summary["epoch"])


def _stored(run: Run, cache: str | os.PathLike[str] | None, track: Track) -> HeldOut:
    if (stored := run.evaluation) is None or not stored.held_out:
        raise ValueError(f"{run.folder} has no validation scores; give labelled images as DATA")
    (logits, targets), paths = matrices_of(stored), stored.paths
    basis = f"The scores are those of the run's {counted(len(paths), 'validation image')}."
    if folds := run.summary.get("folds"):
        basis = _folds_basis(len(paths), folds, 0)
    try:
        logits = _as_predict_runs(run, logits, paths, cache, track)
    except UnreadableImage as error:
        raise ValueError(
            f"{run.folder} predicts in int8 now, so its held-out images must be scored again. "
            f"If they have moved, give them as DATA. {error}"
        ) from error
    return HeldOut(logits, targets, paths, basis, run.calibration, is_incomplete(run))


def _as_predict_runs(
    run: Run,
    stored: Rows,
    paths: Sequence[Path],
    cache: str | os.PathLike[str] | None,
    track: Track,
) -> Rows:
    """The scores that training stored, or those in int8 if the run has taken to that since."""
    asked = run.uses_fused and run.engine.fused is not None and not run.engine.fused.is_stored
    if not (asked or (run.uses_int8 and not run.recipe["int8"])):
        return stored
    now = run.lazy_logits(paths, feature_cache=cache, track=track)
    if not run.summary.get("folds"):
        return now
    # The folds' heads are gone, so their scores are moved as int8 moves those of the run's own.
    exact = dataclasses.replace(run, engine=Engine.of(run.engine.model()))
    return whole(stored) + whole(now) - exact.logits(paths, feature_cache=cache, track=track)


def is_incomplete(run: Run) -> bool:
    """Whether it was trained on labels of which some true ones may be missing."""
    return run.recipe["loss"] == "missing_labels"


def _interleaved(is_first: np.ndarray, first: Rows, second: Rows) -> Rows:
    """The rows of ``first`` at the places of that mask, and those of ``second`` at the others."""
    before = np.append(0, is_first.cumsum()).tolist()

    def read(rows: slice) -> Tensor:
        block, mask = torch.empty(rows.stop - rows.start, first.shape[1]), is_first[rows]
        start, stop = before[rows.start], before[rows.stop]
        if mask.any():
            block[mask] = first[start:stop]
        block[~mask] = second[rows.start - start : rows.stop - stop]
        return block

    return held_if_small(LazyMatrix((len(is_first), first.shape[1]), read))


def _folds_basis(images: int, folds: int, others: int) -> str:
    rest = f", and {others:,} others from the run itself" if others else ""
    return f"{counted(images, 'image')} got scores from {counted(folds, 'fold')}{rest}."
