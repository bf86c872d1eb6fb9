"""Losses on the fused asymmetric-loss kernel."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mlic_fast import ops
from mlic_fast._checks import REALS, check_number, check_tensor
from mlic_fast.reference.asymmetric_loss import check_options, check_weight


class AsymmetricLoss(nn.Module):
    """:func:`mlic_fast.ops.asymmetric_loss` as a module, called with ``(logits, targets)``."""

    weight: Tensor | None
    pos_weight: Tensor | None

    def __init__(
        self,
        *,
        gamma_pos: float = 0.0,
        gamma_neg: float = 4.0,
        clip: float = 0.05,
        weight: Tensor | None = None,
        pos_weight: Tensor | None = None,
        reduction: str = "batchmean",
        detach_focus: bool = False,
    ) -> None:
        super().__init__()
        check_options(gamma_pos, gamma_neg, clip, reduction, detach_focus)
        for name, factors in (("weight", weight), ("pos_weight", pos_weight)):
            if factors is not None:
                check_tensor(name, factors, REALS, constant=True)
                if not factors.is_meta:
                    check_weight(name, factors)
            self.register_buffer(name, factors)
        self.gamma_pos = gamma_pos
        self.gamma_neg = gamma_neg
        self.clip = clip
        self.reduction = reduction
        self.detach_focus = detach_focus

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return ops.asymmetric_loss(
            logits,
            targets,
            gamma_pos=self.gamma_pos,
            gamma_neg=self.gamma_neg,
            clip=self.clip,
            weight=self.weight,
            pos_weight=self.pos_weight,
            reduction=self.reduction,
            detach_focus=self.detach_focus,
        )

    def extra_repr(self) -> str:
        return (
            f"gamma_pos={self.gamma_pos}, gamma_neg={self.gamma_neg}, clip={self.clip}, "
            f"reduction={self.reduction!r}"
        )


class CostSensitiveLoss(AsymmetricLoss):
    """Cross-entropy times (S_min / S_j)^beta times |y - p|^gamma, for label counts S of [C].

    Rare labels and hard cases weigh more. A label that never occurs has weight 1 and does not
    count toward S_min.
    """

    def __init__(
        self,
        label_counts: Tensor | Sequence[float],
        *,
        beta: float = 0.5,
        gamma: float = 2.0,
        reduction: str = "batchmean",
        detach_focus: bool = False,
    ) -> None:
        check_number("beta", beta, 0.0, math.inf)
        check_number("gamma", gamma, 0.0, math.inf)
        given = torch.as_tensor(label_counts)
        counts = given.detach().cpu().double()
        if counts.dim() != 1 or not (counts.isfinite() & (counts >= 0)).all():
            raise ValueError("label_counts must hold one finite count, 0 or more, per label")
        seen = counts > 0
        weight = torch.ones_like(counts)
        if seen.any():
            weight[seen] = (counts[seen].min() / counts[seen]) ** beta
        super().__init__(
            gamma_pos=gamma,
            gamma_neg=gamma,
            clip=0.0,
            weight=weight.float().to(given.device),
            reduction=reduction,
            detach_focus=detach_focus,
        )
