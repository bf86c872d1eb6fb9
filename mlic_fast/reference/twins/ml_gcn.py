"""ML-GCN: H ← h(Â·H·W) from the label vectors on, and logits = x·Hᵀ."""

import torch.nn.functional as F
from torch import Tensor

from mlic_fast.reference.twins.base import GraphTwinHead, TwinHead


class MLGCNTwin(GraphTwinHead):
    def forward(self, x: Tensor) -> Tensor:
        nodes = self.embeddings
        for depth, layer in enumerate(self.layers):
            if depth:
                nodes = F.leaky_relu(nodes, 0.2)
            nodes = self.matrix @ (nodes @ layer.weight.T)
        return x @ nodes.T


class ResidualTwin(TwinHead):
    def forward(self, x: Tensor) -> Tensor:
        logits = self.wrapped(x)
        if hasattr(self, "weight"):
            logits = 30 * x @ self.weight.T + 0.3 * logits
        return logits + 30 * self.bias
