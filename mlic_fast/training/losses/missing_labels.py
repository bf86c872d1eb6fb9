"""A loss for data in which an absent label may still be true."""

import torch
from torch import Tensor

from mlic_fast._checks import check_number
from mlic_fast.nn import AsymmetricLoss
from mlic_fast.training.losses.registry import register_loss


@register_loss("missing_labels")
class MissingLabels(AsymmetricLoss):
    """The asymmetric loss of the chance that a label is both true and tagged.

    Suppose that an image's k tags are a random choice among its true labels, and that the model
    expects m true labels among the others that have no tag. One more true label is then tagged
    with a chance of k / (k + m + 1). So an absent tag says less in a crowded image.

    Args:
        least_tagged: The lowest value of that chance. Without it, a model could explain any
            absent tag by expecting ever more labels.
    """

    def __init__(
        self, *, least_tagged: float = 0.2, gamma_neg: float = 0.0, clip: float = 0.0
    ) -> None:
        super().__init__(gamma_pos=0.0, gamma_neg=gamma_neg, clip=clip)
        check_number("least_tagged", least_tagged, 1e-6, 1.0)
        self.least_tagged = least_tagged

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        untagged = logits.detach().sigmoid() * (targets == 0)
        # An image without tags counts as one with a single tag, so that it still teaches.
        tags = (targets > 0).sum(-1, keepdim=True).clamp(min=1)
        others = untagged.sum(-1, keepdim=True) - untagged
        chance = (tags / (tags + 1 + others)).clamp(min=self.least_tagged)
        # This is the logit of chance · sigmoid(logits).
        tagged = chance.log() - torch.logaddexp(-logits, (-chance).log1p())
        return super().forward(tagged, targets)
