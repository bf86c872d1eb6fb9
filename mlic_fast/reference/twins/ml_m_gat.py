"""ML-M-GAT, by the numbered equations of its paper."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast.reference.twins.base import GraphTwinHead


class MLMGATTwin(GraphTwinHead):
    options = ("residual", "edge_prior")

    def forward(self, pooled: Tensor) -> Tensor:
        x = self.scores(self.hidden(pooled))  # (1), (2)
        nodes = self.projection(self.embeddings)  # (3)
        layer = self.attention
        heads = []
        for head, weight in enumerate(layer.weight.chunk(layer.heads)):
            z = nodes @ weight.T
            # a·(z_i ‖ z_j), with a cut into its two halves
            e = (z @ layer.target_attention[head])[:, None] + z @ layer.source_attention[head]
            e = F.leaky_relu(e, 0.2)  # (5)
            if self.edge_prior:
                e = e + self.matrix.log()
            alpha = e.masked_fill(self.matrix == 0, -math.inf).softmax(1)  # (6)
            heads.append(alpha @ z)  # (7)
        relations = F.elu(torch.stack(heads).mean(0))  # (8)
        if self.residual:
            relations = relations + torch.eye(len(nodes), dtype=nodes.dtype, device=nodes.device)
        return self.classifier(x @ relations.T)  # (10)
