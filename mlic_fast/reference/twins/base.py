"""What the twins' heads share, and the twins of our additions to the papers' heads."""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TwinHead(nn.Module):
    """Holds a head's layers and tensors, for a subclass that computes with them in its own way."""

    options: tuple[str, ...] = ()
    """The head's plain attributes that the subclass reads."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.training = head.training
        for option in self.options:
            setattr(self, option, getattr(head, option))
        for name, layer in head.named_children():
            self.add_module(name, layer)
        for name, parameter in head.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        for name, buffer in head.named_buffers(recurse=False):
            if name in head.state_dict():
                self.register_buffer(name, buffer)

    def __getattr__(self, name: str) -> Any:  # only to tell mypy that any attribute may exist
        return super().__getattr__(name)


class GraphTwinHead(TwinHead):
    """Also holds the label graph as the dense ``matrix`` [C, C]."""

    def __init__(self, head: Any) -> None:
        super().__init__(head)
        _densify(self)
        self.register_load_state_dict_post_hook(_densify)


def _densify(head: GraphTwinHead, _incompatible_keys: object = None) -> None:
    matrix = head.adjacency.graph.to_dense().to(next(head.parameters()).dtype)
    head.register_buffer("matrix", matrix, persistent=False)


def _global_pool(features: Tensor, pooling: str) -> Tensor:
    """A map [B, D, h, w] or tokens [B, P, D] to [B, D]. Vectors are returned as they are."""
    if features.ndim == 2:
        return features
    if features.ndim == 3:
        features = features.mT[..., None]
    pool = F.adaptive_max_pool2d if pooling == "max" else F.adaptive_avg_pool2d
    return pool(features, 1).flatten(1)


class ReadoutTwin(TwinHead):
    """The classifier's scores of the pooled image, or of each region or patch."""

    options = ("pooling", "grid", "peak_share")

    def forward(self, features: Tensor) -> Tensor:
        if self.pooling in ("avg", "max") or features.ndim == 2:
            return self.wrapped(standardized(self, _global_pool(features, self.pooling)))
        peaks = self.pooling == "peaks"
        if features.ndim == 4:
            features = _patches(features, self.grid) if peaks else _regions(features)
        return _merged(self, self.wrapped(standardized(self, features)), peaks=peaks)


class ShortcutTwin(TwinHead):
    options = ("peak_share",)

    def forward(self, features: Any) -> Tensor:
        last = features if isinstance(features, Tensor) else features[-1]
        peaks = hasattr(self, "standardizer")
        parts = standardized(self, _patches(last, None) if peaks else _regions(last))
        return self.wrapped(features) + 10 * _merged(self, parts @ self.shortcut.T, peaks=peaks)


class PackedTwin(TwinHead):
    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.wrapped(maps)


def _merged(head: TwinHead, logits: Tensor, *, peaks: bool) -> Tensor:
    mean, peak = logits.mean(1), logits.max(1).values
    return mean + head.peak_share * (peak - mean) if peaks else mean + 0.5 * peak


def standardized(head: TwinHead, x: Tensor) -> Tensor:
    if not hasattr(head, "standardizer"):
        return x
    return head.standardizer.gain * (x - head.standardizer.centre)


def _window_means(features: Tensor, grid: int) -> Tensor:
    """[B, D, h, w] to [B, windows, D], for at most ``grid`` equal windows a side."""

    def spans(side: int) -> list[slice]:
        count = min(grid, side)
        step = side // count
        return [slice(i * step, side - (count - 1 - i) * step) for i in range(count)]

    windows = product(*map(spans, features.shape[2:]))
    return torch.stack([features[:, :, rows, columns].mean((2, 3)) for rows, columns in windows], 1)


def _patches(features: Tensor, grid: int | None) -> Tensor:
    return features.flatten(2).mT if grid is None else _window_means(features, grid)


def _regions(features: Tensor) -> Tensor:
    squares = _window_means(features * features.abs(), 3)
    regions = squares / (squares.abs() + 1e-6).sqrt()
    return 6 * regions / (regions.mean(1).square().sum(1) + 1e-6).sqrt()[:, None, None]
