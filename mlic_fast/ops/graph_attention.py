"""Graph attention that stores two numbers per node and head, and recomputes the rest."""

from typing import Any

import torch
from torch import Tensor

from mlic_fast import reference
from mlic_fast._checks import check_tensor
from mlic_fast.graph import Csr, Graph
from mlic_fast.kernels import BACKENDS, REFERENCE, choose
from mlic_fast.kernels.contracts import Attention, AttentionBackward, AttentionForward
from mlic_fast.ops._operator import Operator, Outputs, empty_like, if_wanted
from mlic_fast.reference.graph_attention import (
    check_options,
    check_tensors,
    draw_seed,
    drop_threshold,
)

_TENSORS = 13  # values, two scores, bias, seed, and the two halves of the graph
_OPTIONS = slice(-4, -1)  # slope, dropout and concat, which come just before the back end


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
) -> Tensor:
    """For each node and head, the softmax-weighted sum of the values that the node receives.

    The edge j -> i scores ``leaky_relu(target_score[i] + source_score[j]) + edge_bias``. The
    graph's weights are ignored, no self-loops are added, and a node with no edges gives zeros.

    Args:
        values: [N, H, F], or [B, N, H, F] over one shared graph.
        source_score, target_score: [N, H] or [B, N, H]; float32 or the dtype of ``values``.
        edge_bias: [E], in the order of ``graph.edge_index``. ``-inf`` removes an edge.
        dropout: the chance to drop an edge's share after the softmax, in [0, 1).

    Returns:
        The mean over heads, [..., N, F], or with ``concat`` [..., N, H * F].
    """
    check_tensors(values, source_score, target_score, graph, edge_bias)
    check_options(negative_slope, dropout, concat)
    backend = choose("graph_attention", values, values.numel() * graph.num_edges)
    if backend == REFERENCE:
        return reference.graph_attention(
            values,
            source_score,
            target_score,
            graph,
            edge_bias=edge_bias,
            negative_slope=negative_slope,
            dropout=dropout,
            concat=concat,
        )
    return _forward.forward(
        values,
        source_score.float(),
        target_score.float(),
        None if edge_bias is None else edge_bias.float(),
        draw_seed(values.device) if dropout > 0 else None,
        *graph.rows,
        *graph.columns,
        float(negative_slope),
        float(dropout),
        concat,
        backend,
    )


def _inputs(
    tensors: tuple[Any, ...], negative_slope: float, dropout: float, concat: bool
) -> Attention:
    values, source_score, target_score, edge_bias, seed = tensors[:5]
    rows, columns = Csr(*tensors[5:9]), Csr(*tensors[9:_TENSORS])
    nodes, heads, features = values.shape[-3:]
    return Attention(
        *(values, source_score, target_score, edge_bias, seed, rows, columns),
        batch=values.shape[0] if values.dim() == 4 else 1,
        nodes=nodes,
        heads=heads,
        features=features,
        edges=rows.index.shape[0],
        negative_slope=negative_slope,
        drop_threshold=drop_threshold(dropout),
        keep_scale=1 / (1 - dropout),
        concat=concat,
    )


def _out_shape(values: Tensor, concat: bool) -> tuple[int, ...]:
    *leading, heads, features = values.shape
    return (*leading, heads * features if concat else features)


def _check(*arguments: Any) -> None:
    check_options(*arguments[_OPTIONS])
    if arguments[0].dim() not in (3, 4) or arguments[6].dim() != 1 or not arguments[6].numel():
        raise ValueError("values must be [N, H, F] or [B, N, H, F], over a graph that has edges")
    call = _inputs(arguments, *arguments[_OPTIONS])
    floats, integers, device = (torch.float32,), (torch.int64,), call.values.device
    check_tensor("source_score", call.source_score, floats, call.values.shape[:-1], device)
    check_tensor("target_score", call.target_score, floats, call.values.shape[:-1], device)
    if call.edge_bias is not None:
        check_tensor("edge_bias", call.edge_bias, floats, (call.edges,), device)
    if call.seed is not None:
        check_tensor("seed", call.seed, integers, (), device)
    for csr in (call.rows, call.columns):
        shapes = ((call.nodes + 1,), (call.edges,), (call.edges,), (csr.segments.numel() // 2, 2))
        for name, part, shape in zip(Csr._fields, csr, shapes, strict=True):
            check_tensor(f"the graph's {name}", part, integers, shape, device)


def _allocate(values: Tensor, source_score: Tensor, *arguments: Any) -> Outputs:
    out = values.new_empty(_out_shape(values, concat=arguments[-2]))
    return out, empty_like(source_score), empty_like(source_score)


def _fill(outputs: Outputs, *arguments: Any) -> None:
    call = AttentionForward(_inputs(arguments, *arguments[_OPTIONS]), *outputs)
    BACKENDS[arguments[-1]].launch(call, arguments[0].device)


def _save(ctx: Any, arguments: tuple[Any, ...], outputs: Outputs) -> None:
    ctx.save_for_backward(*arguments[:_TENSORS], *outputs[1:])
    ctx.options, ctx.backend = arguments[_OPTIONS], arguments[-1]


def _differentiate(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    with_bias = ctx.needs_input_grad[3]
    *grads, grad_bias = _backward.backward(
        *ctx.saved_tensors, grad_out, with_bias, *ctx.options, ctx.backend
    )
    return (*grads, grad_bias if with_bias else None)


def _check_backward(*arguments: Any) -> None:
    _check(*arguments)
    values, (peak, inverse_sum, grad_out) = arguments[0], arguments[_TENSORS : _TENSORS + 3]
    check_tensor("peak", peak, (torch.float32,), values.shape[:-1], values.device)
    check_tensor("inverse_sum", inverse_sum, (torch.float32,), values.shape[:-1], values.device)
    shape = _out_shape(values, concat=arguments[-2])
    check_tensor("grad_out", grad_out, (values.dtype,), shape, values.device)


def _allocate_backward(
    values: Tensor, score: Tensor, _: Tensor, edge_bias: Tensor | None, *arguments: Any
) -> Outputs:
    with_bias = arguments[-5] and edge_bias is not None
    grad_bias = empty_like(score if edge_bias is None else edge_bias, with_bias)
    return empty_like(values), empty_like(score), empty_like(score), grad_bias


def _fill_backward(outputs: Outputs, *arguments: Any) -> None:
    grad_values, grad_source, grad_target, grad_bias = outputs
    peak, inverse_sum, grad_out = arguments[_TENSORS : _TENSORS + 3]
    call = AttentionBackward(
        *(_inputs(arguments, *arguments[_OPTIONS]), peak, inverse_sum, grad_out),
        *(grad_values, grad_source, grad_target, if_wanted(grad_bias)),
    )
    BACKENDS[arguments[-1]].launch(call, arguments[0].device)


_ARGUMENTS = (
    "Tensor values, Tensor source_score, Tensor target_score, Tensor? edge_bias, Tensor? seed, "
    + "".join(f"Tensor {side}_{part}, " for side in ("row", "column") for part in Csr._fields)
)
_LAST = "float negative_slope, float dropout, bool concat, str backend"
_forward = Operator(
    f"graph_attention({_ARGUMENTS}{_LAST}) -> (Tensor out, Tensor peak, Tensor inverse_sum)",
    check=_check,
    allocate=_allocate,
    fill=_fill,
    save=_save,
    backward=_differentiate,
)
_backward = Operator(
    f"graph_attention_backward({_ARGUMENTS}Tensor peak, Tensor inverse_sum, Tensor grad_out, "
    f"bool with_bias, {_LAST}) -> (Tensor, Tensor, Tensor, Tensor)",
    check=_check_backward,
    allocate=_allocate_backward,
    fill=_fill_backward,
)
