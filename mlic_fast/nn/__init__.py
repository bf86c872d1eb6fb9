"""Layers and losses over the fused ops."""

from mlic_fast.nn.asymmetric_loss import AsymmetricLoss, CostSensitiveLoss
from mlic_fast.nn.fused_vit import FusedViT
from mlic_fast.nn.graph_attention import GraphAttention
from mlic_fast.nn.graph_buffer import GraphBuffer
from mlic_fast.nn.graph_conv import GraphConv
from mlic_fast.nn.interaction import InteractionLinear

__all__ = [
    "AsymmetricLoss",
    "CostSensitiveLoss",
    "FusedViT",
    "GraphAttention",
    "GraphBuffer",
    "GraphConv",
    "InteractionLinear",
]
