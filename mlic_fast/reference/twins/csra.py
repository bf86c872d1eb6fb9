"""CSRA, with the score of every patch formed for every head."""

import math

import torch
from torch import Tensor

from mlic_fast.reference.twins.base import TwinHead


class CSRATwin(TwinHead):
    options = ("temperatures", "lam", "affine")

    def forward(self, features: Tensor) -> Tensor:
        x = features.flatten(2).mT  # [B, P, D]
        if self.affine:
            x = x - self.centre
        heads = []
        for weight, temperature in zip(self.weight, self.temperatures, strict=True):
            scores = x @ weight.T / weight.norm(dim=1)
            if self.affine:
                scores = scores * self.log_scale.exp()
            if temperature == math.inf:
                attended = scores.max(1).values
            else:
                attended = ((temperature * scores).softmax(1) * scores).sum(1)
            heads.append(scores.mean(1) + self.lam * attended)
        logits = torch.stack(heads).sum(0)
        return logits + self.bias if self.affine else logits
