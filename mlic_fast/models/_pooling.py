"""From a feature map [B, D, h, w] to one vector of each image, or to its regions or patches."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast._autocast import under_autocast, without_autocast
from mlic_fast.models._summary import as_tokens
from mlic_fast.ops import peak_scores

POOLINGS = ("avg", "max", "regions", "peaks")

# Chosen on VOC 2007 val, behind a frozen ResNet-50. Stored runs depend on them.
_GRID = 3
_LENGTH = 6.0  # a backbone's averaged features are about this long, so one learning rate suits both
_PEAK_WEIGHT = 0.5

PEAK_SHARE = 0.2
"""The default of the option ``peak_share``. It suits convolutional backbones."""


class _Scale(threading.local):
    def __init__(self) -> None:
        self.held = False


_scale = _Scale()


@contextmanager
def holding_scale() -> Iterator[None]:
    """Let no gradient pass through the factor that scales the regions. Heat maps need this.

    That factor makes a logit independent of the features' overall size. With its gradient, the
    contributions of all features to the logit would add up to 0.
    """
    previous, _scale.held = _scale.held, True
    try:
        yield
    finally:
        _scale.held = previous


def grid_windows(feature_map: Tensor, grid: int) -> tuple[list[int], list[int]]:
    """The kernel and stride of ``grid`` equal windows a side, which overlap if they must."""
    sides = [(side, min(grid, side)) for side in feature_map.shape[2:]]
    stride = [side // count for side, count in sides]
    return [side - (count - 1) * (side // count) for side, count in sides], stride


def coarsened(feature_map: Tensor, grid: int | None) -> Tensor:
    """A map averaged down to at most ``grid`` patches a side. Anything else stays as it is."""
    if grid is None or feature_map.ndim != 4 or max(feature_map.shape[2:]) <= grid:
        return feature_map
    return F.avg_pool2d(feature_map, *grid_windows(feature_map, grid))


def pool(feature_map: Tensor, pooling: str) -> Tensor:
    """A map, tokens [B, P, D] or vectors [B, D] to [B, D], or to [B, regions, D].

    Tokens are regions as they are, and vectors are pooled already. ``peaks`` needs every patch.
    """
    if pooling == "peaks":
        return feature_map
    if feature_map.ndim == 3 and pooling != "regions":
        return feature_map.mean(1) if pooling == "avg" else feature_map.amax(1)
    if feature_map.ndim != 4:
        return feature_map
    if pooling == "avg":
        return feature_map.mean((2, 3))
    if pooling == "max":
        return F.max_pool2d(feature_map, feature_map.shape[2:]).flatten(1)
    x = feature_map.to(torch.promote_types(feature_map.dtype, torch.float32))
    # This root mean square keeps the sign, as a backbone without a last ReLU gives negative values.
    squares = F.avg_pool2d(x * x.abs(), *grid_windows(x, _GRID)).flatten(2).transpose(1, 2)
    regions = squares * (squares.abs() + 1e-6).rsqrt()
    length = (regions.mean(1, keepdim=True).square().sum(2, keepdim=True) + 1e-6).sqrt()
    scale = _LENGTH / (length.detach() if _scale.held else length)
    return (regions * scale).to(feature_map.dtype)


def merge_regions(logits: Tensor) -> Tensor:
    """[B, regions, C] to [B, C]. The peak lets a small object count, which a mean would dilute."""
    return logits.mean(1) + _PEAK_WEIGHT * logits.amax(1)


def merged_bias(pooling: str) -> float:
    """How many times a classifier's bias counts in the logit of a map."""
    return 1 + _PEAK_WEIGHT if pooling == "regions" else 1.0


def peak_logits(features: Tensor, weight: Tensor, bias: Tensor | None, share: float) -> Tensor:
    """A linear classifier's highest score over the patches, in a weighted mean with its mean score.

    No tensor [B, P, C] is formed. Mixed precision is not followed: the bias holds the features'
    centre, so it cancels most of each score and would leave the rounding of the whole.
    """
    patches = as_tokens(features).contiguous()
    if under_autocast(weight):
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
    with without_autocast(weight):
        mean = F.linear(_mean_patch(patches).to(weight.dtype), weight)
        logits = (1 - share) * mean + share * peak_scores(patches, weight)
    return logits if bias is None else logits + bias


def _mean_patch(patches: Tensor) -> Tensor:
    """On a CPU, ``mean`` first copies 16-bit numbers to float32, which outlasts all the scoring."""
    if not patches.is_cpu or patches.element_size() > 2:
        return patches.mean(1)
    return F.avg_pool2d(patches[:, None].permute(0, 3, 1, 2), (1, patches.shape[1])).flatten(1)


def peak_places(feature_map: Tensor, weight: Tensor, grid: int | None) -> Tensor:
    """The centre of each label's best patch, [B, C, 2], as x and y from 0 to 1."""
    coarse = coarsened(feature_map, grid)
    _, index = peak_scores(as_tokens(coarse), weight, return_indices=True)
    sides, width = feature_map.shape[2:], coarse.shape[3]
    kernel, stride = grid_windows(feature_map, grid or max(sides))
    steps = index // width, index % width
    y, x = ((steps[axis] * stride[axis] + kernel[axis] / 2) / sides[axis] for axis in (0, 1))
    return torch.stack([x, y], dim=2)
