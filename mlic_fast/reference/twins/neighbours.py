"""The graph models' forms with ``neighbours``, over the dense matrix of their graph."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast.reference.twins.base import GraphTwinHead, pooled_logits


class ConvolvedTwin(GraphTwinHead):
    def forward(self, features: Tensor) -> Tensor:
        classifiers = self._mixed(10 * self.weight)
        return pooled_logits(self, features, lambda x: x @ classifiers.T + 10 * self.bias)

    def _mixed(self, own: Tensor) -> Tensor:
        return self.matrix @ own


class AttendedTwin(ConvolvedTwin):
    def _mixed(self, own: Tensor) -> Tensor:
        sources, targets = 10 * self.attention
        heads = []
        for z, source, target in zip(own.chunk(len(sources), 1), sources, targets, strict=True):
            scores = F.leaky_relu((z @ target)[:, None] + z @ source, 0.2) + self.matrix.log()
            heads.append(scores.softmax(1) @ z)
        return torch.cat(heads, 1)
