"""A Graph as part of a module."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlic_fast.graph import Csr, Graph

_STORED = ("edge_index", "weight", "row_ptr")
_NAMES = (
    "edge_index",
    "weight",
    *(f"{side}_{field}" for side in ("row", "column") for field in Csr._fields),
)


class GraphBuffer(nn.Module):
    """Holds a :class:`Graph` as buffers, so that ``.to()`` and ``state_dict()`` carry it.

    Loading a state dict replaces the graph, whatever its size. The kernels trust a graph's
    indices, so they are checked and derived again from the stored edges.
    """

    weight: Tensor

    def __init__(self, graph: Graph | None = None) -> None:
        super().__init__()
        if graph is None:
            graph = Graph.from_dense(torch.empty(0, 0))
        if not isinstance(graph, Graph):
            raise TypeError(f"graph must be a mlic_fast.Graph, got {type(graph).__name__}")
        self._hold(graph)

    @property
    def graph(self) -> Graph:
        return Graph._from_tensors([getattr(self, name) for name in _NAMES])

    def _hold(self, graph: Graph) -> None:
        for name, tensor in zip(_NAMES, graph._tensors(), strict=True):
            # Two modules may hold one graph, and safetensors refuses shared storage.
            self.register_buffer(name, tensor.clone(), persistent=name in _STORED)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        weight = self.weight
        super()._apply(fn, recurse)
        if self.weight.dtype != torch.float32:  # .half() must not round the graph
            self.weight = weight.to(self.weight.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if all(prefix + name in state_dict for name in _STORED):
            edge_index, weight, row_ptr = (state_dict[prefix + name] for name in _STORED)
            graph = Graph.from_edges(edge_index, row_ptr.numel() - 1, weight)
            self._hold(graph if self.weight.is_meta else graph.to(self.weight.device))
            state_dict = state_dict | {prefix + name: getattr(self, name) for name in _STORED}
        elif any(prefix + name in state_dict for name in _STORED):
            raise ValueError(f"the state dict holds only a part of the graph at {prefix!r}")
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"num_nodes={self.graph.num_nodes}, num_edges={self.graph.num_edges}"
