"""Image retrieval by nearest features."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast._checks import check_count
from mlic_fast.training import Run
from mlic_fast.training.features import extract_features
from mlic_fast.training.inference import Picture, image_outputs
from mlic_fast.training.progress import Track, untracked


def similar_images(
    run: Run,
    query: Picture,
    images: Sequence[Picture],
    *,
    top_k: int = 5,
    batch_size: int = 32,
    feature_cache: str | os.PathLike[str] | None = None,
    track: Track = untracked,
) -> list[tuple[int, float]]:
    """The ``top_k`` of ``images`` nearest to ``query``, as (index, cosine similarity), best first.

    Ties go to the lower index. ``feature_cache`` is a folder that keeps the backbone's outputs,
    so that a second search of the same images does not run it again.
    """
    check_count("top_k", top_k, 1)
    if isinstance(images, str | os.PathLike):
        raise TypeError("images must be a sequence of images; data.find_images lists a folder")
    wanted = run.embed(query)
    if not len(images):
        return []
    batches = _embeddings(run, images, batch_size, feature_cache, track)
    similarity = torch.cat([F.cosine_similarity(batch, wanted) for batch in batches]).clamp(-1, 1)
    best = similarity.argsort(descending=True, stable=True)[:top_k]
    return list(zip(best.tolist(), similarity[best].tolist(), strict=True))


def _embeddings(
    run: Run,
    images: Sequence[Picture],
    batch_size: int,
    cache: str | os.PathLike[str] | None,
    track: Track,
) -> Iterator[Tensor]:
    """Batch by batch, since a large collection's vectors would not fit in memory."""
    model = run.model
    options: dict[str, Any] = {"batch_size": batch_size, "track": track}
    if cache is None:
        for _, vectors in image_outputs(model, model.embed, images, run.preprocessing, **options):
            yield vectors
        return
    features = extract_features(model, images, run.preprocessing, cache=cache, **options)
    for batch in features.split(batch_size):
        with torch.no_grad():
            vectors = model.head.embed(batch.to(run.device))
        yield vectors.cpu()
