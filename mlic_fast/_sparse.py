"""Sparse CSR tensors, made without torch's notice that the layout is in beta."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mlic_fast._torch import check_csr


@contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Sparse (CSR tensor support|invariant checks)")
        yield


def counting_device(like: Tensor) -> torch.device:
    """That of ``like``, or the CPU for a device such as mps, which lacks CSR and float64."""
    return like.device if like.device.type in ("cuda", "meta") else torch.device("cpu")


def make_csr(ptr: Tensor, index: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    """Wrap arrays that are known to be valid."""
    with _quiet():
        return torch.sparse_csr_tensor(
            ptr, index, values, shape, device=values.device, check_invariants=False
        )


def to_csr(matrix: Tensor) -> Tensor:
    with _quiet():
        return matrix.to_sparse_csr()


def checked_csr(name: str, matrix: Tensor) -> Tensor:
    """A sparse matrix of any layout as CSR with sorted, distinct columns that are in range.

    Torch builds sparse tensors without looking at their indices, and trusts them from then on.
    The result is on the CPU: on a GPU torch's checks are device assertions, which end the process.
    """
    if matrix.dense_dim():
        raise ValueError(f"{name} must be sparse in both dimensions")
    shape, layout = matrix.shape, matrix.layout
    try:
        if layout == torch.sparse_coo:
            indices, values = matrix._indices().cpu(), matrix._values().cpu()
        elif layout in (torch.sparse_csr, torch.sparse_csc):
            by_row = layout == torch.sparse_csr
            ptr = (matrix.crow_indices() if by_row else matrix.ccol_indices()).cpu()
            index = (matrix.col_indices() if by_row else matrix.row_indices()).cpu()
            values = matrix.values().cpu()
            if by_row and _is_canonical(ptr, index, values, shape):
                return make_csr(ptr, index, values, (shape[0], shape[1]))
            lengths = ptr.diff()
            if len(lengths) != shape[not by_row] or ptr[0] != 0 or ptr[-1] != len(index):
                raise RuntimeError("its pointers do not match its shape and entries")
            owner = torch.repeat_interleave(lengths)
            indices = torch.stack([owner, index] if by_row else [index, owner]).long()
        else:
            raise ValueError(f"{name} must be dense, COO, CSR or CSC, got {layout}")
        checked = torch.sparse_coo_tensor(
            indices, values, shape, device=values.device, check_invariants=True
        )
        return to_csr(checked)
    except RuntimeError as error:
        raise ValueError(f"{name} is not a valid sparse matrix: {error}") from None


def _is_canonical(ptr: Tensor, index: Tensor, values: Tensor, shape: torch.Size) -> bool:
    try:
        check_csr(ptr, index, values, shape)
    except RuntimeError:
        return False
    return True


def gram(row: Tensor, column: Tensor, rows: int, columns: int) -> Tensor:
    """MᵀM as int64 CSR, for the matrix M that has ones at these distinct places."""
    ones = torch.ones(len(row), dtype=torch.float64, device="cpu")  # exact up to 2⁵³
    with _quiet():
        matrix = torch.sparse_coo_tensor(
            torch.stack([row, column]), ones, (rows, columns), device="cpu"
        )
        return torch.sparse.mm(matrix.t(), matrix).long().to_sparse_csr()
