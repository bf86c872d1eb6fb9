"""What the graph models know of the labels before training: pair counts and vectors."""

from typing import Any

import torch
from torch import Tensor

from mlic_fast.graph import Graph
from mlic_fast.models.base import Model, Spec
from mlic_fast.nn import GraphBuffer

MAX_ONE_HOT_LABELS = 10_000


class GraphModel(Model):
    """A model whose head holds one graph of the labels."""

    uses_graph = True

    @property
    def label_graph(self) -> Graph:
        return next(part.graph for part in self.head.modules() if isinstance(part, GraphBuffer))


def pair_counts(spec: Spec) -> Tensor:
    """The counts [C, C] on the CPU, dense or sparse. With none given, no two labels meet."""
    size = len(spec.labels)
    if spec.cooccurrence is None:
        diagonal, ones = torch.arange(size).expand(2, size), torch.ones(size, dtype=torch.int64)
        return torch.sparse_coo_tensor(diagonal, ones, (size, size), check_invariants=True)
    counts = _as_tensor("cooccurrence", spec.cooccurrence)
    if counts.shape != (size, size):
        raise ValueError(
            f"cooccurrence must be [{size}, {size}] for {size} labels, got {list(counts.shape)}"
        )
    return counts


def node_vectors(spec: Spec, one_hot: bool, *, width: int, length: float) -> Tensor:
    """Each label's vector, [C, E] in float32: the given ones, one-hot ones, or fixed ones.

    The fixed ones have this ``width`` and ``length``.
    """
    size = len(spec.labels)
    if one_hot and size > MAX_ONE_HOT_LABELS:
        raise ValueError(f"one_hot takes at most {MAX_ONE_HOT_LABELS:,} labels, got {size:,}")
    if one_hot and spec.embeddings is not None:
        raise ValueError("give either embeddings or one_hot, not both")
    if (vectors := given_vectors(spec)) is not None:
        return vectors
    return torch.eye(size) if one_hot else length * _directions(size, width)


def given_vectors(spec: Spec) -> Tensor | None:
    """The checked ``embeddings``, [C, E] in float32, if there are any."""
    if spec.embeddings is None:
        return None
    size, vectors = len(spec.labels), _as_tensor("embeddings", spec.embeddings)
    if vectors.ndim != 2 or len(vectors) != size or vectors.shape[1] == 0:
        raise ValueError(
            f"embeddings must be [{size}, width] for {size} labels, got {list(vectors.shape)}"
        )
    vectors = vectors.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if broken := (~vectors.isfinite().all(1)).nonzero().flatten().tolist():
        raise ValueError(f"embeddings of label {spec.labels[broken[0]]!r} are not finite")
    return vectors


def _directions(size: int, width: int) -> Tensor:
    """Random unit vectors, the same on every call, and orthogonal while there is room."""
    vectors = torch.randn(size, width, generator=torch.Generator().manual_seed(0))
    if size <= width:
        vectors = torch.linalg.qr(vectors.T).Q.T
    return torch.nn.functional.normalize(vectors).contiguous()


def _as_tensor(name: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or array, got {type(value).__name__}") from error
