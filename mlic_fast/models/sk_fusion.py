"""SK fusion: three stages of the backbone, pooled to three sizes and fused by channel attention.

She, Che and Dong's image annotation by feature fusion and cost-sensitive learning.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast.models import backbones
from mlic_fast.models._pooling import grid_windows
from mlic_fast.models._precomputed import Precomputed
from mlic_fast.models._wrappers import NO_SHORTCUT, Packed, ShortcutOptions
from mlic_fast.models.base import Dropout, Features, Flag, Head, Model, Size, Spec, hidden_widths
from mlic_fast.models.registry import register

TAPS = 3
GRIDS = (1, 2, 4)
PLAIN_GRID = 7
"""The side of the map that VGG16's own classifier reads."""


def grid_max_pool(feature_map: Tensor, grid: int) -> Tensor:
    """[B, D, h, w] to [B, D, grid, grid], with the paper's windows: one size and one stride."""
    return F.max_pool2d(feature_map, *grid_windows(feature_map, grid))


class FusionHead(Head):
    """Without ``fusion`` it is the paper's baseline, VGG16's own classifier over the last map."""

    form = "sk_fusion"

    def __init__(
        self,
        labels: int,
        channels: Sequence[int],
        width: int,
        reduction_dim: int,
        hidden: Sequence[int],
        dropout: float,
        fusion: bool,
    ) -> None:
        super().__init__()
        self.fusion = fusion
        if fusion:
            self._add_fusion(channels, width, reduction_dim)
        flat = width * sum(grid**2 for grid in GRIDS) if fusion else channels[-1] * PLAIN_GRID**2
        widths = [flat, *hidden]
        self.hidden = nn.Sequential()
        for sizes in pairwise(widths):
            self.hidden.extend([nn.Linear(*sizes), nn.ReLU(), nn.Dropout(dropout)])
        self.classifier = nn.Linear(widths[-1], labels)

    def _add_fusion(self, channels: Sequence[int], width: int, reduction_dim: int) -> None:
        self.projections = nn.ModuleList(nn.Conv2d(count, width, 1) for count in channels)
        self.fusions: Any = nn.ModuleList(nn.Module() for _ in GRIDS)
        for fusion in self.fusions:
            fusion.reduce = nn.Linear(width, reduction_dim)
            fusion.select = nn.Linear(reduction_dim, TAPS * width)  # the taps' layers, side by side
        # A unit vector's entries are about width^-½, too small for the layers that follow.
        self.scales = nn.Parameter(torch.full((len(GRIDS),), math.sqrt(width)))

    def forward(self, maps: Sequence[Tensor], *, embed: bool = False) -> Tensor:
        """The logits [B, C] of three maps or, with ``embed``, the last hidden layer.

        The numbers are the paper's equations.
        """
        if not self.fusion:
            hidden = self.hidden(grid_max_pool(maps[-1], PLAIN_GRID).flatten(1))
            return hidden if embed else self.classifier(hidden)
        taps = [_unit(project(tap)) for project, tap in zip(self.projections, maps, strict=True)]
        parts = []
        for index, (grid, fusion) in enumerate(zip(GRIDS, self.fusions, strict=True)):
            f = torch.stack([grid_max_pool(tap, grid) for tap in taps], dim=1)  # (10), (11)
            z = fusion.reduce(f.sum(1).mean((2, 3))).relu()  # (12), (13)
            shares = fusion.select(z).unflatten(1, (TAPS, -1)).softmax(1)  # (14)
            fused = (shares[..., None, None] * f).sum(1)  # (15)
            parts.append(self.scales[index] * fused.flatten(1))
        hidden = self.hidden(torch.cat(parts, dim=1))
        return hidden if embed else self.classifier(hidden)

    def embed(self, features: Features) -> Tensor:
        return self.forward(features, embed=True)

    def summarized(self, cached: Features) -> Tensor:
        return cached[-1]

    def start_biases(self, values: Tensor, *, pooled: bool = False) -> None:
        self.classifier.bias.copy_(values)

    def classifiers(self) -> Tensor:
        return self.classifier.weight

    def adapt(self, features: Tensor) -> Tensor:
        if min(features.shape[2:]) < (side := _least_side(self.fusion)):
            raise ValueError(
                f"each map must be at least {side} × {side}, got {list(features.shape)}"
            )
        return features


def _least_side(fusion: bool) -> int:
    return max(GRIDS) if fusion else PLAIN_GRID


def _unit(tap: Tensor) -> Tensor:
    """L2 normalisation over channels, in float32, as its epsilon would round to 0 in float16."""
    return F.normalize(tap.to(torch.promote_types(tap.dtype, torch.float32))).to(tap.dtype)


def _smallest_image(backbone: nn.Module, side: int) -> int:
    """The least side at which every tap has this ``side``. Padding makes it vary by family."""

    def fits(size: int) -> bool:
        try:
            maps = backbones.trial_maps(backbone, size)[-TAPS:]
        except backbones.SIZE_ERRORS:
            return False
        return all(min(tap.shape[2:]) >= side for tap in maps)

    enough = backbones.data_config(backbone)["image_size"]
    while not fits(enough):  # a backbone's own size may be too small for this head
        enough *= 2
        if enough > 1024:
            raise ValueError(
                f"sk_fusion needs {TAPS} maps of at least {side} × {side} from its backbone"
            )
    return bisect_left(range(enough), True, lo=1, key=fits)


@register
class SKFusion(Model):
    """Each tap must be 4 × 4 or more, so images need 64 px on VGG16 and 97 px on a ResNet. A frozen
    run keeps all three taps, which at 224 px take 5.2 MB an image on VGG16 and 1.2 MB on DINOv2-S.

    Args:
        reduction_dim: The width of z. The paper also tries 64 and 128.
        width: The channels of the 1 × 1 convolutions.
        hidden, dropout: The hidden layers, and the dropout after each, which are VGG16's.
        fusion: ``False`` is the paper's baseline, in which the last tap goes to the hidden layers
            at 7 × 7.
        shortcut, pooling, peak_share: As in ``dfa``.

    Departures:
        Taps: The text names none. VGG16's conv3_3, conv4_3 and conv5_3, 512 wide, give the paper's
            77 M parameters. Other backbones give their last three stages.
        Fusion: Each size has layers and a factor of its own. A factor starts at √width, which
            undoes the L2 normalisation.
    """

    name = "sk_fusion"
    default_backbone = "vgg16"

    def __init__(
        self,
        spec: Spec,
        *,
        reduction_dim: Size = 32,
        width: Size = 512,
        hidden: int | Sequence[int] = (4096, 4096),
        dropout: Dropout = 0.5,
        fusion: Flag = True,
        shortcut: ShortcutOptions = NO_SHORTCUT,
    ) -> None:
        super().__init__(spec)
        widths = hidden_widths(hidden)
        # timm counts VGG's fifth pooling as a stage of its own, which the paper leaves out.
        is_vgg = backbones.architecture(spec.backbone).startswith("vgg")
        stages = (2, 3, 4) if is_vgg else (-3, -2, -1)
        self.backbone, channels = backbones.create_backbone(spec.backbone, spec.pretrained, stages)
        if not isinstance(self.backbone, Precomputed):
            self.min_image_size = _smallest_image(self.backbone, _least_side(fusion))
        head = FusionHead(len(spec.labels), channels, width, reduction_dim, widths, dropout, fusion)
        self.head = Packed(shortcut.around(head, len(spec.labels), channels[-1]), channels)

    @classmethod
    def _maps_read(cls, options: Mapping[str, Any]) -> str:
        return f"{TAPS} taps"

    @staticmethod
    def run_backbone(backbone: nn.Module, images: Tensor) -> list[Tensor]:
        return backbones.feature_maps(backbone, images)[-TAPS:]
