"""Sparse CSR tensors, made without torch's notice that the layout is in beta."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Sparse (CSR tensor support|invariant checks)")
        yield


def make_csr(ptr: Tensor, index: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    """Wrap arrays that are known to be valid."""
    with _quiet():
        return torch.sparse_csr_tensor(ptr, index, values, shape, check_invariants=False)


def to_csr(matrix: Tensor) -> Tensor:
    with _quiet():
        return matrix.to_sparse_csr()
