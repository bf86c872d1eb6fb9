"""The fused ops. ``mlic_fast.reference`` has the same functions in plain PyTorch."""

from mlic_fast.ops.aggregate import aggregate
from mlic_fast.ops.asymmetric_loss import asymmetric_loss
from mlic_fast.ops.graph_attention import graph_attention
from mlic_fast.ops.interaction import interaction_features, interaction_linear
from mlic_fast.ops.peak_scores import peak_scores
from mlic_fast.ops.reweight_adjacency import cooccurrence, reweight_adjacency

__all__ = [
    "aggregate",
    "asymmetric_loss",
    "cooccurrence",
    "graph_attention",
    "interaction_features",
    "interaction_linear",
    "peak_scores",
    "reweight_adjacency",
]
