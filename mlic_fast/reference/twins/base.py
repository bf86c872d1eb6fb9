"""What the twins' heads share."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


class TwinHead(nn.Module):
    """Takes over a head's layers and tensors, and leaves its way of computing behind."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.training = head.training
        for name, layer in head.named_children():
            self.add_module(name, layer)
        for name, parameter in head.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        for name, buffer in head.named_buffers(recurse=False):
            if name in head.state_dict():
                self.register_buffer(name, buffer)

    def __getattr__(self, name: str) -> Any:  # nn.Module's own, with a type that can be used
        return super().__getattr__(name)


class GraphTwinHead(TwinHead):
    """Also holds the label graph as the dense ``matrix`` [C, C]."""

    def __init__(self, head: Any) -> None:
        super().__init__(head)
        self.pooling = head.pooling
        _densify(self)
        self.register_load_state_dict_post_hook(_densify)


def _densify(head: GraphTwinHead, _incompatible_keys: object = None) -> None:
    matrix = head.adjacency.graph.to_dense().to(head.embeddings.dtype)
    head.register_buffer("matrix", matrix, persistent=False)


def global_pool(features: Tensor, pooling: str) -> Tensor:
    """[B, D, h, w] to [B, D]. Features that are pooled already pass."""
    if features.ndim == 2:
        return features
    pool = F.adaptive_max_pool2d if pooling == "max" else F.adaptive_avg_pool2d
    return pool(features, 1).flatten(1)
