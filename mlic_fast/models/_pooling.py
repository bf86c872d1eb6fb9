"""From a feature map [B, D, h, w] to one vector of each image, or one of each of its regions."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

POOLINGS = ("avg", "max", "regions")

# Chosen on VOC 2007 val, behind a frozen ResNet-50. Stored runs depend on them.
_GRID = 3
_LENGTH = 6.0  # that of the backbone's own averages, so that one learning rate suits both
_PEAK_WEIGHT = 0.5
_SHORTCUT_GAIN = 10.0  # a linear classifier wants ten times the learning rate of a deep head


class _Scale(threading.local):
    def __init__(self) -> None:
        self.held = False


_scale = _Scale()


@contextmanager
def holding_scale() -> Iterator[None]:
    """Treat the regions' scale factor as a constant, to ask which features speak for a label.

    With it free, a logit ignores the features' size, and so their contributions add up to 0.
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


def pool(feature_map: Tensor, pooling: str) -> Tensor:
    """[B, D], or [B, regions, D]."""
    if pooling == "avg":
        return feature_map.mean((2, 3))
    if pooling == "max":
        return F.max_pool2d(feature_map, feature_map.shape[2:]).flatten(1)
    x = feature_map.to(torch.promote_types(feature_map.dtype, torch.float32))
    # A root mean square that keeps the sign, which matters where no ReLU ends the backbone.
    squares = F.avg_pool2d(x * x.abs(), *grid_windows(x, _GRID)).flatten(2).transpose(1, 2)
    regions = squares * (squares.abs() + 1e-6).rsqrt()
    length = (regions.mean(1, keepdim=True).square().sum(2, keepdim=True) + 1e-6).sqrt()
    scale = _LENGTH / (length.detach() if _scale.held else length)
    return (regions * scale).to(feature_map.dtype)


def merge_regions(logits: Tensor) -> Tensor:
    """[B, regions, C] to [B, C]. The peak lets a small object count, which a mean would dilute."""
    return logits.mean(1) + _PEAK_WEIGHT * logits.amax(1)


def shortcut_logits(feature_map: Tensor, weight: Tensor) -> Tensor:
    """A linear classifier [C, D] of the regions, to add to a deep head's logits."""
    return _SHORTCUT_GAIN * merge_regions(F.linear(pool(feature_map, "regions"), weight))
