"""Label co-occurrence and ML-GCN's reweighted graph (Chen et al., 2019), on dense matrices."""

import torch
from torch import Tensor

from mlic_fast._checks import REALS, check_choice, check_number, check_tensor
from mlic_fast._labels import UNKNOWN
from mlic_fast._sparse import counting_device, to_csr
from mlic_fast.graph import Graph

SCHEMES = ("reweighted", "paper", "binary")
BAD_COUNT = "counts must be finite and not negative"
NO_DIAGONAL = (
    "counts pairs a label whose own count is 0: put each label's count on the diagonal, "
    "as cooccurrence() does"
)


def check_targets(targets: Tensor) -> None:
    check_tensor("targets", targets, REALS, constant=True, sparse_ok=True)
    if targets.dim() != 2:
        raise ValueError(f"targets must have shape [N, C], got {list(targets.shape)}")


def check_hard(values: Tensor) -> None:
    """Refuse any entry but 0, 1 and UNKNOWN."""
    values = values.double()  # in uint8, UNKNOWN would wrap around to 156
    bad = values[(values != 0) & (values != 1) & (values != UNKNOWN)]
    if len(bad):
        raise ValueError(f"targets must be 0, 1 or UNKNOWN ({UNKNOWN}), found {bad[0].item():g}")


def check_arguments(counts: Tensor, tau: float, p: float, scheme: str) -> None:
    check_tensor("counts", counts, REALS, constant=True, sparse_ok=True)
    if counts.dim() != 2 or counts.shape[0] != counts.shape[1]:
        raise ValueError(f"counts must be square, got shape {list(counts.shape)}")
    check_number("tau", tau, 0.0, 1.0, high_included=True)
    check_number("p", p, 0.0, 1.0, high_included=True)
    check_choice("scheme", scheme, SCHEMES)


def cooccurrence(targets: Tensor) -> Tensor:
    """See :func:`mlic_fast.ops.cooccurrence`."""
    check_targets(targets)
    dense = targets.to(counting_device(targets)).to_dense()
    check_hard(dense)
    present = (dense == 1).double()
    return to_csr((present.T @ present).long())


def reweight_adjacency(
    counts: Tensor, *, tau: float = 0.4, p: float = 0.2, scheme: str = "reweighted"
) -> Graph:
    """See :func:`mlic_fast.ops.reweight_adjacency`. This form holds [C, C] matrices."""
    check_arguments(counts, tau, p, scheme)
    pairs = counts.to(counting_device(counts)).to_dense().double()
    own = pairs.diagonal()[:, None]
    if not (pairs.isfinite() & (pairs >= 0)).all():
        raise ValueError(BAD_COUNT)
    if ((pairs > 0) & (own == 0)).any():
        raise ValueError(NO_DIAGONAL)

    matrix = ((pairs > 0) & (pairs / own >= tau)).double().fill_diagonal_(0)
    if scheme == "binary":
        matrix.fill_diagonal_(1)
    else:
        neighbours = matrix.sum(dim=0 if scheme == "reweighted" else 1, keepdim=True)
        matrix = (p * matrix / neighbours.clamp(min=1)).fill_diagonal_(1 - p)

    degree = matrix.sum(dim=1)
    scale = torch.where(degree > 0, degree.rsqrt(), 0)
    matrix = scale[:, None] * matrix * scale
    matrix = matrix.T if scheme == "reweighted" else matrix
    return Graph.from_dense(matrix.float().to(counts.device))
