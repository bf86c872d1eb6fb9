"""Each model as its paper writes it: dense matrices, the paper's order, and none of our kernels.

A twin is built from a model's attributes, so nothing here imports ``mlic_fast.models``.
"""

import copy
from typing import Any

from torch import Tensor, nn

from mlic_fast.reference.twins.base import PackedTwin, ReadoutTwin, ShortcutTwin, TwinHead
from mlic_fast.reference.twins.csra import CSRATwin
from mlic_fast.reference.twins.dfa import DFATwin
from mlic_fast.reference.twins.linear import LinearTwin
from mlic_fast.reference.twins.ml_decoder import MLDecoderTwin
from mlic_fast.reference.twins.ml_gcn import MLGCNTwin, ResidualTwin
from mlic_fast.reference.twins.ml_m_gat import MLMGATTwin
from mlic_fast.reference.twins.mlcnn_if import MLCNNIFTwin
from mlic_fast.reference.twins.neighbours import NeighboursTwin
from mlic_fast.reference.twins.sk_fusion import SKFusionTwin

_HEADS: dict[str, type[TwinHead]] = {
    "csra": CSRATwin,
    "dfa": DFATwin,
    "linear": LinearTwin,
    "ml_decoder": MLDecoderTwin,
    "ml_gcn": MLGCNTwin,
    "ml_m_gat": MLMGATTwin,
    "mlcnn_if": MLCNNIFTwin,
    "neighbours": NeighboursTwin,
    "packed": PackedTwin,
    "readout": ReadoutTwin,
    "residual": ResidualTwin,
    "shortcut": ShortcutTwin,
    "sk_fusion": SKFusionTwin,
}


class Twin(nn.Module):
    """What `twin` returns."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.training = model.training
        self.name = model.name
        self.labels = list(model.labels)
        self.backbone = copy.deepcopy(model.backbone)
        self.head = _twin_of(copy.deepcopy(model.head))
        self._run_backbone = None if model.in_features else model.run_backbone

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def forward_features(self, images: Tensor) -> Any:
        if self._run_backbone is None:  # the model takes precomputed features
            return images
        return self._run_backbone(self.backbone, images)

    def forward_head(self, features: Any) -> Tensor:
        return self.head(features)


def _twin_of(part: Any) -> TwinHead:
    head = _HEADS[part.form](part)
    if hasattr(part, "wrapped"):
        head.wrapped = _twin_of(part.wrapped)
    return head


def twin(model: nn.Module) -> Twin:
    """The same model in plain PyTorch, computed the way its paper writes it.

    The twin has its own copy of the weights, under the same names and in the same order, and
    starts in the model's mode.
    """
    if getattr(getattr(model, "head", None), "_carried", None):
        raise ValueError("a model that was trained on from an earlier run has no twin")
    if getattr(getattr(model, "head", None), "form", None) not in _HEADS:
        raise TypeError(
            f"model must be a built-in one from create_model, got {type(model).__name__}"
        )
    return Twin(model)
