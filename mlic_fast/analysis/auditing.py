"""Finding the labels that are most likely wrong, and images that are nearly the same."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from mlic_fast._checks import check_count, check_number
from mlic_fast._progress import Note, Track, unnoted, untracked
from mlic_fast.analysis import held_out, vectors
from mlic_fast.data import LabelSet
from mlic_fast.data.names import counted
from mlic_fast.data.tags.table import write_label_set
from mlic_fast.inference import Run
from mlic_fast.inference.features import FeatureSource
from mlic_fast.metrics.matrices import Rows, block_pairs
from mlic_fast.runs import training_images

# A true label is left out more often than a false one is put in, so it takes less evidence to
# suspect that. This many logits less found the most flipped labels in VOC 2007 train.
_MISSED = 1.0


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
    data = held_out.for_run(run, data, features)
    seen = held_out.trained_rows(run, data, note)
    inputs = held_out.head_inputs(run, data, features, feature_cache, track)
    folded, like_the_run = _rows_to_fold(run, seen, note)
    scores = held_out.cross_validated(
        run, data, inputs, folded, folds, track, like_the_run=like_the_run
    )
    suspects = [
        {"image": data.paths[row], "label": run.labels[label], "given": given, "probability": p}
        for row, label, given, p in surest_disagreements(scores.logits, scores.targets, top_k)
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
        question = f"{'remove' if each['given'] else 'add'} {each['label']}?"
        remarks.setdefault(each["image"], []).append(f"{question} ({each['probability']:.2f})")
    for pair in found["duplicates"]:
        for image, other in (pair["images"], pair["images"][::-1]):
            remarks.setdefault(image, []).append(f"looks like {other.name}.")
    # Row i of precomputed features belongs to row i of the table, so no row may then move.
    joined = {image: " ".join(each) for image, each in remarks.items()}
    write_label_set(path, data, joined, in_order=found.get("on_features", False), note=note)


def surest_disagreements(
    logits: Rows, targets: Rows, count: int
) -> list[tuple[int, int, int, float]]:
    """(row, label, target, probability) where the logit speaks most against a known target."""
    best, places, given = np.empty(0), np.empty(0, np.int64), np.empty(0, np.int8)
    for first, block, truth in block_pairs("logits", logits, targets):
        missed, wrong = (truth == 0) & (block > 0), truth == 1
        against = np.where(missed, block + _MISSED, np.where(wrong, -block, -np.inf)).ravel()
        new = np.flatnonzero(against > (best[-1] if len(best) == count else 0))
        best, given = np.append(best, against[new]), np.append(given, truth.ravel()[new])
        places = np.append(places, first * block.shape[1] + new)
        kept = np.argsort(-best, kind="stable")[:count]
        best, places, given = best[kept], places[kept], given[kept]
    probabilities = expit(np.where(given, -best, best - _MISSED))
    columns = *np.divmod(places, logits.shape[1]), given, probabilities
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _rows_to_fold(run: Run, seen: np.ndarray, note: Note) -> tuple[np.ndarray, bool]:
    """Their mask, and whether their heads can be trained as the run's was."""
    if not (seen.any() and held_out.why_no_folds(run, seen)):
        return seen, True
    if seen.mean() < 0.5:  # new heads on these images alone would be weaker than the run
        note(f"It trained on {counted(int(seen.sum()), 'image')} here, whose faults it may hide.")
        return np.zeros_like(seen), True
    if not run.recipe["freeze_backbone"]:
        note(
            "This run's backbone has learned these labels, which hides some of their faults. "
            "A run with --freeze-backbone finds more."
        )
    return np.ones_like(seen), False


def _training_side(run: Run, data: LabelSet, seen: np.ndarray, note: Note) -> np.ndarray:
    """``seen`` without the exact copies of training images, as far as they can be told apart."""
    validation, stored = held_out.validation_rows(run, data), run.evaluation
    if seen.any() and stored is not None and stored.held_out and not validation.any():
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
