"""The parts of a head that carry what an earlier model had learned. Its labels come first."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Anchor(nn.Module):
    """Makes an affine head's classifiers ``learns`` · its own + an offset.

    A graph head cannot be given classifiers, as its layers make them. The offset closes the gap to
    the earlier ones, whatever the new graph is. A label that does not learn keeps them exactly.
    """

    weight: Tensor
    bias: Tensor
    learns: Tensor

    def __init__(self, labels: int, width: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(labels, width))
        self.register_buffer("bias", torch.zeros(labels))
        self.register_buffer("learns", torch.ones(labels))

    def forward(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        weight = self.weight + self.learns[:, None] * weight
        return weight, self.bias if bias is None else self.bias + self.learns * bias


class Kept(nn.Module):
    """The earlier head, frozen, which answers for the labels that do not learn.

    In a deep head all labels share layers, so none could otherwise stay as it was.
    """

    learns: Tensor

    def __init__(self, head: nn.Module, labels: int, config: dict[str, Any]) -> None:
        super().__init__()
        self.head, self.config = head.eval().requires_grad_(False), config
        self.register_buffer("learns", torch.ones(labels))

    def attach_to(self, head: nn.Module) -> None:
        head.kept = self
        head.register_forward_hook(_with_kept)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, features: Any, logits: Tensor) -> Tensor:
        # The head's hooks are passed over, as the features are in its form already.
        old = self.head.forward(features)
        if isinstance(older := getattr(self.head, "kept", None), Kept):
            old = older(features, old)
        return torch.where(
            self.learns > 0, logits, F.pad(old, (0, len(self.learns) - old.shape[1]))
        )


def _with_kept(head: Any, inputs: tuple[Any, ...], logits: Tensor) -> Tensor:
    return head.kept(inputs[0], logits)
