"""MLCNN-IF, with the whole set of interaction features formed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast.reference.twins.base import TwinHead


class MLCNNIFTwin(TwinHead):
    options = ("interactions", "normalize")

    def forward(self, x: Tensor) -> Tensor:
        if self.normalize:
            x = (x - x.mean(1, keepdim=True)) / (x.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
        if self.interactions:
            i, j = torch.triu_indices(x.shape[1], x.shape[1], device=x.device)
            x = torch.cat([x, x[:, i] * x[:, j]], dim=1)
        x = F.relu(F.linear(x, self.hidden.weight, self.hidden.bias))
        return self.classifier(self.dropout(self.norm(x)))
