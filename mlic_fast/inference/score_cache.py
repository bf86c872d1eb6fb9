"""Logits that are kept between runs, so that a library's unchanged files are never read again."""

import hashlib
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from mlic_fast._progress import untracked
from mlic_fast.inference.batching import ImageBatcher, Rows
from mlic_fast.inference.extraction import FeatureCache, backbone_key, weights_digest
from mlic_fast.inference.pictures import Picture
from mlic_fast.inference.scoring import over_features

_AT_ONCE = 64  # images; their features are all that is in memory
_KEY_BYTES = 16


def cached_logits(
    batcher: ImageBatcher,
    images: Sequence[Picture],
    indices: Sequence[int],
    root: Path,
    *,
    half_maps: bool,
    on_error: Callable[[ValueError], object] | None,
) -> Iterator[Rows]:
    """As ``batcher.batches`` gives them. A file that looks changed is sought among the features."""
    head, size = batcher.model.head.fold(), max(_AT_ONCE, batcher.batch_size)
    features = FeatureCache(replace(batcher, track=untracked), root, half_maps)
    settings = backbone_key(batcher, half_maps), batcher.model.name, batcher.model.config["options"]
    name = weights_digest(batcher.model.head, repr(settings))[:32]
    starts = range(0, len(indices), size)
    root.mkdir(parents=True, exist_ok=True)
    with (root / f"{name}.scores").open("a+b", buffering=0) as file:
        log = _Log(file, len(batcher.model.labels))
        for start in batcher.track(starts, "Images", len(starts)):
            keys = {index: _key(images[index]) for index in indices[start : start + size]}
            found = {index: row for index, key in keys.items() if (row := log.get(key)) is not None}
            missing = [index for index in keys if index not in found]
            if extracted := list(features.rows(images, missing, on_error)) if missing else []:
                done = [index for part, _ in extracted for index in part]
                rows = torch.cat([part for _, part in extracted])
                for places, logits in over_features(head, head, rows, batcher.batch_size):
                    for place, row in zip(places, logits.float().numpy(), strict=True):
                        log.add(keys[done[place]], row)
                        found[done[place]] = row
            if order := sorted(found):
                yield order, torch.from_numpy(np.stack([found[index] for index in order]))


def _key(image: Picture) -> bytes | None:
    """No program can change a file and keep its ctime, as some keep its mtime."""
    if not isinstance(image, str | os.PathLike):
        return None
    try:
        facts = os.stat(image)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    stamp = struct.pack("3q", facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
    name = os.fsencode(os.path.abspath(image))  # noqa: PTH100
    return hashlib.blake2b(stamp + name, digest_size=_KEY_BYTES).digest()


class _Log:
    """Records of one size: a key, the logits and a checksum. Several processes may append."""

    def __init__(self, file: BinaryIO, labels: int) -> None:
        self._file, self._size = file, _KEY_BYTES + 4 * labels + 4
        length = os.fstat(file.fileno()).st_size
        self._write(bytes(-length % self._size))  # completes a record that was cut short
        places = range(0, length, self._size)
        self._places = {os.pread(file.fileno(), _KEY_BYTES, at): at for at in places}

    def get(self, key: bytes | None) -> np.ndarray | None:
        if key is None or key not in self._places:
            return None
        record = os.pread(self._file.fileno(), self._size, self._places[key])
        is_whole = record[-4:] == zlib.crc32(record[:-4]).to_bytes(4)
        return np.frombuffer(record[_KEY_BYTES:-4], "<f4") if is_whole else None

    def add(self, key: bytes | None, logits: np.ndarray) -> None:
        if key is not None:
            record = key + logits.astype("<f4").tobytes()
            self._write(record + zlib.crc32(record).to_bytes(4))

    def _write(self, content: bytes) -> None:
        try:
            if content:
                self._file.write(content)
        except OSError as error:
            raise OSError(
                f"cannot write to the feature cache {self._file.name}: {error}"
            ) from error
