"""ML-Decoder, with each image's own copy of the queries, and a key and a value for each patch."""

import math

import torch
from torch import Tensor

from mlic_fast.reference.twins.base import TwinHead, standardized


class MLDecoderTwin(TwinHead):
    options = ("group",)

    def forward(self, features: Tensor) -> Tensor:
        m = self.projection(standardized(self, features.flatten(2).mT)).relu()
        q = self.queries.repeat(len(m), 1, 1)
        u = self.query_norm(q + self.dropout(q))
        v = self.attention_norm(u + self.dropout(self._attend(u, m)))
        h = self.feed_forward_norm(v + self.dropout(self.feed_forward(v)))
        groups = zip(h.unbind(1), self.weight.split(self.group), strict=True)
        return torch.cat([answer @ weight.T for answer, weight in groups], dim=1) + self.bias

    def _attend(self, u: Tensor, m: Tensor) -> Tensor:
        layer = self.attention
        parts = layer.query(u), layer.key(m), layer.value(m)
        heads = [
            layer.dropout((q @ k.mT / math.sqrt(q.shape[2])).softmax(2)) @ v
            for q, k, v in zip(*(part.chunk(layer.heads, dim=2) for part in parts), strict=True)
        ]
        return layer.output(torch.cat(heads, dim=2))
