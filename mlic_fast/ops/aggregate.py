"""A weighted sum over a graph's edges, whose weights take a gradient."""

from typing import Any

import torch
from torch import Tensor

from mlic_fast import reference
from mlic_fast._checks import check_tensor
from mlic_fast.graph import Csr, Graph
from mlic_fast.kernels import REFERENCE, choose
from mlic_fast.kernels.contracts import Aggregate
from mlic_fast.ops._csr import check_csr, for_backward
from mlic_fast.ops._operator import Operator, Outputs, Plan
from mlic_fast.reference.aggregate import check_tensors


def aggregate(x: Tensor, graph: Graph, edge_weight: Tensor) -> Tensor:
    """For each node, the sum of ``edge_weight[e] * x[j]`` over the edges e = j -> i into it.

    This is ``graph @ x`` with weights of your own, which take a gradient. The graph's own are
    ignored.

    Args:
        x: [N, F], or [B, N, F].
        edge_weight: [E] in the order of ``graph.edge_index``, or [B, E] for a graph of each sample.

    Returns:
        [N, F], or [B, N, F] if either input has a batch, in the dtype of ``x``.
    """
    check_tensors(x, graph, edge_weight)
    batch = x.shape[:-2] or edge_weight.shape[:-1]
    work = (batch[0] if batch else 1) * graph.num_edges * x.shape[-1]
    if (backend := choose("aggregate", x, work)) == REFERENCE:
        return reference.aggregate(x, graph, edge_weight)
    if len(batch) + 2 > x.dim():  # the samples' gradients are then summed in float32
        return aggregate(x.float().expand(*batch, -1, -1), graph, edge_weight).to(x.dtype)
    return _forward.forward(x, edge_weight.float(), graph.rows, graph.columns, backend)


def _call(
    x: Tensor, weight: Tensor, own: Tensor | None, csr: Csr, dots: Tensor | None
) -> Aggregate:
    batch, edges = x.shape[0] if x.dim() == 3 else 1, weight.shape[-1]
    sizes = batch, x.shape[-2], x.shape[-1], edges, edges * (weight.dim() - 1)
    return Aggregate(x, weight, own, csr, *sizes, x.new_empty(*x.shape), dots)


def _check_walk(x: Tensor, weight: Tensor, *sides: Csr) -> None:
    edges = sides[0].index.numel()
    if x.dim() not in (2, 3) or not edges:
        raise ValueError("x must be [N, F] or [B, N, F], over a graph that has edges")
    shape = (*x.shape[:-2], edges) if weight.dim() == 2 else (edges,)
    check_tensor("edge_weight", weight, (torch.float32,), shape, x.device)
    for csr in sides:
        check_csr(csr, x.shape[-2], edges, x.device)


def _check(x: Tensor, weight: Tensor, rows: Csr, columns: Csr, _backend: str) -> None:
    _check_walk(x, weight, rows, columns)


def _plan(x: Tensor, weight: Tensor, rows: Csr, _columns: Csr, _backend: str) -> Plan:
    call = _call(x, weight, None, rows, None)
    return (call.out,), call


def _save(ctx: Any, arguments: tuple[Any, ...], _outputs: Outputs) -> None:
    x, weight, _rows, columns, ctx.backend = arguments
    ctx.save_for_backward(x, weight, *for_backward(*columns))


def _differentiate(ctx: Any, grad_out: Tensor) -> Outputs:
    x, weight, *columns = ctx.saved_tensors
    with_weight = ctx.needs_input_grad[1]
    grad_x, dots = _backward.backward(x, weight, Csr(*columns), grad_out, with_weight, ctx.backend)
    return grad_x, dots.sum(0) if dots is not None and dots.dim() > weight.dim() else dots


def _check_backward(x: Tensor, weight: Tensor, columns: Csr, grad_out: Tensor, *_: Any) -> None:
    _check_walk(x, weight, columns)
    check_tensor("grad_out", grad_out, (x.dtype,), x.shape, x.device)


def _plan_backward(
    x: Tensor, weight: Tensor, columns: Csr, grad_out: Tensor, with_weight: bool, _backend: str
) -> Plan:
    dots = weight.new_empty(*x.shape[:-2], weight.shape[-1]) if with_weight else None
    call = _call(grad_out, weight, x if with_weight else None, columns, dots)
    return (call.out, dots), call


_forward = Operator(
    "aggregate(Tensor x, Tensor edge_weight, Tensor[] rows, Tensor[] columns, str backend)"
    " -> Tensor",
    check=_check,
    plan=_plan,
    save=_save,
    backward=_differentiate,
)
_backward = Operator(
    "aggregate_backward(Tensor x, Tensor edge_weight, Tensor[] columns, Tensor grad_out, "
    "bool with_weight, str backend) -> (Tensor, Tensor)",
    check=_check_backward,
    plan=_plan_backward,
)
