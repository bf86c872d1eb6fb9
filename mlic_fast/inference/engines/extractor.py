"""What every extractor does: it takes pictures through a backbone, or finds them in a cache."""

import io
import math
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mlic_fast import __version__
from mlic_fast._checks import check_count
from mlic_fast._embedded import is_file
from mlic_fast._fingerprint import fingerprint
from mlic_fast._progress import Track, untracked
from mlic_fast.data import Preprocessing
from mlic_fast.data.empty_frames import KINDS, emptiness
from mlic_fast.inference.batching import Function, OnError, Rows, collect, fetched, on_features
from mlic_fast.inference.pictures import Picture, resized
from mlic_fast.inference.processes import ALONE, Processes
from mlic_fast.inference.store import Store
from mlic_fast.models import Head


class Stage(NamedTuple):
    """``threads`` each ``prepare`` a `resized` picture, and ``finish`` takes ``size`` of them."""

    prepare: Callable[[Tensor], Any]
    finish: Callable[[Sequence[Any]], Tensor]
    threads: int
    size: int


@dataclass(frozen=True, kw_only=True)
class Extractor(ABC):
    """Turns pictures into the features that ``head`` takes. A subclass runs the backbone.

    An image that cannot be read raises, or is passed over if there is an ``on_error`` to tell.

    Attributes:
        half_maps: Round features that are whole maps [D, h, w] to float16.
        cache: Keeps the features of image files, by their bytes.
        empty: Is given the `emptiness` of each picture that is blank or noise, by its index.
    """

    head: Head
    preprocessing: Preprocessing
    batch_size: int = 32
    half_maps: bool = False
    cache: Store | None = None
    track: Track = untracked
    empty: dict[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, 1)

    @property
    @abstractmethod
    def computation(self) -> tuple[str, ...]:
        """The `backbone_key`, and whatever else moves the maps by more than float32's rounding."""

    @property
    @abstractmethod
    def covered_share(self) -> float:
        """The side that the backbone's map spans, as a share of the image's."""

    @abstractmethod
    def stage(self, function: Function, count: int) -> Stage:
        """The way from ``count`` pictures to what ``function`` makes of their maps, in float32."""

    @cached_property
    def key(self) -> str:
        """Equal for two extractors that give the same features."""
        libraries = __version__, version("timm"), version("pillow")
        form = self.preprocessing, self.head.signature, self.half_maps
        return fingerprint(repr((libraries, self.computation, form)))

    def features(self, images: Sequence[Picture], processes: Processes = ALONE) -> Tensor:
        """[N, ...] on the CPU, of which each process computes its share."""
        batches = self._features(images, processes.share(len(images)), None)
        return collect(processes.merged(batches), len(images))

    def outputs(
        self,
        function: Function,
        images: Sequence[Picture],
        indices: Sequence[int],
        on_error: OnError = None,
    ) -> Iterator[Rows]:
        """What the head's ``function`` gives for the images at ``indices``, batch by batch.

        They come in order, except that those in the cache come first.
        """
        if self.cache is None:
            return self._computed(function, images, indices, on_error, "Images")
        batches = self._features(images, indices, on_error)
        return fetched((done, on_features(self.head, function, rows)) for done, rows in batches)

    def _features(
        self, images: Sequence[Picture], indices: Sequence[int], on_error: OnError
    ) -> Iterator[Rows]:
        missing: dict[int, str] = {}
        for start in range(0, len(indices), self.batch_size):
            keys = {i: self._key_of(images[i]) for i in indices[start : start + self.batch_size]}
            stored = {} if self.cache is None else self.cache.get(keys.values())
            missing |= {index: key for index, key in keys.items() if key not in stored}
            if found := [index for index, key in keys.items() if key in stored]:
                ends = (
                    (i, k) for i in found for k in KINDS if stored[keys[i]].endswith(k.encode())
                )
                self.empty.update(ends)
                rows = [np.load(io.BytesIO(stored[keys[index]])) for index in found]
                yield found, torch.from_numpy(np.stack(rows))
        if not missing:
            return

        largest, title = torch.finfo(torch.float16).max, "Extracting features"
        for done, batch in self._computed(self.head.compact, images, [*missing], on_error, title):
            if self.half_maps and batch.ndim == 4:
                batch = batch.clamp(-largest, largest).half()
            if self.cache is not None:
                # A file that was saved over in the meantime may have given another's features.
                pairs = ((i, row) for i, row in zip(done, batch, strict=True) if missing[i])
                same = ((i, row) for i, row in pairs if self._key_of(images[i]) == missing[i])
                self.cache.put({missing[i]: _entry(row, self.empty.get(i, "")) for i, row in same})
            yield done, batch

    def _key_of(self, image: Picture) -> str:
        """Where the cache keeps this image's features, or "" if it does not."""
        if self.cache is None or not isinstance(image, str | os.PathLike):
            return ""
        try:
            return fingerprint(self.key, Path(image)) if is_file(image) else ""
        except (OSError, ValueError):  # decoding it will say why
            return ""

    def _computed(
        self,
        function: Function,
        images: Sequence[Picture],
        indices: Sequence[int],
        on_error: OnError,
        title: str,
    ) -> Iterator[Rows]:
        stage = self.stage(function, len(indices))

        def prepare(index: int) -> Any:
            pixels = resized(images[index], self.preprocessing)
            self.empty.pop(index, None)  # an earlier job had other pictures
            if kind := emptiness(Image.fromarray(pixels.numpy())):
                self.empty[index] = kind
            return stage.prepare(pixels)

        def outputs() -> Iterator[Rows]:
            total = math.ceil(len(indices) / stage.size)
            for batch in self.track(_prepared(stage, prepare, indices), title, total):
                loaded = {}
                for index, picture in batch.items():
                    try:
                        loaded[index] = picture.result()
                    except ValueError as error:
                        if on_error is None:
                            raise
                        on_error(error)
                if loaded:
                    yield list(loaded), stage.finish(list(loaded.values()))

        return fetched(outputs())


def threads_apart(count: int) -> tuple[int, int]:
    """How many of ``count`` pictures to work on at once, and the cores that each of them gets."""
    cores = torch.get_num_threads()
    return (1, cores) if 2 * count <= cores else (cores, 1)  # a few would leave cores idle


def _prepared(
    stage: Stage, prepare: Callable[[int], Any], indices: Sequence[int]
) -> Iterator[dict[int, Future[Any]]]:
    """Batches that threads prepare, ahead of the batch in use."""
    pool, ahead = ThreadPoolExecutor(stage.threads), deque[dict[int, Future[Any]]]()
    try:
        for start in range(0, len(indices), stage.size):
            batch = indices[start : start + stage.size]
            ahead.append({index: pool.submit(prepare, index) for index in batch})
            if (len(ahead) - 1) * stage.size >= stage.threads:
                yield ahead.popleft()
        yield from ahead
    finally:  # after an error or Ctrl-C, nobody should wait for the pictures ahead
        pool.shutdown(cancel_futures=True)


def _entry(row: Tensor, emptiness: str) -> bytes:
    np.save(content := io.BytesIO(), row.numpy())
    return content.getvalue() + emptiness.encode()
