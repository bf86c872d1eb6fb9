"""SK fusion, by the numbered equations of its paper."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast.reference.twins.base import TwinHead


class SKFusionTwin(TwinHead):
    options = ("fusion",)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        if not self.fusion:
            return self.classifier(self.hidden(_pool(features[-1], 7).flatten(1)))
        taps = [project(tap) for project, tap in zip(self.projections, features, strict=True)]
        taps = [tap / tap.norm(dim=1, keepdim=True).clamp(min=1e-12) for tap in taps]
        parts = []
        for size, fusion, scale in zip((1, 2, 4), self.fusions, self.scales, strict=True):
            f1, f2, f3 = (_pool(tap, size) for tap in taps)
            s = (f1 + f2 + f3).mean((2, 3))  # (12)
            z = F.relu(fusion.reduce(s))  # (13)
            layers = zip(fusion.select.weight.chunk(3), fusion.select.bias.chunk(3), strict=True)
            scores = torch.stack([F.linear(z, weight, bias) for weight, bias in layers])
            a, b, e = scores.softmax(0)[..., None, None]  # (14)
            parts.append(scale * (a * f1 + b * f2 + e * f3).flatten(1))  # (15)
        return self.classifier(self.hidden(torch.cat(parts, dim=1)))


def _pool(tap: Tensor, size: int) -> Tensor:
    for dim in (2, 3):
        stride = tap.shape[dim] // size  # (10)
        tap = tap.unfold(dim, tap.shape[dim] - (size - 1) * stride, stride)  # (11)
    return tap.flatten(4).max(4).values
