"""Scores that are kept between runs, so that a library's unchanged files are never read again."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mlic_fast._fingerprint import fingerprint, named
from mlic_fast._progress import untracked
from mlic_fast._system import file_version
from mlic_fast.inference.batching import OnError, Rows
from mlic_fast.inference.engines.extractor import Extractor
from mlic_fast.inference.familiar import Familiar, judged
from mlic_fast.inference.pictures import Picture
from mlic_fast.inference.store import Store

_AT_ONCE, _MOST_NUMBERS = 64, 1 << 16  # images that are computed, and scores that are looked up


def cached_scores(
    store: Store,
    config: Mapping[str, Any],
    extractor: Extractor,
    familiar: Familiar | None,
    images: Sequence[Picture],
    indices: Sequence[int],
    on_error: OnError,
) -> Iterator[Rows]:
    """The logits of a model of this ``config``, as `judged` gives them, in the order given.

    A file that looks changed is sought among the extractor's cached features, if it has any.
    """
    quiet, head = replace(extractor, track=untracked), extractor.head.fold()
    settings = repr((quiet.key, config["name"], config["options"], "judged"))
    model = fingerprint(settings, named(extractor.head.state_dict()), familiar or ())[:32]
    starts = range(0, len(indices), size := max(_AT_ONCE, extractor.batch_size))
    ahead = size * max(_MOST_NUMBERS // (size * len(config["labels"])), 1)
    for start in extractor.track(starts, "Images", len(starts)):
        if not start % ahead:
            keys = {i: score_key(model, images[i]) for i in indices[start : start + ahead]}
            stored = store.get(keys.values())
        found = {index: stored.get(keys[index], b"") for index in indices[start : start + size]}
        if missing := [index for index, row in found.items() if not row]:
            # An earlier look may be minutes old, and the file may have changed since.
            keys |= {index: score_key(model, images[index]) for index in missing}
            for done, rows in judged(quiet, head, familiar, images, missing, on_error):
                found |= dict(zip(done, map(bytes, rows.numpy().astype("<f4")), strict=True))
            if new := {keys[i]: found[i] for i in missing if keys[i] and found[i]}:
                store.put(new)
        if order := [index for index, row in found.items() if row]:
            values = np.frombuffer(bytearray().join(map(found.__getitem__, order)), "<f4")
            yield order, torch.from_numpy(values.reshape(len(order), -1))


def score_key(model: str, image: Picture) -> str:
    """The keys of one folder lie side by side in the store, which is then read in order."""
    if not isinstance(image, str | os.PathLike):
        return ""
    try:
        name = os.path.abspath(image)  # noqa: PTH100
        return f"{model} {name!a} {file_version(name)}"
    except (OSError, ValueError):
        return ""
