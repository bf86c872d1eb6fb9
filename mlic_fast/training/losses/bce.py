"""Binary cross-entropy, which one of the papers calls the soft margin loss."""

from mlic_fast.nn import AsymmetricLoss
from mlic_fast.training.losses.registry import register_loss


@register_loss("bce")
@register_loss("soft_margin")
class BinaryCrossEntropy(AsymmetricLoss):
    def __init__(self) -> None:
        super().__init__(gamma_pos=0.0, gamma_neg=0.0, clip=0.0, reduction="mean")


@register_loss("summed_bce")
class SummedCrossEntropy(AsymmetricLoss):
    """The sum over an image's labels, as ML-GCN's paper writes it. SGD's rate depends on that."""

    def __init__(self) -> None:
        super().__init__(gamma_pos=0.0, gamma_neg=0.0, clip=0.0, reduction="batchmean")
