"""Passing pictures through a network, a batch at a time."""

import math
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlic_fast._checks import check_count
from mlic_fast._progress import Track, untracked
from mlic_fast.data import Preprocessing, split_transform
from mlic_fast.data.loading import HostTransform, RawBatch
from mlic_fast.inference.hardware import default_workers, device_of, send
from mlic_fast.inference.pictures import Picture, open_picture
from mlic_fast.inference.processes import ALONE, Processes
from mlic_fast.models import Model
from mlic_fast.models.backbones import covered_share, evaluating

Function = Callable[[Tensor], Tensor]
Rows = tuple[list[int], Tensor]
"""Indices of images, and a float32 output for each."""

MAX_BYTES_IN_MEMORY = 4 << 30
"""Outputs of a larger total size are gathered in a temporary file."""

# On a CPU, larger batches only push the activations out of the cache and the allocator's heap.
_CPU_PIXELS_PER_THREAD = 4 * 224 * 224


class Stage(NamedTuple):
    """``threads`` each ``prepare`` one picture at a time, and ``finish`` takes ``size`` of them."""

    prepare: Callable[[Picture], Any]
    finish: Callable[[Sequence[Any]], Tensor]
    threads: int
    size: int


@dataclass(frozen=True)
class ImageBatcher:
    """Decodes images and passes them to some part of ``model``, which is then in eval mode."""

    model: Model
    preprocessing: Preprocessing
    batch_size: int = 32
    autocast: torch.dtype | None = None
    track: Track = untracked

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, 1)

    @property
    def whole_model(self) -> Model:
        return self.model

    @property
    def covered_share(self) -> float:
        """The side that the backbone's map spans, as a share of the image's."""
        return covered_share(self.model.backbone, self.preprocessing.size)

    @property
    def arithmetic(self) -> object:
        """Equal for two batchers whose features differ by float32's rounding at most."""
        return self.autocast

    def frozen_features(self, inputs: Any) -> Tensor:
        """The function for the features that a run caches."""
        return self.model.frozen_features(inputs)

    def outputs(
        self, function: Function, images: Sequence[Picture], processes: Processes = ALONE
    ) -> Tensor:
        """[N, ...] for all the images, of which each process computes its share."""
        batches = self.batches(function, images, processes.share(len(images)))
        return collect(processes.merged(batches), len(images))

    def batches(
        self,
        function: Function,
        images: Sequence[Picture],
        indices: Sequence[int],
        *,
        on_error: Callable[[ValueError], object] | None = None,
        description: str = "Images",
    ) -> Iterator[Rows]:
        """The outputs for the images at ``indices``, batch by batch, on the CPU.

        An image that cannot be read raises, or is passed over if there is an ``on_error`` to tell.
        """
        stage = self._stage(function, len(indices))

        def outputs() -> Iterator[Rows]:
            total = math.ceil(len(indices) / stage.size)
            for batch in self.track(_prepared(stage, images, indices), description, total):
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

    def apply(self, function: Function, inputs: Tensor) -> Tensor:
        """The float32 output, on the model's device, for one batch of preprocessed images."""
        device = device_of(self.model)
        half = (
            nullcontext() if self.autocast is None else torch.autocast(device.type, self.autocast)
        )
        with evaluating(self.model), half:
            return function(send(inputs, device).to(memory_format=torch.channels_last)).float()

    def _stage(self, function: Function, count: int) -> Stage:
        device, size, threads = device_of(self.model), self.batch_size, torch.get_num_threads()
        if device.type == "cpu":
            size = min(size, max(threads * _CPU_PIXELS_PER_THREAD // self.preprocessing.size**2, 1))
        host, normalise = split_transform(self.preprocessing)
        normalise.to(device)

        def finish(loaded: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
            raw = RawBatch(*(send(torch.stack(part), device) for part in zip(*loaded, strict=True)))
            return self.apply(function, normalise(raw))

        # torchrun gives torch one thread, which could not feed a GPU.
        return Stage(partial(resized, host), finish, max(threads, default_workers(device)), size)


def resized(host: HostTransform, picture: Picture) -> tuple[Tensor, Tensor]:
    """What ``host`` makes of a picture in any form."""
    if not isinstance(picture, str | os.PathLike):
        picture = open_picture(picture, host.preprocessing)
    return host.picture(picture)


def _prepared(
    stage: Stage, images: Sequence[Picture], indices: Sequence[int]
) -> Iterator[dict[int, Future[Any]]]:
    """Batches that threads prepare, ahead of the batch in use."""
    pool, ahead = ThreadPoolExecutor(stage.threads), deque[dict[int, Future[Any]]]()
    try:
        for start in range(0, len(indices), stage.size):
            batch = indices[start : start + stage.size]
            ahead.append({index: pool.submit(stage.prepare, images[index]) for index in batch})
            if (len(ahead) - 1) * stage.size >= stage.threads:
                yield ahead.popleft()
        yield from ahead
    finally:  # after an error or Ctrl-C, nobody should wait for the pictures ahead
        pool.shutdown(cancel_futures=True)


def fetched(batches: Iterable[Rows]) -> Iterator[Rows]:
    """The same batches on the CPU. A GPU is given its next batch before the host waits for one."""
    copying: deque[tuple[Rows, torch.cuda.Event]] = deque()

    def arrived(leave: int) -> Iterator[Rows]:
        while len(copying) > leave:
            rows, copied = copying.popleft()
            copied.synchronize()
            yield rows

    try:
        for indices, outputs in batches:
            if outputs.is_cuda:
                rows = indices, outputs.to("cpu", non_blocking=True)
                copying.append((rows, torch.cuda.current_stream(outputs.device).record_event()))
                yield from arrived(leave=1)
            else:
                yield indices, outputs.cpu()
    except ValueError:  # an unreadable image does not lose the batch before it
        yield from arrived(leave=0)
        raise
    yield from arrived(leave=0)


def collect(batches: Iterable[Rows], total: int) -> Tensor:
    """One tensor [total, ...] from batches that come in any order."""
    result = None
    for indices, rows in batches:
        if result is None:
            result = _allocate(total, rows)
        result[indices] = rows
    if result is None:
        raise ValueError("there are no images")
    return result


def _allocate(total: int, like: Tensor) -> Tensor:
    if like.ndim == 4 and like.dtype == torch.float16:  # a head reads such maps patch by patch
        return _storage((total, *like.shape[2:], like.shape[1]), like.dtype).permute(0, 3, 1, 2)
    return _storage((total, *like.shape[1:]), like.dtype)


def _storage(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    size = dtype.itemsize * math.prod(shape)
    if size <= MAX_BYTES_IN_MEMORY:
        return torch.empty(shape, dtype=dtype)
    folder = tempfile.gettempdir()
    if shutil.disk_usage(folder).free < size:  # a mapped file on a full disk kills the process
        raise OSError(
            f"the network's outputs need {size / 1e9:.1f} GB, more than is free in {folder}; "
            "set TMPDIR to a folder with room, or train with a lower cache_gb"
        )
    with tempfile.TemporaryFile() as file:  # the mapping outlives the handle
        return torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=size)).view(dtype).view(shape)
