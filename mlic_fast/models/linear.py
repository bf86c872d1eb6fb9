"""The baseline: pooling and one linear layer."""

from torch import nn

from mlic_fast.models._readout import AVERAGED, Matrix, Reading, Readout
from mlic_fast.models.base import Model, Spec
from mlic_fast.models.registry import register


@register
class Linear(Model):
    """Pools the map, and applies one linear layer.

    Args:
        pooling: ``avg``, ``max``, ``peaks`` or ``regions``. The last keeps nine vectors of an
            image, which are each channel's signed root mean square in 3 × 3 windows, scaled so that
            their mean has length 6. A logit is then their mean score plus half their highest.
        peak_share: With ``peaks``, the best patch's share of a logit. The default recipe raises it
            on DINOv2. On ResNet-50 and ConvNeXt-T a high share does harm, and a learned share does
            worse than a fixed one.
        grid: With ``peaks``, a larger map is first averaged down to this many patches a side.
        standardize: Centre the features and scale them to one size, so that one learning rate suits
            any backbone. The trainer measures both figures, and stores them with the weights.
        class_token: Add this multiple of a timm transformer's class token to every patch.
    """

    name = "linear"

    def __init__(self, spec: Spec, *, reading: Reading = AVERAGED) -> None:
        super().__init__(spec)
        self.backbone, (width,) = reading.backbone(spec)
        layer = nn.Linear(width, len(spec.labels))
        if reading.standardize:  # a random start would be noise that few examples cannot outweigh
            nn.init.zeros_(layer.weight)
        self.head = Readout(Matrix(layer.weight, layer.bias), width, reading)
