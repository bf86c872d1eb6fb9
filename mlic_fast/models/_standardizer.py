"""Features of any backbone, brought to one centre and one size."""

import torch
from torch import Tensor, nn

from mlic_fast.models._summary import Summary

_SPREAD, _WIDTH = 30.0, 384  # the features at which the default rates were chosen


class Standardizer(nn.Module):
    """x ↦ gain · (x − centre), with the training set's statistics. Until `fit`, it changes nothing.

    Without the centre, a classifier spends its first steps on what all images share. Without the
    gain, each backbone would need a learning rate of its own.
    """

    centre: Tensor
    gain: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("gain", torch.ones(()))

    def fit(self, summary: Summary) -> None:
        self.centre.copy_(summary.mean)
        # Adam moves every weight alike, so a step moves the logit of a wider vector further.
        spread = _SPREAD * min(_WIDTH / len(self.centre), 1) ** 0.5
        self.gain.fill_(1.0 if summary.alike else spread / summary.spread)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre) * self.gain

    def absorbed(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The classifier that gives for raw features what this one gives for standardised ones."""
        weight = weight * self.gain
        shift = (weight * self.centre).sum(1)  # a matrix product would be rounded under autocast
        return weight, -shift if bias is None else bias - shift
