"""A loss for data in which an absent label may still be true."""

import math

from torch import Tensor

from mlic_fast._checks import check_number
from mlic_fast._labels import UNKNOWN
from mlic_fast.nn import AsymmetricLoss
from mlic_fast.training.losses.registry import register_loss

# A doubted negative must also lie this far above the mean logit of its label's negatives. A label
# that most images have would otherwise lose all its negatives at the first step.
_LEAD = 2.0


@register_loss("missing_labels")
class MissingLabels(AsymmetricLoss):
    """The asymmetric loss, in which a negative with a probability above ``doubt`` is unknown."""

    def __init__(self, *, doubt: float = 0.5, gamma_neg: float = 0.0, clip: float = 0.0) -> None:
        super().__init__(gamma_pos=0.0, gamma_neg=gamma_neg, clip=clip)
        check_number("doubt", doubt, 1e-6, 1.0)
        self._cut = math.log(doubt / (1 - doubt))

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        negative, scores = targets == 0, logits.detach()
        usual = scores.where(negative, 0).sum(0) / negative.sum(0).clamp(min=1)
        doubted = negative & (scores > (usual + _LEAD).clamp(min=self._cut))
        return super().forward(logits, targets.masked_fill(doubted, UNKNOWN))
