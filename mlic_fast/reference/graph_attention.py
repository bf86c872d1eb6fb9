"""Graph attention (Veličković et al., 2018), edge by edge."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast._checks import check_flag, check_number, check_tensor
from mlic_fast.graph import Graph, check_graph

_MAX_FLOAT32 = torch.finfo(torch.float32).max


def check_options(negative_slope: float, dropout: float, concat: bool) -> None:
    check_number("negative_slope", negative_slope, -_MAX_FLOAT32, _MAX_FLOAT32)
    check_number("dropout", dropout, 0.0, 1.0)
    check_flag("concat", concat)


def check_tensors(
    values: Tensor,
    source_score: Tensor,
    target_score: Tensor,
    graph: Graph,
    edge_bias: Tensor | None,
) -> None:
    check_tensor("values", values)
    check_graph(graph, "values", values)
    shape, device = values.shape, values.device
    if len(shape) not in (3, 4) or shape[-3] != graph.num_nodes:
        raise ValueError(
            f"values must have shape [N, H, F] or [B, N, H, F] with the graph's "
            f"N = {graph.num_nodes}, got {list(shape)}"
        )
    dtypes = (torch.float32,) if values.dtype == torch.float32 else (values.dtype, torch.float32)
    scores = shape[:-1]
    check_tensor("source_score", source_score, dtypes, scores, device)
    check_tensor("target_score", target_score, dtypes, scores, device)
    if edge_bias is not None:
        check_tensor("edge_bias", edge_bias, dtypes, device=device)
        if edge_bias.shape not in ((graph.num_edges,), (*shape[:-3], graph.num_edges)):
            raise ValueError(
                f"edge_bias must have shape [E], or [B, E] beside values [B, N, H, F], with the "
                f"graph's E = {graph.num_edges}; got {list(edge_bias.shape)}"
            )


def draw_seed(device: torch.device) -> Tensor:
    """One 32-bit seed from torch's generator, left on the device so that nothing waits for it."""
    return torch.randint(2**32, (), dtype=torch.int64, device=device)


def drop_threshold(dropout: float) -> int:
    """An edge is dropped when the top 24 bits of its hash are below this."""
    return int(dropout * 2**24)


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit words. Both multipliers are below 2³¹, so int64 cannot overflow."""
    x = x & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return x ^ (x >> 15)


def keep_mask(seed: Tensor, batch: int, edges: int, heads: int, dropout: float) -> Tensor:
    """[B, E, H] bool: the dropout mask that every back end derives from ``seed``."""
    sample = torch.arange(batch, device=seed.device)[:, None, None]
    edge = torch.arange(edges, device=seed.device)[:, None]
    head = torch.arange(heads, device=seed.device)
    key = _mix(_mix(_mix(seed) + sample) + head)
    return _mix(key ^ _mix(edge)) >> 8 >= drop_threshold(dropout)


def edge_shares(
    source_score: Tensor,
    target_score: Tensor,
    graph: Graph,
    edge_bias: Tensor | None,
    negative_slope: float,
    dropout: float,
) -> Tensor:
    """[..., E, H], in the dtype of the scores: each edge's part of its row, after dropout."""
    source, target = graph.edge_index[0], graph.edge_index[1]
    score = target_score.index_select(-2, target) + source_score.index_select(-2, source)
    score = F.leaky_relu(score, negative_slope)
    if edge_bias is not None:
        score = score + edge_bias.to(score.dtype)[..., None]

    row = target[:, None].expand_as(score)
    zeros = score.new_zeros(source_score.shape)
    peak = (zeros - math.inf).scatter_reduce(-2, row, score.detach(), "amax")
    share = torch.exp(score - torch.where(peak == -math.inf, 0, peak).index_select(-2, target))
    total = zeros.scatter_add(-2, row, share)
    share = share / torch.where(total == 0, 1, total).index_select(-2, target)
    if dropout > 0:
        batch = share.shape[0] if share.dim() == 3 else 1
        keep = keep_mask(draw_seed(share.device), batch, share.shape[-2], share.shape[-1], dropout)
        share = share * keep.reshape(share.shape) / (1 - dropout)
    return share


def merged_heads(out: Tensor, concat: bool) -> Tensor:
    return out.flatten(-2) if concat else out.sum(-2) / max(out.shape[-2], 1)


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
) -> Any:
    """See :func:`mlic_fast.ops.graph_attention`. This form holds [E, H, F] messages."""
    check_tensors(values, source_score, target_score, graph, edge_bias)
    check_options(negative_slope, dropout, concat)
    check_flag("return_attention", return_attention)
    dtype = torch.promote_types(values.dtype, torch.float32)
    source, target = graph.edge_index[0], graph.edge_index[1]
    scores = source_score.to(dtype), target_score.to(dtype)
    share = edge_shares(*scores, graph, edge_bias, negative_slope, dropout)

    messages = share[..., None] * values.to(dtype).index_select(-3, source)  # [..., E, H, F]
    out = messages.new_zeros(values.shape)
    out = out.scatter_add(-3, target[:, None, None].expand_as(messages), messages)
    out = merged_heads(out, concat).to(values.dtype)
    return (out, share) if return_attention else out
