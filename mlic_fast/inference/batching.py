"""Outputs that come a batch at a time, and gathering them."""

import math
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlic_fast.inference.hardware import device_of, send
from mlic_fast.models import Head
from mlic_fast.models.backbones import evaluating

Function = Callable[[Any], Tensor]
"""A head, or one of its methods."""

Rows = tuple[list[int], Tensor]
"""Indices of images, and an output for each."""

OnError = Callable[[ValueError], object] | None

MAX_BYTES_IN_MEMORY = 4 << 30
"""Outputs of a larger total size are gathered in a temporary file."""


def on_features(head: Head, function: Function, features: Tensor) -> Tensor:
    """What ``function`` gives for one batch of stored features, on the head's device."""
    with evaluating(head):
        return function(head.widened(send(features, device_of(head))))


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
