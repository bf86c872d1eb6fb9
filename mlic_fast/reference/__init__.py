"""Every op and model in plain PyTorch: the definition that the kernels are tested against."""

from mlic_fast.reference.asymmetric_loss import asymmetric_loss
from mlic_fast.reference.graph_attention import graph_attention
from mlic_fast.reference.interaction import interaction_features, interaction_linear
from mlic_fast.reference.reweight_adjacency import cooccurrence, reweight_adjacency

__all__ = [
    "asymmetric_loss",
    "cooccurrence",
    "graph_attention",
    "interaction_features",
    "interaction_linear",
    "reweight_adjacency",
]
