"""Image retrieval by nearest features."""

import os
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mlic_fast._checks import check_count
from mlic_fast._progress import Track, untracked
from mlic_fast.inference import Run
from mlic_fast.inference.batching import collect
from mlic_fast.inference.hardware import send
from mlic_fast.inference.pictures import Picture, open_picture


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
    extractor = run.extractor(len(images), batch_size, feature_cache, track)
    head = extractor.head

    def cosines(features: Any) -> Tensor:
        """A large collection's vectors would not fit in memory, so only these are kept."""
        vectors = head.embed(features.float() if isinstance(features, Tensor) else features)
        return F.cosine_similarity(vectors.float(), send(wanted, vectors.device)).clamp(-1, 1)

    similarity = collect(extractor.outputs(cosines, images, range(len(images))), len(images))
    best = similarity.argsort(descending=True, stable=True)[:top_k]
    return list(zip(best.tolist(), similarity[best].tolist(), strict=True))
