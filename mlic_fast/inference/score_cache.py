"""Logits that are kept between runs, so that a library's unchanged files are never read again."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mlic_fast._fingerprint import fingerprint, named
from mlic_fast._progress import untracked
from mlic_fast.inference.batching import OnError, Rows
from mlic_fast.inference.engines.extractor import Extractor
from mlic_fast.inference.pictures import Picture

_AT_ONCE = 64  # images


def cached_logits(
    extractor: Extractor,
    config: Mapping[str, Any],
    images: Sequence[Picture],
    indices: Sequence[int],
    on_error: OnError,
) -> Iterator[Rows]:
    """The logits of a model of this ``config``, in the order of ``indices``.

    A file that looks changed is sought among the extractor's cached features.
    """
    store, quiet = extractor.cache, replace(extractor, track=untracked)
    assert store is not None
    settings = repr((quiet.key, config["name"], config["options"]))
    model, head = fingerprint(settings, named(extractor.head.state_dict())), extractor.head.fold()
    starts = range(0, len(indices), size := max(_AT_ONCE, extractor.batch_size))
    for start in extractor.track(starts, "Images", len(starts)):
        keys = {index: _key(model, images[index]) for index in indices[start : start + size]}
        stored = store.get(keys.values())
        found = {index: stored[key] for index, key in keys.items() if key in stored}
        for done, logits in quiet.outputs(head, images, sorted(keys - found.keys()), on_error):
            found |= dict(zip(done, map(bytes, logits.numpy().astype("<f4")), strict=True))
        if new := {keys[i]: row for i, row in found.items() if keys[i] and keys[i] not in stored}:
            store.put(new)
        if order := sorted(found):
            rows = [np.frombuffer(found[index], "<f4") for index in order]
            yield order, torch.from_numpy(np.stack(rows))


def _key(model: str, image: Picture) -> str:
    """No program can change a file and keep its ctime, as some keep its mtime."""
    if not isinstance(image, str | os.PathLike):
        return ""
    try:
        facts = os.stat(image)  # noqa: PTH116
    except (OSError, ValueError):
        return ""
    stamp = os.path.abspath(image), facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns  # noqa: PTH100
    return fingerprint(model, ascii(stamp))
