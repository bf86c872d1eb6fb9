"""Image retrieval by nearest features."""

import os
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast._checks import check_count
from mlic_fast._progress import Track, untracked
from mlic_fast.inference import Run
from mlic_fast.inference.batching import ImageBatcher
from mlic_fast.inference.extraction import extract_features
from mlic_fast.inference.pictures import Picture, open_picture
from mlic_fast.inference.scoring import over_features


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
    wanted = run.embed(open_picture(query, run.preprocessing))
    if not len(images):
        return []
    batcher = run.batcher(batch_size, track, count=len(images))
    batches = _embeddings(batcher, images, feature_cache, run.recipe.get("half_maps", False))
    similarity = torch.cat([F.cosine_similarity(batch, wanted) for batch in batches]).clamp(-1, 1)
    best = similarity.argsort(descending=True, stable=True)[:top_k]
    return list(zip(best.tolist(), similarity[best].tolist(), strict=True))


def _embeddings(
    batcher: ImageBatcher,
    images: Sequence[Picture],
    cache: str | os.PathLike[str] | None,
    half_maps: bool,
) -> Iterator[Tensor]:
    """Batch by batch, since a large collection's vectors would not fit in memory."""
    model = batcher.model
    if cache is None:
        yield from (rows for _, rows in batcher.batches(model.embed, images, range(len(images))))
        return
    features, head = extract_features(batcher, images, cache, half_maps=half_maps), model.head
    batches = over_features(head, lambda x: head.embed(x.float()), features, batcher.batch_size)
    yield from (rows for _, rows in batches)
