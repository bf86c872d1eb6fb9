"""A graph attention layer on the fused op."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast import ops
from mlic_fast._checks import check_count, check_features
from mlic_fast.graph import Graph
from mlic_fast.reference.graph_attention import check_options


class GraphAttention(nn.Module):
    """Multi-head graph attention, equal to PyG's ``GATConv(add_self_loops=False)``.

    Maps [N, in_features] or [B, N, in_features] to ``out_features`` per node, or to
    ``heads * out_features`` with ``concat``. Dropout acts on the attention shares, in training.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        heads: int = 1,
        concat: bool = False,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_count("in_features", in_features, 1)
        check_count("out_features", out_features, 1)
        check_count("heads", heads, 1)
        check_options(negative_slope, dropout, concat)
        self.in_features = in_features
        self.out_features = out_features
        self.heads = heads
        self.concat = concat
        self.negative_slope = negative_slope
        self.dropout = dropout
        self.weight = nn.Parameter(torch.empty(heads * out_features, in_features))
        self.source_attention = nn.Parameter(torch.empty(heads, out_features))
        self.target_attention = nn.Parameter(torch.empty(heads, out_features))
        width = heads * out_features if concat else out_features
        self.bias = nn.Parameter(torch.empty(width)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in (self.weight, self.source_attention, self.target_attention):
            nn.init.xavier_uniform_(parameter)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self,
        x: Tensor,
        graph: Graph,
        edge_bias: Tensor | None = None,
        *,
        return_attention: bool = False,
    ) -> Any:
        """With ``return_attention``, a pair: the output, and each edge's share [..., E, heads]."""
        check_features("x", x, self.in_features, min_dims=2)
        weight = self.weight.unflatten(0, (self.heads, -1))  # [H, out_features, in_features]
        # a·(Wx) = (aW)·x: the scores, and their gradients, never pass over [N, H, F].
        attention = torch.stack([self.source_attention, self.target_attention], dim=1)
        scores = F.linear(x, (attention @ weight).flatten(0, 1)).unflatten(-1, (self.heads, 2))

        def attend(values: Tensor, concat: bool) -> tuple[Tensor, Tensor | None]:
            found = ops.graph_attention(
                values,
                scores[..., 0],
                scores[..., 1],
                graph,
                edge_bias=edge_bias,
                negative_slope=self.negative_slope,
                dropout=self.dropout if self.training else 0.0,
                concat=concat,
                return_attention=return_attention,
            )
            return found if return_attention else (found, None)

        # A weighted sum commutes with the projection, so the narrower vectors cross the edges.
        if self.concat or self.out_features <= self.in_features:
            values = F.linear(x, self.weight).unflatten(-1, (self.heads, self.out_features))
            out, shares = attend(values, self.concat)
        else:
            shared = x.to(scores.dtype).unsqueeze(-2).expand(*x.shape[:-1], self.heads, -1)
            summed, shares = attend(shared, True)
            out = F.linear(summed, weight.transpose(0, 1).flatten(1)) / self.heads
        out = out if self.bias is None else out + self.bias.to(out.dtype)
        return (out, shares) if return_attention else out

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, heads={self.heads}, concat={self.concat}"
