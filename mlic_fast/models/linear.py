"""The baseline: pooling and one linear layer."""

from torch import nn

from mlic_fast.models._readout import AVERAGED, Matrix, Reading, Readout
from mlic_fast.models.base import Model, Spec
from mlic_fast.models.registry import register


@register
class Linear(Model):
    name = "linear"

    def __init__(self, spec: Spec, *, reading: Reading = AVERAGED) -> None:
        super().__init__(spec)
        self.backbone, (width,) = reading.backbone(spec)
        layer = nn.Linear(width, len(spec.labels))
        if reading.standardize:  # a random start would be noise that few examples cannot outweigh
            nn.init.zeros_(layer.weight)
        self.head = Readout(Matrix(layer.weight, layer.bias), width, reading)
