"""Finding the labels that are most likely wrong, and images that are nearly the same."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlic_fast._checks import check_count, check_number
from mlic_fast._progress import Note, Track, unnoted, untracked
from mlic_fast.analysis import vectors
from mlic_fast.analysis.held_out import HeldOut, Scorer, is_incomplete, why_no_folds
from mlic_fast.analysis.suspects import surest_disagreements
from mlic_fast.data import LabelSet
from mlic_fast.data.names import counted
from mlic_fast.data.tags.table import write_label_set
from mlic_fast.inference import Run
from mlic_fast.inference.features import FeatureSource
from mlic_fast.runs import training_images


def audit(
    run: Run,
    data: LabelSet,
    *,
    top_k: int = 200,
    folds: int = 4,
    similarity: float = 0.95,
    features: FeatureSource | None = None,
    feature_cache: str | os.PathLike[str] | None = None,
    track: Track = untracked,
    note: Note = unnoted,
) -> dict[str, Any]:
    """The ``suspects`` among the labels, worst first, and the ``duplicates`` that matter.

    It writes nothing. The result is what ``mlic-fast audit --json`` prints.

    Args:
        top_k: The most suspects to list, and the most duplicates.
        similarity: The cosine from which two images count as near-duplicates.
    """
    check_count("top_k", top_k, 1)
    check_count("folds", folds, 2)
    check_number("similarity", similarity, 0.5, 1.0, high_included=True)
    scorer = Scorer.of(run, data, features, feature_cache, track)
    data, seen, inputs = scorer.data, scorer.trained, scorer.inputs
    if seen is None:  # it does not say, so it may have trained on any
        seen = np.ones(len(data), bool)
    scores = audited_scores(scorer, seen, folds, note)
    calibrate = not is_incomplete(run)
    doubts = surest_disagreements(scores.logits, scores.targets, top_k, calibrate=calibrate)
    suspects = [
        {"image": data.paths[row], "label": run.labels[label], "given": given, "probability": p}
        for row, label, given, p in doubts
    ]
    if inputs is None:
        embedded = run.embed(data.paths, track=track)
    else:
        embedded = vectors.embedded(run.engine.model().head, inputs)
    sides = _training_side(run, data, seen, note)
    pairs = _duplicates(run, data, sides, vectors.directions(embedded), similarity)
    return {
        "images": len(data),
        "on_features": features is not None,
        "basis": scores.basis,
        "suspects": suspects,
        "duplicates": pairs[:top_k],
        "duplicates_found": len(pairs),
    }


def write_audit_table(
    path: str | os.PathLike[str], data: LabelSet, found: Mapping[str, Any], *, note: Note = unnoted
) -> None:
    """Write all of ``data`` as a CSV file that ``train`` reads, with a column of what to check.

    Args:
        path: The ``.csv`` file. One that is there is kept as a copy.
        found: What `audit` returned for ``data``.
    """
    remarks: dict[Path, list[str]] = {}
    for each in found["suspects"]:
        # A question here would invite an answer in this column, which nothing reads.
        doubt = f"{'doubtful' if each['given'] else 'perhaps missing'}: {each['label']}"
        remarks.setdefault(each["image"], []).append(f"{doubt} ({each['probability']:.2f}).")
    for pair in found["duplicates"]:
        for image, other in (pair["images"], pair["images"][::-1]):
            remarks.setdefault(image, []).append(f"looks like {other.name}.")
    # Row i of precomputed features belongs to row i of the table, so no row may then move.
    joined = {image: " ".join(each) for image, each in remarks.items()}
    write_label_set(path, data, joined, in_order=found.get("on_features", False), note=note)


def audited_scores(scorer: Scorer, seen: np.ndarray, folds: int, note: Note) -> HeldOut:
    """Every image gets a score, which is held out wherever that can be had."""
    run, everything = scorer.run, np.ones_like(seen)
    if not (unscored := seen & (scorer.places < 0)).any():
        return scorer.without_training(everything)
    if not why_no_folds(run, seen):
        return scorer.cross_validated(seen, folds)
    if unscored.mean() < 0.5:  # new heads on these images alone would be weaker than the run
        note(
            f"It trained on {counted(int(unscored.sum()), 'image')} here, whose faults it may hide."
        )
        return scorer.without_training(everything)
    if not run.recipe["freeze_backbone"]:
        note(
            "This run's backbone has learned these labels, which hides some of their faults. "
            "A run with a frozen backbone finds more."
        )
    return scorer.cross_validated(everything, folds, like_the_run=False)


def _validation_rows(run: Run, data: LabelSet) -> np.ndarray:
    """The mask [N] of the run's validation images. They may have moved since."""
    stored, paths = run.evaluation, [path.absolute() for path in data.paths]
    known = stored.paths if stored is not None and run.summary["validation_images"] else []
    for start in (0, -2, -1):  # the whole path, else its folder and name, else its name
        tails = {path.parts[start:] for path in known}
        counts = Counter(path.parts[start:] for path in set(paths))
        mask = np.array([p.parts[start:] in tails and counts[p.parts[start:]] == 1 for p in paths])
        if mask.any():
            break
    return mask


def _training_side(run: Run, data: LabelSet, seen: np.ndarray, note: Note) -> np.ndarray:
    """``seen`` without the exact copies of training images, as far as they can be told apart."""
    validation = _validation_rows(run, data)
    if seen.any() and run.summary["validation_images"] and not validation.any():
        note("Its validation images are not among these, so no copy of one can be found.")
    in_place = training_images.among(run.folder, list(data.paths), copies=False)
    return in_place if in_place is not None and in_place.any() else seen & ~validation


def _duplicates(
    run: Run, data: LabelSet, trained: np.ndarray, units: Tensor, similarity: float
) -> list[dict[str, Any]]:
    """The pairs that disagree, or of which only one was trained on, the most alike first."""
    found = []
    for *rows, cosine in vectors.near_pairs(units, similarity - 1e-5):
        indices = list(map(int, rows))
        paths, targets = [data.paths[row] for row in indices], data.rows(indices)
        sides = set(trained[indices])
        differing = torch.nonzero(targets.sum(0) == 1)[:, 0].tolist()
        if differing or len(sides) > 1:
            names = [run.labels[label] for label in differing]
            pair = {"images": paths, "similarity": min(cosine, 1.0), "disagree": names}
            found.append(pair | {"cross_split": len(sides) > 1})
    return sorted(found, key=lambda pair: -pair["similarity"])
