"""For each image of a label set, logits from a model that did not train on it."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from mlic_fast._checks import check_count
from mlic_fast._progress import Note, Track, unnoted, untracked
from mlic_fast.analysis import vectors
from mlic_fast.data import LabelSet
from mlic_fast.data.names import counted
from mlic_fast.inference import Run
from mlic_fast.inference.batching import on_features
from mlic_fast.inference.features import Features, FeatureSource
from mlic_fast.metrics.calibration import Calibration, calibrated
from mlic_fast.metrics.matrices import LazyMatrix, Rows, held_if_small
from mlic_fast.runs import training_images
from mlic_fast.runs.evaluation import matrices_of

# With less of the run's training set than this, the heads would be weaker than the run's own.
_ENOUGH_OF_THE_SET = 0.8
_ALIKE = 0.97  # images with this cosine share a fold, as one would give the other away
_BATCH = 64


@dataclass(frozen=True)
class HeldOut:
    """What `held_out_scores` gives.

    Attributes:
        logits: [N, C], on the run's scale. Many come as a ``LazyMatrix``.
        targets: [N, C], likewise.
        paths: The N images.
        basis: A sentence that says where the logits come from.
        calibration: The one that the logits have had, which was then the run's.
    """

    logits: Rows
    targets: Rows
    paths: Sequence[Path]
    basis: str
    calibration: Calibration | None = None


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

    The images that it trained on are scored by cross-validating its head. Where its head cannot be
    trained again in the same way, they are left out.

    Args:
        data: Labelled images. Without it, the run's stored validation scores are used.
    """
    if data is None:
        if features is not None:
            raise ValueError("features go with the label file that they belong to")
        if (stored := run.evaluation) is None or not stored.held_out:
            raise ValueError(f"{run.folder} has no validation scores; give labelled images as DATA")
        basis = f"the run's {counted(len(stored.paths), 'validation image')}"
        basis = f"The scores are those of {basis}."
        return HeldOut(*matrices_of(stored), stored.paths, basis, run.calibration)
    check_count("folds", folds, 2)
    data = for_run(run, data, features)
    seen = trained_rows(run, data, note)
    if seen.any() and (why := why_no_folds(run, seen)):
        if seen.all():
            raise ValueError(
                f"{run.folder} trained on all these images, and cannot be cross-validated, as "
                f"{why}; give images that it did not train on"
            )
        note(f"Left out {counted(int(seen.sum()), 'image')} that it trained on, as {why}.")
        data, seen = data.subset(~seen), seen[~seen]
    if features is None and not seen.any():  # no features need be held
        return _own_scores(run, data, feature_cache, track)
    inputs = head_inputs(run, data, features, feature_cache, track)
    return cross_validated(run, data, inputs, seen, folds, track)


def for_run(run: Run, data: LabelSet, features: FeatureSource | None) -> LabelSet:
    """``data`` over the run's labels. As in ``train``, an array may have a row for each image."""
    if not isinstance(data, LabelSet):
        raise TypeError(f"data must come from read_labels, not be a {type(data).__name__}")
    if isinstance(features, np.ndarray | Tensor) and len(features) == len(data):
        data = data.renumbered()
    return data if data.names == run.labels else data.aligned(run.labels)


def trained_rows(run: Run, data: LabelSet, note: Note) -> np.ndarray:
    """The mask [N] of the images that the run trained on, as far as that can be told."""
    if (seen := training_images.among(run.folder, list(data.paths))) is not None:
        return seen
    # A doubt counts against an image, since a score on a training image would flatter.
    stored, trained = run.evaluation, run.summary["train_images"]
    scored = [] if stored is None else stored.paths
    shares_names = not {path.name for path in scored}.isdisjoint(path.name for path in data.paths)
    is_its_set = shares_names or trained <= len(data) <= 1.05 * trained
    note(
        f"{run.folder} does not record its training images. By the names and the number of these, "
        f"this is taken to be {'the set that it trained on' if is_its_set else 'another set'}."
    )
    return ~validation_rows(run, data) & is_its_set


def validation_rows(run: Run, data: LabelSet) -> np.ndarray:
    """The mask [N] of the run's validation images. They may have moved since."""
    stored, paths = run.evaluation, [path.absolute() for path in data.paths]
    known = stored.paths if stored is not None and stored.held_out else []
    for start in (0, -2, -1):  # the whole path, else its folder and name, else its name
        tails = {path.parts[start:] for path in known}
        counts = Counter(path.parts[start:] for path in set(paths))
        mask = np.array([p.parts[start:] in tails and counts[p.parts[start:]] == 1 for p in paths])
        if mask.any():
            break
    return mask


def why_no_folds(run: Run, seen: np.ndarray) -> str:
    from mlic_fast.training.folds import why_not_repeatable

    too_few = seen.sum() < _ENOUGH_OF_THE_SET * run.summary["train_images"]
    return why_not_repeatable(run) or "this is only a part of its training set" * bool(too_few)


def head_inputs(
    run: Run,
    data: LabelSet,
    features: FeatureSource | None,
    cache: str | os.PathLike[str] | None,
    track: Track,
) -> Tensor | Features | None:
    """What the head is given for each image, or None for a model that is one network."""
    if features is not None:
        return run.open_features(features, cache=cache).of(data)
    if not run.engine.outline().can_freeze:
        return None
    return run.extractor(len(data), feature_cache=cache, track=track).features(data.paths)


def cross_validated(
    run: Run,
    data: LabelSet,
    inputs: Tensor | Features | None,
    seen: np.ndarray,
    folds: int,
    track: Track,
    *,
    like_the_run: bool = True,
) -> HeldOut:
    """Heads that are trained on the other folds score the ``seen`` rows, and the run the rest.

    Heads that are not ``like_the_run`` get the default recipe, and none of its calibration.
    """
    from mlic_fast.training.folds import fold_heads

    if inputs is None:
        return _own_scores(run, data, None, track)
    fold, heads, basis = np.full(len(data), -1), [], _own_basis(data)
    if seen.any():
        units = vectors.directions(vectors.embedded(run.engine.model().head, inputs))
        fold[seen] = fold_numbers(units[seen], folds)
        heads = fold_heads(run, data, inputs, fold, track, like_the_run=like_the_run)
        basis = f"{counted(int(seen.sum()), 'image')} got scores from {len(heads)} folds"
        basis += "." if seen.all() else f", and {int((~seen).sum()):,} others from the run itself."
    heads.append(run.engine.model().head.fold())

    def read(rows: slice) -> Tensor:
        block = torch.empty(rows.stop - rows.start, len(run.labels))
        for number in np.unique(fold[rows]).tolist():
            own = np.flatnonzero(fold[rows] == number)
            for part in np.split(own, range(_BATCH, len(own), _BATCH)):
                head = heads[number]
                block[part] = on_features(head, head, inputs[rows.start + part]).float().cpu()
        return block

    logits = held_if_small(LazyMatrix((len(data), len(run.labels)), read))
    fit = run.calibration if like_the_run else None
    return HeldOut(calibrated(logits, fit), data.lazy_targets, data.paths, basis, fit)


def _own_scores(
    run: Run, data: LabelSet, cache: str | os.PathLike[str] | None, track: Track
) -> HeldOut:
    logits = run.lazy_logits(data.paths, feature_cache=cache, track=track)
    return HeldOut(logits, data.lazy_targets, data.paths, _own_basis(data), run.calibration)


def _own_basis(data: LabelSet) -> str:
    return f"The scores are the run's own, on {counted(len(data), 'image')}."


def fold_numbers(units: Tensor, count: int) -> np.ndarray:
    """[N]: a fold for each of these directions, and the same one for those that are alike."""
    if (size := len(units)) < 2 * count:
        raise ValueError(f"{count} folds need at least {2 * count} images, not {size}")
    pairs = np.array([pair[:2] for pair in vectors.near_pairs(units, _ALIKE)], int).reshape(-1, 2)
    links = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), (size, size))
    _, groups = sparse.csgraph.connected_components(links, directed=False)
    # A chain of likenesses can join much of a set, and must then be cut like any other images.
    large = np.bincount(groups)[groups] > size / (2 * count)
    groups[large] = size + np.flatnonzero(large)
    names, numbers = np.unique(groups, return_inverse=True)
    return np.random.default_rng(0).permutation(len(names))[numbers] % count
