"""The baseline, and any head that was folded into one matrix."""

from torch import Tensor

from mlic_fast.reference.twins.base import TwinHead


class LinearTwin(TwinHead):
    def forward(self, x: Tensor) -> Tensor:
        logits = x @ self.weight.T
        return logits + self.bias.to(logits.dtype) if hasattr(self, "bias") else logits
