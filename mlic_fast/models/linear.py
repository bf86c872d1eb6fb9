"""The baseline: global pooling and one linear layer."""

from torch import nn

from mlic_fast._checks import check_choice
from mlic_fast.models._pooling import POOLINGS
from mlic_fast.models.backbones import create_backbone
from mlic_fast.models.base import LinearHead, Model, Spec
from mlic_fast.models.registry import register


@register
class Linear(Model):
    name = "linear"

    def __init__(self, spec: Spec, *, pooling: str = "avg") -> None:
        super().__init__(spec)
        check_choice("pooling", pooling, POOLINGS)
        self.backbone, (channels,) = create_backbone(spec.backbone, spec.pretrained)
        layer = nn.Linear(channels, len(spec.labels))
        self.head = LinearHead(pooling, layer.weight, layer.bias)
