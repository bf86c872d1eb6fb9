"""DFA, with every attention matrix written out, and every token taken through every layer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast.reference.twins.base import TwinHead


class DFATwin(TwinHead):
    def forward(self, features: Tensor) -> Tensor:
        image = self.projection(features.permute(0, 2, 3, 1))  # [B, h, w, dim]
        tokens = (image + _positions(*image.shape[1:]).to(image)).flatten(1, 2)
        for layer in self.image_layers:
            tokens = self._encode(layer, tokens)
        if not self.joint_layers:
            return tokens.mean(1) @ self.weight.T + self.bias

        labels = self.label_tokens.repeat(len(tokens), 1, 1)
        tokens = self.joint_norm(torch.cat([tokens, labels], dim=1))
        for layer in self.joint_layers:
            tokens = self._encode(layer, tokens)
        return (tokens[:, -len(self.weight) :] * self.weight).sum(2) + self.bias

    def _encode(self, layer: Any, x: Tensor) -> Tensor:
        def drop(values: Tensor) -> Tensor:
            return F.dropout(values, layer.dropout, self.training)

        parts = layer.query(x), *layer.key_value(x).chunk(2, dim=2)
        heads = [
            drop((q @ k.mT / math.sqrt(q.shape[2])).softmax(2)) @ v
            for q, k, v in zip(*(part.chunk(layer.heads, dim=2) for part in parts), strict=True)
        ]
        x = layer.attention_norm(x + drop(layer.output(torch.cat(heads, dim=2))))
        first, *_, second = layer.feed_forward
        return layer.feed_forward_norm(x + drop(second(drop(F.relu(first(x))))))


def _positions(height: int, width: int, dim: int) -> Tensor:
    """[h, w, dim]: sin and cos of 2π·position / side / 10000^(i / n), of row and column."""
    n = math.ceil(dim / 4)
    periods = 10_000 ** (torch.arange(n, dtype=torch.float64) / n)
    sides = (torch.arange(1, side + 1, dtype=torch.float64) / side for side in (height, width))
    y, x = (2 * math.pi * a[..., None] / periods for a in torch.meshgrid(*sides, indexing="ij"))
    return torch.cat([y.sin(), y.cos(), x.sin(), x.cos()], dim=2)[..., :dim]
