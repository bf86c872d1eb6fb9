"""Scores and targets [N, C] in the forms that the metrics take, and reading them in blocks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlic_fast._sparse import checked_csr

Matrix = Tensor | np.ndarray

READ_AT_ONCE = 1 << 24  # numbers that a `LazyMatrix` is asked for at a time
_BLOCK = 1 << 20  # numbers that are worked on at a time


class LazyMatrix:
    """A matrix of this ``shape`` that is never held whole. ``read`` gives a slice of its rows.

    The metrics take it in place of scores or targets, and read each row two or three times.
    """

    def __init__(self, shape: tuple[int, int], read: Callable[[slice], Tensor]) -> None:
        self.shape, self._read = shape, read

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Tensor:
        return self._read(slice(*rows.indices(len(self))))


Rows = Tensor | LazyMatrix
"""A matrix that gives a dense tensor for a slice of its rows."""


def row_slices(shape: tuple[int, ...], numbers: int | None = None) -> list[slice]:
    """Slices that each cover about this many ``numbers``. No rows give one empty slice."""
    step = max((numbers or READ_AT_ONCE) // max(shape[1], 1), 1)
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0] or 1, step)]


def whole(matrix: Rows) -> Tensor:
    """All the rows as one tensor."""
    if isinstance(matrix, Tensor):
        return matrix
    result = None
    for rows in row_slices(matrix.shape):
        block = matrix[rows]
        result = block.new_empty(matrix.shape) if result is None else result
        result[rows] = block
    assert result is not None  # there is always a slice
    return result


def is_small(shape: tuple[int, ...]) -> bool:
    return shape[0] * shape[1] <= READ_AT_ONCE


def held_if_small(matrix: Rows) -> Rows:
    """A matrix that would be read at once anyway is read now, and so only once."""
    return whole(matrix) if is_small(matrix.shape) else matrix


def blocks(matrix: Rows) -> Iterator[tuple[int, Tensor]]:
    """Each block of rows after the number of its first one. A block fits the processor's cache."""
    for rows in row_slices(matrix.shape):
        read = matrix[rows]
        for part in row_slices(read.shape, _BLOCK):
            yield rows.start + part.start, read[part]


def block_pairs(
    name: str, scores: Rows, targets: Rows
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """`blocks` of scores and their targets, as contiguous arrays. A NaN score raises."""
    for (first, block), (_, truth) in zip(blocks(scores), blocks(targets), strict=True):
        yield first, checked_block(name, block, first), np.ascontiguousarray(to_numpy(truth))


def checked_block(name: str, block: Tensor, first_row: int) -> np.ndarray:
    values = np.ascontiguousarray(to_numpy(widened(block)))
    if np.isnan(values.max(initial=0)):
        row, column = np.argwhere(np.isnan(values))[0]
        raise ValueError(f"{name}[{first_row + row}, {column}] is NaN")
    return values


def checked_scores(name: str, matrix: Matrix | LazyMatrix) -> Rows:
    if isinstance(matrix, LazyMatrix):
        return matrix
    if not isinstance(matrix, Tensor):
        try:
            matrix = torch.from_numpy(np.require(matrix, requirements=("C", "W")))
        except (TypeError, ValueError):
            raise TypeError(f"{name} must be a tensor or an array of numbers") from None
    if matrix.layout != torch.strided or matrix.is_complex():
        raise TypeError(f"{name} must be dense and real; got {matrix.layout}, {matrix.dtype}")
    _check_rank(name, matrix.shape)
    return matrix.detach()


def checked_pair(
    name: str, scores: Matrix | LazyMatrix, targets: Matrix | LazyMatrix
) -> tuple[Rows, Rows]:
    """The targets may also be a sparse tensor or a SciPy matrix."""
    checked = checked_scores(name, scores), checked_scores("targets", _lazy_if_sparse(targets))
    given, wanted = (list(matrix.shape) for matrix in checked)
    if given != wanted:
        raise ValueError(f"targets is {wanted}, but {name} is {given}")
    return held_if_small(checked[0]), held_if_small(checked[1])


def as_scipy(targets: Tensor) -> Any:
    """A sparse tensor [N, C] as a SciPy array."""
    from scipy import sparse

    csr = checked_csr("targets", targets.detach())
    values = csr.values().float() if csr.dtype == torch.float16 else csr.values()
    parts = values, csr.col_indices(), csr.crow_indices()
    return sparse.csr_array(tuple(map(to_numpy, parts)), shape=csr.shape)


def _lazy_if_sparse(targets: Any) -> Matrix | LazyMatrix:
    if not hasattr(targets, "tocsr") and getattr(targets, "layout", torch.strided) == torch.strided:
        return targets
    _check_rank("targets", targets.shape)
    csr = as_scipy(targets) if isinstance(targets, Tensor) else targets.tocsr()
    return LazyMatrix(csr.shape, lambda rows: torch.from_numpy(csr[rows].toarray()))


def _check_rank(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(f"{name} must be [images, labels]; got {list(shape)}")


def widened(scores: Tensor) -> Tensor:
    """Scores in a float type that numpy sorts quickly, with their order and ties intact."""
    exact_in_single = scores.is_floating_point() and scores.dtype != torch.float64
    return scores.float() if exact_in_single else scores.cpu().double()


def to_numpy(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()
