"""The weighted sum over a graph's edges, edge by edge."""

import torch
from torch import Tensor

from mlic_fast._checks import check_tensor
from mlic_fast.graph import Graph, check_graph


def check_tensors(x: Tensor, graph: Graph, edge_weight: Tensor) -> None:
    check_tensor("x", x)
    check_graph(graph, "x", x)
    if x.dim() not in (2, 3) or x.shape[-2] != graph.num_nodes:
        raise ValueError(
            f"x must have shape [N, F] or [B, N, F] with the graph's N = {graph.num_nodes}, "
            f"got {list(x.shape)}"
        )
    check_tensor("edge_weight", edge_weight, device=x.device)
    shape = edge_weight.shape
    wrong_batch = len(shape) == 2 and x.dim() == 3 and shape[0] != x.shape[0]
    if len(shape) not in (1, 2) or shape[-1] != graph.num_edges or wrong_batch:
        batch = f" and x's B = {x.shape[0]}" if x.dim() == 3 else ""
        raise ValueError(
            f"edge_weight must have shape [E] or [B, E] with the graph's E = {graph.num_edges}"
            f"{batch}, got {list(shape)}"
        )


def aggregate(x: Tensor, graph: Graph, edge_weight: Tensor) -> Tensor:
    """See :func:`mlic_fast.ops.aggregate`. This form holds [E, F] messages."""
    check_tensors(x, graph, edge_weight)
    dtype = torch.promote_types(x.dtype, torch.float32)
    source, target = graph.edge_index[0], graph.edge_index[1]
    messages = edge_weight.to(dtype)[..., None] * x.to(dtype).index_select(-2, source)
    out = messages.new_zeros(*messages.shape[:-2], *x.shape[-2:])
    return out.scatter_add(-2, target[:, None].expand_as(messages), messages).to(x.dtype)
