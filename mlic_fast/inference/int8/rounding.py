"""Rounding a layer's weights so that its outputs change as little as they can."""

import torch
from torch import Tensor

WEIGHT_LIMIT = 64
"""A processor without VNNI adds two products of a byte and a weight in 16 bits, and 2 × 255 × 64
is the most that fits. With larger weights it would give other results than one with VNNI."""

_DAMPING = 0.05  # keeps the rounding from trusting what a few images happen to show


def rounded(rows: Tensor, moments: Tensor, least_steps: Tensor) -> tuple[Tensor, Tensor]:
    """Weights [groups, O, K] as int8 [groups × O, K], and the step of each row.

    The columns are rounded in turn, and those still to come make up for the error so far, as far
    as their inputs go together with it. This is GPTQ (Frantar et al., 2023), within blocks.

    Args:
        moments: The sums of x·xᵀ over the inputs x of each block of columns, [blocks, W, W].
    """
    groups, outputs, _ = rows.shape
    blocks, width, _ = moments.shape
    steps = (rows.abs().amax(2).flatten() / WEIGHT_LIMIT).maximum(least_steps).clamp(min=1e-20)
    wanted = (rows / steps.view(groups, outputs, 1)).mT.reshape(blocks, width, outputs)

    size = moments.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-20)[:, None, None]
    damped = moments / size + _DAMPING * torch.eye(width)
    # With damped = U·Uᵀ and U upper triangular, column j takes on earlier errors by U[:j, j].
    upper = torch.linalg.cholesky(damped.flip(1, 2)).flip(1, 2)
    shares = (upper / upper.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()
    whole, errors = torch.empty(wanted.shape), torch.empty(wanted.shape)
    for j in range(width):
        column = torch.baddbmm(wanted[:, j, None], shares[:, j, None, :j], errors[:, :j])[:, 0]
        whole[:, j] = column.round_().clamp_(-WEIGHT_LIMIT, WEIGHT_LIMIT)
        errors[:, j] = wanted[:, j] - column
    return whole.view(groups, -1, outputs).mT.flatten(0, 1).to(torch.int8), steps
