"""Finding the labels that are most likely wrong, and images that are nearly the same."""

import os
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from mlic_fast._checks import check_count, check_number
from mlic_fast._progress import Note, Track, unnoted, untracked
from mlic_fast.analysis import held_out, vectors
from mlic_fast.data import LabelSet
from mlic_fast.inference import Run
from mlic_fast.inference.features import FeatureSource
from mlic_fast.metrics.matrices import Rows, block_pairs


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
    seen = folded = held_out.trained_rows(run, data, note)
    inputs = held_out.head_inputs(run, data, features, feature_cache, track)
    if seen.any() and not run.recipe["freeze_backbone"]:
        note(
            "This run's backbone has learned these labels, which hides some of their faults. "
            "A run with --freeze-backbone finds more."
        )
    if seen.any() and held_out.why_no_folds(run, seen):  # the run's own scores would be unlike them
        folded = np.ones_like(seen)
    scores = held_out.cross_validated(run, data, inputs, folded, folds, track)
    suspects = [
        {"image": data.paths[row], "label": run.labels[label], "given": given, "probability": p}
        for row, label, given, p in surest_disagreements(scores.logits, scores.targets, top_k)
    ]
    if inputs is None:
        embedded = run.embed(data.paths, track=track)
    else:
        embedded = vectors.embedded(run.model.head, inputs)
    pairs = _duplicates(run, data, seen, vectors.directions(embedded), similarity)
    return {
        "images": len(data),
        "basis": scores.basis,
        "suspects": suspects,
        "duplicates": pairs[:top_k],
        "duplicates_found": len(pairs),
    }


def surest_disagreements(
    logits: Rows, targets: Rows, count: int
) -> list[tuple[int, int, int, float]]:
    """(row, label, target, probability) where the logit speaks most against a known target."""
    best, places, given = np.empty(0), np.empty(0, np.int64), np.empty(0, np.int8)
    for first, block, truth in block_pairs("logits", logits, targets):
        against = np.where(truth == 0, block, np.where(truth == 1, -block, -np.inf)).ravel()
        new = np.flatnonzero(against > (best[-1] if len(best) == count else 0))
        best, given = np.append(best, against[new]), np.append(given, truth.ravel()[new])
        places = np.append(places, first * block.shape[1] + new)
        kept = np.argsort(-best, kind="stable")[:count]
        best, places, given = best[kept], places[kept], given[kept]
    columns = *np.divmod(places, logits.shape[1]), given, expit(np.where(given, -best, best))
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _duplicates(
    run: Run, data: LabelSet, seen: np.ndarray, units: Tensor, similarity: float
) -> list[dict[str, Any]]:
    """The pairs that disagree, or of which only one was trained on, the most alike first."""
    stored, found = run.evaluation, []
    # An exact copy of a training image counts as seen, although it may be a validation image.
    validation = set(stored.paths) if stored is not None and stored.held_out else set()
    for *rows, cosine in vectors.near_pairs(units, similarity - 1e-5):
        indices = list(map(int, rows))
        paths, targets = [data.paths[row] for row in indices], data.rows(indices)
        sides = {seen[r] and data.paths[r].absolute() not in validation for r in indices}
        differing = torch.nonzero(targets.sum(0) == 1)[:, 0].tolist()
        if differing or len(sides) > 1:
            names = [run.labels[label] for label in differing]
            pair = {"images": paths, "similarity": min(cosine, 1.0), "disagree": names}
            found.append(pair | {"cross_split": len(sides) > 1})
    return sorted(found, key=lambda pair: -pair["similarity"])
