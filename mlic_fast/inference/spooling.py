"""Logits that cost too much to compute twice, and take too much to keep in memory."""

import tempfile
import threading
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from mlic_fast.inference.batching import Rows, collect
from mlic_fast.metrics.matrices import LazyMatrix, is_small


def spooled(batches: Iterable[Rows], shape: tuple[int, int]) -> Tensor | LazyMatrix:
    """The matrix of ``batches``, which come in any order. A large one waits in a temporary file.

    The file has no name, and vanishes with the result. It is not mapped, so it takes no memory.
    """
    if is_small(shape):
        return collect(batches, shape[0])
    file, width = tempfile.TemporaryFile(), 4 * shape[1]  # noqa: SIM115
    seeking = threading.Lock()

    def read(rows: slice) -> Tensor:
        block = torch.empty(rows.stop - rows.start, shape[1])
        with seeking:
            file.seek(rows.start * width)
            file.readinto(block.numpy().data)
        return block

    weakref.finalize(read, file.close)
    for indices, rows in batches:
        try:
            for index, row in zip(indices, rows.contiguous().numpy(), strict=True):
                file.seek(index * width)
                file.write(row.data)
            file.flush()
        except OSError as error:
            raise OSError(
                f"the scores need {shape[0] * width / 1e9:.1f} GB in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a folder with room"
            ) from error
    return LazyMatrix(shape, read)
