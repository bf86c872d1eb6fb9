"""The baseline: pooling and one linear layer."""

from torch import nn

from mlic_fast.models._affine import LinearHead, Reading
from mlic_fast.models._pooling import PEAK_SHARE
from mlic_fast.models.backbones import create_backbone
from mlic_fast.models.base import Model, Spec
from mlic_fast.models.registry import register


@register
class Linear(Model):
    name = "linear"

    def __init__(
        self,
        spec: Spec,
        *,
        pooling: str = "avg",
        standardize: bool = False,
        grid: int | None = None,
        peak_share: float = PEAK_SHARE,
        class_token: float = 0.0,
    ) -> None:
        super().__init__(spec)
        reading = Reading(standardize, grid, peak_share).checked(pooling)
        self.backbone, (channels,) = create_backbone(
            spec.backbone, spec.pretrained, class_token=class_token
        )
        layer = nn.Linear(channels, len(spec.labels))
        if standardize:  # a random start would be noise that few examples cannot outweigh
            nn.init.zeros_(layer.weight)
        self.head = LinearHead(pooling, layer.weight, layer.bias, reading)
