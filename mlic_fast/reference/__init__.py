"""Every op and model in plain PyTorch: the definition that the kernels are tested against."""

from typing import TYPE_CHECKING, Any

from mlic_fast.reference.aggregate import aggregate
from mlic_fast.reference.asymmetric_loss import asymmetric_loss
from mlic_fast.reference.graph_attention import graph_attention
from mlic_fast.reference.interaction import interaction_features, interaction_linear
from mlic_fast.reference.peak_scores import peak_scores
from mlic_fast.reference.reweight_adjacency import cooccurrence, reweight_adjacency

if TYPE_CHECKING:
    from mlic_fast.reference.twins import twin

__all__ = [
    "aggregate",
    "asymmetric_loss",
    "cooccurrence",
    "graph_attention",
    "interaction_features",
    "interaction_linear",
    "peak_scores",
    "reweight_adjacency",
    "twin",
]


def __getattr__(name: str) -> Any:
    if name != "twin":  # the ops import this package, and have no use for the twins
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mlic_fast.reference.twins import twin

    return twin
