"""Graph convolution (Kipf and Welling, 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast import ops
from mlic_fast._checks import check_count, check_features
from mlic_fast.graph import Graph, check_graph


class GraphConv(nn.Module):
    """``graph @ x @ weight.T + bias``, from [..., N, in_features] to [..., N, out_features]."""

    def __init__(self, in_features: int, out_features: int, *, bias: bool = False) -> None:
        super().__init__()
        check_count("in_features", in_features, 1)
        check_count("out_features", out_features, 1)
        self.in_features = in_features
        self.out_features = out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.out_features**-0.5  # as ML-GCN
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, graph: Graph, edge_weight: Tensor | None = None) -> Tensor:
        """``edge_weight``, [E] or [B, E], replaces the graph's weights and takes a gradient."""
        check_features("x", x, self.in_features, min_dims=2)
        check_graph(graph, "x", x)

        def mixed(nodes: Tensor) -> Tensor:
            return (
                graph @ nodes if edge_weight is None else ops.aggregate(nodes, graph, edge_weight)
            )

        # The sparse product goes on the narrower side.
        if self.in_features <= self.out_features:
            return F.linear(mixed(x), self.weight, self.bias)
        out = mixed(F.linear(x, self.weight))
        return out if self.bias is None else out + self.bias.to(out.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"
