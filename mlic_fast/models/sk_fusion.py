"""SK fusion: three stages of the backbone, pooled to three sizes and fused by channel attention.

She, Che and Dong's image annotation by feature fusion and cost-sensitive learning.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast._checks import check_count, check_number
from mlic_fast.models import backbones
from mlic_fast.models._pooling import PEAK_SHARE, grid_windows
from mlic_fast.models._precomputed import Precomputed
from mlic_fast.models._shortcut import ShortcutHead, check_shortcut
from mlic_fast.models.base import Features, Model, Spec, hidden_widths
from mlic_fast.models.registry import register

TAPS = 3
GRIDS = (1, 2, 4)


def grid_max_pool(feature_map: Tensor, grid: int) -> Tensor:
    """[B, D, h, w] to [B, D, grid, grid], with the paper's windows: one size and one stride."""
    return F.max_pool2d(feature_map, *grid_windows(feature_map, grid))


class SelectiveFusion(nn.Module):
    """[B, taps, D, g, g] to [B, D, g, g]: each channel is its own weighted mean of the taps."""

    def __init__(self, width: int, reduction_dim: int) -> None:
        super().__init__()
        self.reduce = nn.Linear(width, reduction_dim)
        self.select = nn.Linear(reduction_dim, TAPS * width)  # the taps' layers, side by side

    def forward(self, taps: Tensor) -> Tensor:
        summary = self.reduce(taps.sum(1).mean((2, 3))).relu()
        shares = self.select(summary).unflatten(1, (TAPS, -1)).softmax(1)
        return (shares[..., None, None] * taps).sum(1)


class FusionHead(ShortcutHead):
    form = "sk_fusion"

    def __init__(
        self,
        labels: int,
        channels: Sequence[int],
        *,
        width: int,
        reduction_dim: int,
        hidden: Sequence[int],
        dropout: float,
        shortcut: bool,
        pooling: str = "regions",
        peak_share: float = PEAK_SHARE,
    ) -> None:
        super().__init__(labels, channels[-1], shortcut, pooling, peak_share)
        self.channels = list(channels)
        self._sides: dict[tuple[int, ...], list[int]] = {}
        self.projections = nn.ModuleList(nn.Conv2d(count, width, 1) for count in channels)
        self.fusions = nn.ModuleList(SelectiveFusion(width, reduction_dim) for _ in GRIDS)
        # A unit vector's entries are about width^-½, too small for the layers that follow.
        self.scales = nn.Parameter(torch.full((len(GRIDS),), math.sqrt(width)))
        widths = [width * sum(grid**2 for grid in GRIDS), *hidden]
        self.hidden = nn.Sequential()
        for sizes in pairwise(widths):
            self.hidden.extend([nn.Linear(*sizes), nn.ReLU(), nn.Dropout(dropout)])
        self.classifier = nn.Linear(widths[-1], labels)

    @property
    def signature(self) -> str:
        return "taps in rows"

    def forward(self, features: Features) -> Tensor:
        maps = self._maps(features)
        return self._with_shortcut(self.classifier(self.embed(maps)), maps)

    def summarized(self, cached: Features) -> Tensor:
        return self._maps(cached)[-1]

    def start_biases(self, values: Tensor, *, pooled: bool = False) -> None:
        self.classifier.bias.copy_(values)

    def embed(self, features: Features) -> Tensor:
        maps = self._maps(features)
        taps = [_unit(project(tap)) for project, tap in zip(self.projections, maps, strict=True)]
        parts = []
        for index, (grid, fuse) in enumerate(zip(GRIDS, self.fusions, strict=True)):
            fused = fuse(torch.stack([grid_max_pool(tap, grid) for tap in taps], dim=1))
            parts.append(self.scales[index] * fused.flatten(1))
        return self.hidden(torch.cat(parts, dim=1))

    def classifiers(self) -> Tensor:
        return self.classifier.weight

    def adapt(self, features: Tensor) -> Tensor:
        if min(features.shape[2:]) < max(GRIDS):
            raise ValueError(f"each map must be at least 4 × 4, got {list(features.shape)}")
        return features

    def compact(self, features: Features) -> Tensor:
        """The height and width of each tap, then their values, folded into [B, rows, n].

        There are as many rows as the first tap has, so that this shape differs for each set of
        sides. `_maps` can then look the sides up, as reading them would wait for a GPU.
        """
        first = features[0]
        sides = [side for tap in features for side in tap.shape[2:]]
        parts = [first.new_full((len(first), 1), side, dtype=torch.float32) for side in sides]
        parts += [tap.permute(0, 2, 3, 1).flatten(1) for tap in features]
        padding = first.new_zeros(len(first), -sum(part.shape[1] for part in parts) % sides[0])
        packed = torch.cat([*parts, padding], dim=1).unflatten(1, (sides[0], -1))
        self._sides[tuple(packed.shape[1:])] = sides
        return packed

    def _maps(self, packed: Features) -> list[Tensor]:
        """Undo `compact`, if it was applied."""
        if not isinstance(packed, Tensor):
            return packed
        key, values = tuple(packed.shape[1:]), packed.flatten(1)
        # The sides are read only for a size that this head has not seen, and for the flat [B, n]
        # of earlier releases, whose shape does not tell them.
        if key not in self._sides or packed.ndim == 2:
            self._sides[key] = values[0, : 2 * TAPS].int().tolist()
        sides = self._sides[key]
        shapes = list(zip(sides[::2], sides[1::2], self.channels, strict=True))
        sizes = [math.prod(shape) for shape in shapes]
        rows = values.narrow(1, 2 * TAPS, sum(sizes)).split(sizes, dim=1)
        return [
            row.unflatten(1, shape).permute(0, 3, 1, 2)
            for row, shape in zip(rows, shapes, strict=True)
        ]


def _unit(tap: Tensor) -> Tensor:
    """L2 normalisation over channels, in float32, as its epsilon would round to 0 in float16."""
    return F.normalize(tap.to(torch.promote_types(tap.dtype, torch.float32))).to(tap.dtype)


def _smallest_image(backbone: nn.Module) -> int:
    """The least side at which every tap fills the finest grid. Padding makes it vary by family."""

    def fits(size: int) -> bool:
        try:
            maps = backbones.trial_maps(backbone, size)[-TAPS:]
        except backbones.SIZE_ERRORS:
            return False
        return all(min(tap.shape[2:]) >= max(GRIDS) for tap in maps)

    enough = backbones.data_config(backbone)["image_size"]
    while not fits(enough):  # a backbone's own size may be too small for this head
        enough *= 2
        if enough > 1024:
            raise ValueError(f"sk_fusion needs {TAPS} maps of at least 4 × 4 from its backbone")
    return bisect_left(range(enough), True, lo=1, key=fits)


@register
class SKFusion(Model):
    name = "sk_fusion"
    default_backbone = "vgg16"

    def __init__(
        self,
        spec: Spec,
        *,
        reduction_dim: int = 32,
        width: int = 512,
        hidden: int | Sequence[int] = (4096, 4096),
        dropout: float = 0.5,
        shortcut: bool = False,
        pooling: str = "regions",
        peak_share: float = PEAK_SHARE,
    ) -> None:
        super().__init__(spec)
        check_shortcut(shortcut, pooling, peak_share)
        check_count("reduction_dim", reduction_dim, 1)
        check_count("width", width, 1)
        check_number("dropout", dropout, 0.0, 1.0)
        widths = hidden_widths(hidden)
        # timm counts VGG's fifth pooling as a stage of its own, which the paper leaves out.
        is_vgg = backbones.architecture(spec.backbone).startswith("vgg")
        stages = (2, 3, 4) if is_vgg else (-3, -2, -1)
        self.backbone, channels = backbones.create_backbone(spec.backbone, spec.pretrained, stages)
        if not isinstance(self.backbone, Precomputed):
            self.min_image_size = _smallest_image(self.backbone)
        self.head = FusionHead(
            len(spec.labels),
            channels,
            width=width,
            reduction_dim=reduction_dim,
            hidden=widths,
            dropout=dropout,
            shortcut=shortcut,
            pooling=pooling,
            peak_share=peak_share,
        )

    @staticmethod
    def run_backbone(backbone: nn.Module, images: Tensor) -> list[Tensor]:
        return backbones.feature_maps(backbone, images)[-TAPS:]
