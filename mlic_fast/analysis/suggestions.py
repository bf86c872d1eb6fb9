"""Which unlabelled images would teach a run the most."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast._checks import check_count
from mlic_fast._progress import Note, Track, unnoted, untracked
from mlic_fast.analysis.vectors import directions
from mlic_fast.data import find_images
from mlic_fast.data.images import StrPath
from mlic_fast.data.names import counted
from mlic_fast.inference import Run
from mlic_fast.inference.batching import Rows
from mlic_fast.inference.extraction import FeatureCache
from mlic_fast.inference.scoring import over_features
from mlic_fast.runs import training_images


def suggest(
    run: Run,
    images: StrPath | Sequence[StrPath],
    *,
    top_k: int = 100,
    feature_cache: str | os.PathLike[str] | None = None,
    on_error: Callable[[ValueError], object] | None = None,
    track: Track = untracked,
    note: Note = unnoted,
) -> list[Path]:
    """The images that are most useful to label, best first: doubtful, and unlike each other.

    Those that the run trained or validated on are passed over.

    Args:
        images: Files, or folders of them.
        top_k: How many to choose.
    """
    check_count("top_k", top_k, 1)
    run.check_takes_images()
    given = [images] if isinstance(images, str | os.PathLike) else images
    paths = _unlabelled(run, list(dict.fromkeys(find_images(given, note=note))), note)
    rows, parts = [], []
    for indices, summary in _summaries(run, paths, feature_cache, on_error, track):
        rows += indices
        parts.append(summary)
    if not rows:
        raise ValueError("there is no new image that can be read")
    summaries = torch.cat(parts)[torch.tensor(rows).argsort()]
    chosen = varied(summaries[:, 0], directions(summaries[:, 1:]), top_k)
    return [paths[row] for row in torch.tensor(sorted(rows))[chosen].tolist()]


def doubt(logits: Tensor) -> Tensor:
    """[N]: the entropy of each image's labels."""
    return (F.softplus(logits) - logits * logits.sigmoid()).sum(1).clamp(min=1e-12)


def varied(doubts: Tensor, units: Tensor, count: int) -> list[int]:
    """Each next row has the highest doubt times its distance from the nearest one chosen."""
    distances, chosen = torch.ones(len(units)), []
    for _ in range(min(count, len(units))):
        chosen.append(best := int((doubts * distances).argmax()))
        distances = distances.minimum((1 - units @ units[best]).clamp(min=0))
        distances[best] = -1
    return chosen


def _unlabelled(run: Run, paths: list[Path], note: Note) -> list[Path]:
    trained, stored = training_images.among(run.folder, paths), run.evaluation
    known = set(() if stored is None else stored.paths)
    new = [
        path
        for at, path in enumerate(paths)
        if path.absolute() not in known and (trained is None or not trained[at])
    ]
    if len(new) < len(paths):
        note(f"Passed over {counted(len(paths) - len(new), 'image')} that the run has labels for.")
    return new


def _summaries(
    run: Run,
    paths: list[Path],
    cache: str | os.PathLike[str] | None,
    on_error: Callable[[ValueError], object] | None,
    track: Track,
) -> Iterator[Rows]:
    """Batches [n, 1 + D] of each image's doubt and its vector."""
    batcher = run.batcher(track=track, count=len(paths))
    model, indices = batcher.model, range(len(paths))
    head = model.head.fold()

    def summary(features: Tensor) -> Tensor:
        logits = head(features).float()
        logits = logits if run.calibration is None else run.calibration(logits)
        vectors = model.head.embed(features.float() if isinstance(features, Tensor) else features)
        return torch.cat([doubt(logits)[:, None], vectors.float()], 1)

    if cache is None:
        yield from batcher.batches(
            lambda images: summary(model.forward_features(images)),
            paths,
            indices,
            on_error=on_error,
        )
        return
    stored = FeatureCache(batcher, Path(cache), run.recipe.get("half_maps", False))
    for done, features in stored.rows(paths, indices, on_error):
        yield from ((done, rows) for _, rows in over_features(head, summary, features, len(done)))
