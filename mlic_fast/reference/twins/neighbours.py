"""The model for many labels, over the dense matrix of its graph."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast.reference.twins.base import GraphTwinHead


class NeighboursTwin(GraphTwinHead):
    def forward(self, x: Tensor) -> Tensor:
        own = 10 * self.weight
        classifiers = self._attended(own) if hasattr(self, "attention") else self.matrix @ own
        return x @ classifiers.T + 10 * self.bias

    def _attended(self, own: Tensor) -> Tensor:
        sources, targets = 10 * self.attention
        heads = []
        for z, source, target in zip(own.chunk(len(sources), 1), sources, targets, strict=True):
            scores = F.leaky_relu((z @ target)[:, None] + z @ source, 0.2) + self.matrix.log()
            heads.append(scores.softmax(1) @ z)
        return torch.cat(heads, 1)
