"""CSRA: each label's mean score over the patches, plus a part of its scores where they are high.

Zhu and Wu's class-specific residual attention.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast import ops
from mlic_fast._autocast import under_autocast
from mlic_fast._checks import check_amount
from mlic_fast.models._summary import Summary, as_tokens
from mlic_fast.models.backbones import create_backbone
from mlic_fast.models.base import Flag, Head, Model, Size, Spec
from mlic_fast.models.registry import register

TEMPERATURES: dict[int, tuple[float, ...]] = {
    1: (1,),
    2: (1, math.inf),
    4: (1, 2, 4, math.inf),
    6: (1, 2, 3, 4, 5, math.inf),
    8: (1, 2, 3, 4, 5, 6, 7, math.inf),
}
"""The paper's, for each number of heads."""

_START_LENGTH = 20.0  # the features' spread times the first scale; chosen on VOC 2007 val


def attended_scores(tokens: Tensor, weight: Tensor, temperature: float) -> Tensor:
    """[B, C]: the scores of tokens [B, P, D], each weighted by its softmax over the tokens."""
    if temperature == math.inf:
        return ops.peak_scores(tokens, weight)
    scores = F.linear(tokens, weight)
    return ((temperature * scores).softmax(1) * scores).sum(1)


class ResidualAttentionHead(Head):
    form = "csra"

    centre: Tensor

    def __init__(self, labels: int, channels: int, *, heads: int, lam: float, affine: bool) -> None:
        super().__init__()
        self.temperatures = TEMPERATURES[heads]
        self.lam = lam
        self.affine = affine
        bound = channels**-0.5
        self.weight = nn.Parameter(torch.empty(heads, labels, channels).uniform_(-bound, bound))
        if affine:
            self.log_scale = nn.Parameter(torch.zeros(labels))
            self.bias = nn.Parameter(torch.zeros(labels))
            self.register_buffer("centre", torch.zeros(channels))

    def forward(self, features: Tensor) -> Tensor:
        tokens, weights = as_tokens(features), self._weights()
        shift: Tensor | float = 0.0
        if self.affine and under_autocast(tokens):  # rounding must come after the centring
            tokens = tokens - self.centre
        elif self.affine:
            # Centring shifts all of a label's scores alike, which leaves its softmax as it is.
            shift = (1 + self.lam) * self.centre
        logits = F.linear(
            tokens.mean(1) - shift, weights.sum(0), self.bias if self.affine else None
        )
        for weight, temperature in zip(weights.unbind(), self.temperatures, strict=True):
            logits = logits + self.lam * attended_scores(tokens, weight, temperature)
        return logits

    def classifiers(self) -> Tensor:
        return self._weights().sum(0)

    def start_from(self, summary: Summary) -> None:
        if not self.affine:
            return
        self.centre.copy_(summary.mean)
        self.start_biases(summary.log_odds)
        if summary.spread > 0:
            self.log_scale.fill_(math.log(_START_LENGTH / (len(self.weight) * summary.spread)))

    def start_biases(self, values: Tensor, *, pooled: bool = False) -> None:
        if self.affine:
            self.bias.copy_(values)

    def start_classifiers(self, weights: Tensor) -> None:
        if self.affine:  # a label that is given zeros keeps its random direction
            lengths, given = weights.norm(dim=1), weights.any(1)
            self.weight[:, given] = F.normalize(weights[given])
            self.log_scale[given] = (lengths[given] / (len(self.weight) * (1 + self.lam))).log()

    def _weights(self) -> Tensor:
        """[heads, C, D], each row at the length that it scores with."""
        unit = F.normalize(self.weight, dim=2)
        return unit * self.log_scale.exp()[:, None] if self.affine else unit

    def extra_repr(self) -> str:
        return f"temperatures={self.temperatures}, lam={self.lam}, affine={self.affine}"


@register
class CSRA(Model):
    """Each head has classifiers and a temperature of its own.

    Args:
        heads: 1, 2, 4, 6 or 8. With several, the last temperature is infinite, which takes the
            maximum.
        lam: λ. The paper takes one head and 0.1 on VOC, and four heads and 0.5 on COCO.
        affine: Centre the features, and learn a scale and a bias for each label, which a frozen
            backbone needs. This is ours, and the default recipe sets it.
    """

    name = "csra"

    def __init__(
        self, spec: Spec, *, heads: Size = 1, lam: float = 0.1, affine: Flag = False
    ) -> None:
        super().__init__(spec)
        if heads not in TEMPERATURES:
            raise ValueError(
                f"heads must be one of {', '.join(map(str, TEMPERATURES))}; got {heads}"
            )
        check_amount("lam", lam)
        self.backbone, (channels,) = create_backbone(spec.backbone, spec.pretrained, spatial=True)
        self.head = ResidualAttentionHead(
            len(spec.labels), channels, heads=heads, lam=float(lam), affine=affine
        )
