"""A square sparse graph, validated once and kept by rows and by columns."""

import operator
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast._checks import INTEGERS, REALS, check_count, check_tensor
from mlic_fast._torch import GetAttrKey, in_function_transform, register_pytree_node

SEGMENT = 128
"""Kernels share out a longer row in pieces of this many edges (``kSegment`` in C++)."""

MAX_NODES = 2**31 - 1
_MATMULS = (Tensor.matmul, Tensor.__rmatmul__, operator.matmul)


class Csr(NamedTuple):
    """The edges grouped by one of their ends. All four tensors are contiguous int64."""

    ptr: Tensor
    """[N + 1]: row i holds the positions ``ptr[i]`` to ``ptr[i + 1]``."""
    index: Tensor  # type: ignore[assignment]  # hides tuple.index
    """[E]: the node at the other end, ascending within a row."""
    edge: Tensor
    """[E]: the edge's place in ``Graph.edge_index``."""
    segments: Tensor
    """[S, 2]: (row, first position) of each piece of the rows longer than SEGMENT, in order."""

    @classmethod
    def build(cls, ptr: Tensor, index: Tensor, edge: Tensor, longest: int) -> Self:
        """``longest`` is a length that no row exceeds."""
        if longest <= SEGMENT:
            return cls(ptr, index, edge, ptr.new_empty(0, 2))
        degree = ptr.diff()
        long_rows = (degree > SEGMENT).nonzero()[:, 0]
        pieces = (degree[long_rows] + SEGMENT - 1) // SEGMENT
        owner = torch.repeat_interleave(pieces)
        piece = torch.arange(len(owner), device=ptr.device) - (pieces.cumsum(0) - pieces)[owner]
        row = long_rows[owner]
        return cls(ptr, index, edge, torch.stack([row, ptr[row] + piece * SEGMENT], dim=1))


class Graph:
    """A weighted directed graph. Row i lists the nodes that node i receives from.

    Build one with :meth:`from_dense` or :meth:`from_edges`, and treat it as read-only.

    Attributes:
        edge_index: [2, E] int64, sources then targets, in the order they were given.
        weight: [E] float32, in the same order.
        rows: the edges by target.
        columns: the edges by source, which lets backward passes gather instead of scatter.
    """

    def __init__(self, edge_index: Tensor, weight: Tensor, rows: Csr, columns: Csr) -> None:
        self.edge_index = edge_index
        self.weight = weight
        self.rows = rows
        self.columns = columns

    @classmethod
    def from_edges(cls, edge_index: Tensor, num_nodes: int, weight: Tensor | None = None) -> Self:
        """Build from [2, E] (source, target) pairs. Zero weights stay; a repeated edge raises."""
        check_tensor("edge_index", edge_index, INTEGERS)
        if edge_index.dim() != 2 or edge_index.shape[0] != 2:
            raise ValueError(f"edge_index must have shape [2, E], got {list(edge_index.shape)}")
        check_count("num_nodes", num_nodes)
        if num_nodes > MAX_NODES:
            raise ValueError(f"num_nodes must be at most {MAX_NODES}, got {num_nodes}")
        num_edges, device = edge_index.shape[1], edge_index.device
        if weight is None:
            weight = torch.ones(num_edges, device=device)
        check_tensor("weight", weight, REALS, (num_edges,), device)
        _check_constant("weight", weight)

        # Copies, so that what the caller does to its tensors cannot undo the checks.
        edge_index = _copy(edge_index, torch.int64)
        weight = _copy(weight, torch.float32)
        outside = edge_index[(edge_index < 0) | (edge_index >= num_nodes)]
        if len(outside):
            raise ValueError(
                f"edge_index names node {int(outside[0])}, but num_nodes is {num_nodes}"
            )
        if not weight.isfinite().all():
            raise ValueError("weight must be finite in float32")
        source, target = edge_index
        rows = _group(target, source, num_nodes)
        repeats = rows.edge[1:][(rows.index.diff() == 0) & (target[rows.edge].diff() == 0)]
        if len(repeats):
            first, second = edge_index[:, repeats[0]].tolist()
            raise ValueError(f"edge_index lists the edge {first} -> {second} more than once")
        return cls(edge_index, weight, rows, _group(source, target, num_nodes))

    @classmethod
    def from_dense(cls, matrix: Tensor) -> Self:
        """Build from the non-zero entries of [N, N], in row-major order."""
        check_tensor("matrix", matrix, REALS)
        _check_constant("matrix", matrix)
        if matrix.dim() != 2 or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"matrix must be square, got shape {list(matrix.shape)}")
        target, source = matrix.nonzero(as_tuple=True)
        weight = matrix[target, source].float()
        if not weight.isfinite().all():
            raise ValueError("matrix must be finite in float32")
        return cls.from_edges(torch.stack([source, target]), matrix.shape[0], weight)

    @classmethod
    def _from_tensors(cls, tensors: list[Tensor]) -> Self:
        return cls(tensors[0], tensors[1], Csr(*tensors[2:6]), Csr(*tensors[6:]))

    def _tensors(self) -> list[Tensor]:
        return [self.edge_index, self.weight, *self.rows, *self.columns]

    @property
    def num_nodes(self) -> int:
        return self.rows.ptr.shape[0] - 1

    @property
    def num_edges(self) -> int:
        return self.weight.shape[0]

    @property
    def device(self) -> torch.device:
        return self.weight.device

    def to(self, device: torch.device | str | int) -> Self:
        device = torch.device(device)  # a dtype would silently convert the indices
        return self._from_tensors([tensor.to(device) for tensor in self._tensors()])

    def to_dense(self) -> Tensor:
        """[N, N] float32, with the weight of the edge j -> i at row i, column j."""
        dense = self.weight.new_zeros(self.num_nodes, self.num_nodes)
        return dense.index_put((self.edge_index[1], self.edge_index[0]), self.weight)

    def __matmul__(self, x: Tensor) -> Tensor:
        """``to_dense() @ x`` for x of [N] or [..., N, F], summed in float32 or wider."""
        check_tensor("x", x, device=self.device)
        if torch.is_grad_enabled():
            _check_constant("graph.weight", self.weight)
        node_dim = max(x.dim() - 2, 0)
        if x.dim() == 0 or x.shape[node_dim] != self.num_nodes:
            raise ValueError(
                f"x must have shape [..., {self.num_nodes}, F] to match the graph, "
                f"got {list(x.shape)}"
            )
        if x.numel() == 0:
            return x.clone()
        by_node = x.movedim(node_dim, 0)
        flat = by_node.reshape(self.num_nodes, -1).to(torch.promote_types(x.dtype, torch.float32))
        weight = self.weight.to(flat.dtype)
        # ONNX would turn embedding_bag into a loop over rows, and torch.func cannot batch it.
        if torch.compiler.is_exporting() or in_function_transform():
            source, target = self.edge_index[0], self.edge_index[1]
            messages = flat[source] * weight[:, None]
            out = torch.zeros_like(flat).scatter_add(
                0, target[:, None].expand_as(messages), messages
            )
        else:
            out = _Product.apply(flat, weight, *self.rows[:3], *self.columns[:3])
        return out.to(x.dtype).reshape(by_node.shape).movedim(0, node_dim)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Dynamo takes any ``@`` beside a tensor for torch's own, and asks here in either order."""
        if torch.compiler.is_compiling() and func in _MATMULS:
            graph, x = args if isinstance(args[0], Graph) else args[::-1]
            return graph.__matmul__(x)
        return NotImplemented

    def __repr__(self) -> str:
        return (
            f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, device={self.device})"
        )


def check_graph(graph: object, name: str, beside: Tensor) -> None:
    """Refuse all but a `Graph` on the device of the tensor that has this ``name``."""
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a mlic_fast.Graph, got {type(graph).__name__}")
    if graph.device != beside.device:
        raise ValueError(f"graph is on {graph.device}, but {name} is on {beside.device}")


def _check_constant(name: str, weights: Tensor) -> None:
    if weights.requires_grad:
        raise ValueError(
            f"{name} requires a gradient, but a graph's own weights are constants: detach it, and "
            "give the learned weights as edge_weight to ops.aggregate or nn.GraphConv"
        )


def _copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format).contiguous()


def _group(owner: Tensor, other: Tensor, num_nodes: int) -> Csr:
    edge = torch.argsort(owner * num_nodes + other, stable=True)
    ptr = F.pad(torch.bincount(owner, minlength=num_nodes).cumsum(0), (1, 0))
    return Csr.build(ptr, other[edge], edge, min(num_nodes, len(edge)))


def _gather_sum(x: Tensor, weight: Tensor, ptr: Tensor, index: Tensor, edge: Tensor) -> Tensor:
    return F.embedding_bag(
        index, x.contiguous(), ptr[:-1], mode="sum", per_sample_weights=weight[edge]
    )


class _Product(torch.autograd.Function):
    """The product, whose gradient is the product by columns.

    ``embedding_bag``'s own backward would sort the edges again on every call.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *csr: Tensor) -> Tensor:
        ctx.save_for_backward(weight, *csr)
        return _gather_sum(x.detach(), weight, *csr[:3])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *csr = ctx.saved_tensors
        if torch.is_grad_enabled():  # a higher derivative is coming
            grad_x = _Product.apply(grad, weight, *csr[3:], *csr[:3])
        else:
            grad_x = _gather_sum(grad, weight, *csr[3:])
        return grad_x, *[None] * 7


# Lets a Graph be an input of torch.export.
_PARTS = ("edge_index", "weight", "rows", "columns")
register_pytree_node(
    Graph,
    lambda graph: ([getattr(graph, part) for part in _PARTS], None),
    lambda parts, _: Graph(*parts),
    serialized_type_name="mlic_fast.Graph",
    flatten_with_keys_fn=lambda graph: ([(GetAttrKey(p), getattr(graph, p)) for p in _PARTS], None),
)
