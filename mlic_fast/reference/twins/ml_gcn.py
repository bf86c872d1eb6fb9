"""ML-GCN: H ← h(Â·H·W) from the label vectors on, and logits = x·Hᵀ."""

import torch.nn.functional as F
from torch import Tensor

from mlic_fast.reference.twins.base import GraphTwinHead, pooled_logits


class MLGCNTwin(GraphTwinHead):
    def forward(self, features: Tensor) -> Tensor:
        nodes = self.embeddings
        for depth, layer in enumerate(self.layers):
            if depth:
                nodes = F.leaky_relu(nodes, 0.2)
            nodes = self.matrix @ (nodes @ layer.weight.T)
        return pooled_logits(features, self.pooling, lambda x: x @ nodes.T)
