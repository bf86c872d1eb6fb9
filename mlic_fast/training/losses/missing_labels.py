"""A loss for data in which an absent label may still be true."""

import math

from torch import Tensor

from mlic_fast._checks import check_number
from mlic_fast._labels import UNKNOWN
from mlic_fast.nn import AsymmetricLoss
from mlic_fast.training.losses.registry import register_loss


@register_loss("missing_labels")
class MissingLabels(AsymmetricLoss):
    """The asymmetric loss, in which a negative with a probability above ``doubt`` is unknown."""

    def __init__(self, *, doubt: float = 0.5, gamma_neg: float = 0.0, clip: float = 0.0) -> None:
        super().__init__(gamma_pos=0.0, gamma_neg=gamma_neg, clip=clip)
        check_number("doubt", doubt, 1e-6, 1.0)
        self._cut = math.log(doubt / (1 - doubt))

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        doubted = (targets == 0) & (logits.detach() > self._cut)
        return super().forward(logits, targets.masked_fill(doubted, UNKNOWN))
