"""MLCNN-IF: a small convolutional network, and a classifier over products of its features.

Wang and Zhu's CNN with interaction features.
"""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast.models._readout import Affine, Classifier, Reading, Readout
from mlic_fast.models.backbones import create_backbone
from mlic_fast.models.base import Flag, Model, Size, Spec
from mlic_fast.models.registry import register
from mlic_fast.nn import InteractionLinear

STAGES = ((32,), (64, 64), (128, 128))
"""The channels of each block, by stage."""
STAGE_COUNTS = {1: 1, 3: 2, 5: 3}


def _network(stages: int, first_pool: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    channels = 3
    for stage, widths in enumerate(STAGES[:stages]):
        if stage:
            layers += [nn.MaxPool2d(first_pool if stage == 1 else 2), nn.Dropout(0.25)]
        for width in widths:
            convolution = nn.Conv2d(channels, width, 3, padding=1)
            layers += [convolution, nn.ReLU(inplace=True), nn.BatchNorm2d(width)]
            channels = width
    return nn.Sequential(*layers)


class Interactions(Classifier):
    """logits = fc(dropout(ReLU(W·[x, x_i·x_j for i ≤ j] + b))), for an image's maxima x.

    With ``batch_norm``, that comes between the ReLU and the dropout, as in the network's blocks.
    """

    form = "mlcnn_if"
    is_affine = False

    def __init__(
        self,
        labels: int,
        channels: int,
        hidden: int,
        interactions: bool,
        normalize: bool,
        batch_norm: bool,
    ) -> None:
        super().__init__()
        self.interactions, self.normalize = interactions, normalize
        self.hidden = (InteractionLinear if interactions else nn.Linear)(channels, hidden)
        self.norm = nn.BatchNorm1d(hidden) if batch_norm else nn.Identity()
        self.dropout = nn.Dropout(0.5)
        self.classifier = nn.Linear(hidden, labels)

    def forward(self, x: Tensor) -> Tensor:
        if self.normalize:
            # Maxima are all large and positive, and so are their thousands of products. One step of
            # Adam then moves a hidden unit so far that most never fire again.
            x = F.layer_norm(x, x.shape[-1:])
        # h = ReLU(W·[x, x_i·x_j for i ≤ j] + b). The fused layer never stores the products.
        h = self.hidden(x).relu()
        return self.classifier(self.dropout(self.norm(h)))  # logits = fc(h)

    def start_biases(self, values: Tensor) -> None:
        self.classifier.bias.copy_(values)

    def matrix(self) -> Affine:
        return self.classifier.weight, self.classifier.bias


@register
class MLCNNIF(Model):
    """Its own network of 8.9 M parameters, which takes no backbone and cannot be frozen.

    Args:
        interactions: ``False`` puts a plain linear layer in their place.
        blocks: 1, 3 or 5, which are the first one, two or three stages.
        hidden: The width of the hidden layer. On D precomputed features it has about hidden · D² /
            2 weights.
        normalize: Give each image's maxima mean 0 and variance 1. This is ours, and the default
            recipe sets it.
        first_pool, batch_norm: The side of the first max pooling, and a batch norm after the hidden
            layer. ``--recipe paper`` takes those of Keras's SmallerVGGNet, which fits the paper's
            text.

    Departures:
        Widths: The text has none. These give the paper's ratios of size to VGG16 and GoogLeNet.
        Output: It is a sigmoid and not the paper's softmax, as an image has several labels.
    """

    name = "mlcnn_if"
    default_backbone = ""

    def __init__(
        self,
        spec: Spec,
        *,
        interactions: Flag = True,
        blocks: int = 5,
        hidden: Size = 1024,
        normalize: Flag = False,
        first_pool: Size = 2,
        batch_norm: Flag = False,
    ) -> None:
        super().__init__(spec)
        if type(blocks) is not int or blocks not in STAGE_COUNTS:
            raise ValueError(f"blocks must be one of 1, 3, 5; got {blocks!r}")
        if spec.backbone:  # precomputed features take the place of the network
            self.backbone, (channels,) = create_backbone(spec.backbone, spec.pretrained)
        else:
            stages = STAGE_COUNTS[blocks]
            self.min_image_size = (1, first_pool, 2 * first_pool)[stages - 1]
            self.backbone, channels = _network(stages, first_pool), STAGES[stages - 1][-1]
        classifier = Interactions(
            len(spec.labels), channels, hidden, interactions, normalize, batch_norm
        )
        self.head = Readout(classifier, channels, Reading("max"))

    @classmethod
    def _maps_read(cls, options: Mapping[str, Any]) -> str:
        return f"block {options['blocks']}"

    @staticmethod
    def run_backbone(backbone: nn.Module, images: Tensor) -> Tensor:
        return backbone(images)

    @property
    def data_config(self) -> dict[str, Any]:
        return {"mean": [0.5] * 3, "std": [0.5] * 3, "interpolation": "bilinear", "image_size": 96}
