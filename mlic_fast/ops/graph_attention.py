"""Graph attention that stores two numbers per node and head, and recomputes the rest."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from mlic_fast import reference
from mlic_fast._checks import check_flag, check_tensor
from mlic_fast.graph import Csr, Graph
from mlic_fast.kernels import REFERENCE, choose
from mlic_fast.kernels.contracts import Attention, AttentionBackward, AttentionForward
from mlic_fast.kernels.thresholds import DENSE
from mlic_fast.ops._csr import check_csr, for_backward
from mlic_fast.ops._operator import Operator, Outputs, Plan
from mlic_fast.ops.aggregate import aggregate
from mlic_fast.ops.dense_attention import MAX_DENSE_SCORES, dense_attention
from mlic_fast.reference.graph_attention import (
    check_options,
    check_tensors,
    draw_seed,
    drop_threshold,
    edge_shares,
    merged_heads,
)


@overload
def graph_attention(
    values: Tensor,
    source_score: Tensor,
    target_score: Tensor,
    graph: Graph,
    *,
    edge_bias: Tensor | None = ...,
    negative_slope: float = ...,
    dropout: float = ...,
    concat: bool = ...,
    return_attention: Literal[False] = False,
) -> Tensor: ...
@overload
def graph_attention(
    values: Tensor,
    source_score: Tensor,
    target_score: Tensor,
    graph: Graph,
    *,
    edge_bias: Tensor | None = ...,
    negative_slope: float = ...,
    dropout: float = ...,
    concat: bool = ...,
    return_attention: bool,
) -> Any: ...
def graph_attention(
    values: Tensor,
    source_score: Tensor,
    target_score: Tensor,
    graph: Graph,
    *,
    edge_bias: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    concat: bool = False,
    return_attention: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """For each node and head, the softmax-weighted sum of the values that the node receives.

    The edge j -> i scores ``leaky_relu(target_score[i] + source_score[j]) + edge_bias``. The
    graph's weights are ignored, no self-loops are added, and a node with no edges gives zeros.

    Args:
        values: [N, H, F], or [B, N, H, F] over one shared graph.
        source_score, target_score: [N, H] or [B, N, H]; float32 or the dtype of ``values``.
        edge_bias: [E] or [B, E], in the order of ``graph.edge_index``. ``-inf`` removes an edge.
        dropout: the chance to drop an edge's share after the softmax, in [0, 1).
        return_attention: also return each edge's share, after dropout. It takes a gradient.

    Returns:
        The mean over heads, [..., N, F], or with ``concat`` [..., N, H * F]. With
        ``return_attention``, a pair of that and the shares [..., E, H], in float32 or wider.
    """
    check_tensors(values, source_score, target_score, graph, edge_bias)
    check_options(negative_slope, dropout, concat)
    check_flag("return_attention", return_attention)
    if return_attention or (edge_bias is not None and edge_bias.dim() == 2):
        wide = torch.promote_types(values.dtype, torch.float32)
        scores = source_score.to(wide), target_score.to(wide)
        shares = edge_shares(*scores, graph, edge_bias, negative_slope, dropout)
        out = merged_heads(_weighted(values.to(wide), graph, shares), concat).to(values.dtype)
        return (out, shares) if return_attention else out
    nodes, edges = max(graph.num_nodes, 1), graph.num_edges
    density = edges / nodes**2 if source_score.numel() * nodes <= MAX_DENSE_SCORES else 0
    backend = choose("graph_attention", values, values.numel() // nodes * edges, density)
    if backend in (REFERENCE, DENSE):
        return (dense_attention if backend == DENSE else reference.graph_attention)(
            values,
            source_score,
            target_score,
            graph,
            edge_bias=edge_bias,
            negative_slope=negative_slope,
            dropout=dropout,
            concat=concat,
        )
    if values.dtype != torch.float32:
        source_score, target_score = source_score.float(), target_score.float()
        edge_bias = None if edge_bias is None else edge_bias.float()
    return _forward.forward(
        values,
        source_score,
        target_score,
        edge_bias,
        draw_seed(values.device) if dropout > 0 else None,
        graph.rows,
        graph.columns,
        float(negative_slope),
        float(dropout),
        concat,
        backend,
    )


def _weighted(values: Tensor, graph: Graph, shares: Tensor) -> Tensor:
    """[..., N, H, F], for shares that are stored. Each head is a sample of `aggregate`."""
    by_head = values.transpose(-3, -2)
    out = aggregate(by_head.flatten(0, -3), graph, shares.mT.flatten(0, -2))
    return out.view(by_head.shape).transpose(-3, -2)


def _inputs(*arguments: Any) -> Attention:
    """What both passes read, from the forward op's arguments."""
    values, source, target, bias, seed, rows, columns, slope, dropout, concat, _backend = arguments
    shape, edges = values.shape, rows.index.shape[0]
    sizes = (*shape, edges) if len(shape) == 4 else (1, *shape, edges)
    options = slope, drop_threshold(dropout), 1 / (1 - dropout), concat
    return Attention._make((values, source, target, bias, seed, rows, columns, *sizes, *options))


def _out_shape(values: Tensor, concat: bool) -> tuple[int, ...]:
    *leading, heads, features = values.shape
    return (*leading, heads * features if concat else features)


def _check(*arguments: Any) -> None:
    values, *_, rows, _columns, negative_slope, dropout, concat, _backend = arguments
    check_options(negative_slope, dropout, concat)
    if values.dim() not in (3, 4) or rows.index.dim() != 1 or not rows.index.numel():
        raise ValueError("values must be [N, H, F] or [B, N, H, F], over a graph that has edges")
    call = _inputs(*arguments)
    floats, integers, device = (torch.float32,), (torch.int64,), values.device
    check_tensor("source_score", call.source_score, floats, values.shape[:-1], device)
    check_tensor("target_score", call.target_score, floats, values.shape[:-1], device)
    if call.edge_bias is not None:
        check_tensor("edge_bias", call.edge_bias, floats, (call.edges,), device)
    if call.seed is not None:
        check_tensor("seed", call.seed, integers, (), device)
    for csr in (call.rows, call.columns):
        check_csr(csr, call.nodes, call.edges, device)


def _plan(*arguments: Any) -> Plan:
    inputs = _inputs(*arguments)
    values, score = inputs.values, inputs.source_score
    out, shape = values.new_empty(*_out_shape(values, inputs.concat)), score.shape
    outputs = out, score.new_empty(*shape), score.new_empty(*shape)
    return outputs, AttentionForward(inputs, *outputs)


def _save(ctx: Any, arguments: tuple[Any, ...], outputs: Outputs) -> None:
    values, source, target, bias, seed, rows, columns, *ctx.options = arguments
    _out, peak, inverse_sum = outputs
    graph = for_backward(*rows, *columns)
    ctx.save_for_backward(values, source, target, bias, seed, peak, inverse_sum, *graph)


def _differentiate(ctx: Any, grad_out: Tensor) -> Outputs:
    saved = ctx.saved_tensors
    tensors, statistics, graph = saved[:5], saved[5:7], (Csr(*saved[7:11]), Csr(*saved[11:]))
    _values, _source, _target, with_bias, *_ = ctx.needs_input_grad
    return _backward.backward(*tensors, *graph, *statistics, grad_out, with_bias, *ctx.options)


def _check_backward(*arguments: Any) -> None:
    *tensors, peak, inverse_sum, grad_out, _with_bias, slope, dropout, concat, backend = arguments
    _check(*tensors, slope, dropout, concat, backend)
    values = tensors[0]
    check_tensor("peak", peak, (torch.float32,), values.shape[:-1], values.device)
    check_tensor("inverse_sum", inverse_sum, (torch.float32,), values.shape[:-1], values.device)
    shape = _out_shape(values, concat)
    check_tensor("grad_out", grad_out, (values.dtype,), shape, values.device)


def _plan_backward(*arguments: Any) -> Plan:
    *tensors, peak, inverse_sum, grad_out, with_bias, slope, dropout, concat, backend = arguments
    inputs = _inputs(*tensors, slope, dropout, concat, backend)
    values, shape = inputs.values, peak.shape
    grads = (
        values.new_empty(*values.shape),
        peak.new_empty(*shape),
        peak.new_empty(*shape),
        peak.new_empty(inputs.edges) if with_bias and inputs.edge_bias is not None else None,
    )
    return grads, AttentionBackward(inputs, peak, inverse_sum, grad_out, *grads)


_ARGUMENTS = (
    "Tensor values, Tensor source_score, Tensor target_score, Tensor? edge_bias, Tensor? seed, "
    "Tensor[] rows, Tensor[] columns"
)
_LAST = "float negative_slope, float dropout, bool concat, str backend"
_forward = Operator(
    f"graph_attention({_ARGUMENTS}, {_LAST}) -> (Tensor out, Tensor peak, Tensor inverse_sum)",
    check=_check,
    plan=_plan,
    save=_save,
    backward=_differentiate,
)
_backward = Operator(
    f"graph_attention_backward({_ARGUMENTS}, Tensor peak, Tensor inverse_sum, Tensor grad_out, "
    f"bool with_bias, {_LAST}) -> (Tensor, Tensor, Tensor, Tensor)",
    check=_check_backward,
    plan=_plan_backward,
)
