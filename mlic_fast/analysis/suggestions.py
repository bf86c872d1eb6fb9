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
from mlic_fast.metrics.matrices import row_slices
from mlic_fast.runs import training_images

_DOUBTFUL_LABELS = 32  # are kept of each image, so that memory does not grow with the vocabulary
_ROUNDS = 15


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
    """The images that are most useful to label, best first: each stands for doubtful ones.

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
        lacking = "to label; review asks for any labels that these still lack"
        raise ValueError(f"there is no new image {'that can be read' if paths else lacking}")
    summaries = torch.cat(parts)[torch.tensor(rows).argsort()]
    kept = min(_DOUBTFUL_LABELS, len(run.labels))
    entropies, labels, vectors = summaries.tensor_split([kept, 2 * kept], dim=1)
    chosen = typical(doubts(entropies, labels.long()), directions(vectors), top_k)
    return [paths[row] for row in torch.tensor(sorted(rows))[chosen].tolist()]


def doubts(entropies: Tensor, labels: Tensor) -> Tensor:
    """[N], from two [N, K]. Each label shares out the same total, so that rare ones count too."""
    totals = torch.bincount(labels.flatten(), entropies.flatten())
    return (entropies / totals[labels]).sum(1)


def typical(weights: Tensor, units: Tensor, count: int) -> list[int]:
    """The central row of each cluster of a weighted k-means, the heaviest cluster first."""
    count, generator = min(count, len(units)), torch.Generator().manual_seed(0)
    centres = units[torch.multinomial(weights, count, generator=generator)]
    weighted, blocks = units * weights[:, None], list(row_slices((len(units), count)))
    for _ in range(_ROUNDS):
        nearest = torch.cat([(units[rows] @ centres.T).argmax(1) for rows in blocks])
        centres = F.normalize(torch.zeros_like(centres).index_add_(0, nearest, weighted))
    order = torch.bincount(nearest, weights, count).argsort(descending=True, stable=True)
    chosen: list[int] = []
    for centre in centres[order]:
        cosines = units @ centre
        cosines[chosen] = -torch.inf
        chosen.append(int(cosines.argmax()))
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
    """Batches [n, 2K + D] of each image's highest entropies, their labels, and its vector."""
    extractor = run.extractor(len(paths), feature_cache=cache, track=track)
    head = extractor.head.fold()

    def summary(features: Tensor) -> Tensor:
        logits = head(features).float()
        logits = logits if run.calibration is None else run.calibration(logits)
        wide = features.float() if isinstance(features, Tensor) else features
        vectors = extractor.head.embed(wide)
        less = -logits.abs()  # on this side the two terms do not cancel
        entropies = F.softplus(less) - less * less.sigmoid() + 1e-12
        highest, labels = entropies.topk(min(_DOUBTFUL_LABELS, logits.shape[1]))
        return torch.cat([highest, labels.float(), vectors.float()], 1)

    return extractor.outputs(summary, paths, range(len(paths)), on_error)
