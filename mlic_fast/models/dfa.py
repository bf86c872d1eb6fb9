"""DFA: self-attention over the image, then over the image and the labels together.

Qiu and Feng's dual feature attention.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mlic_fast.models._dropout import QuickDropout, dropped
from mlic_fast.models._summary import as_tokens
from mlic_fast.models._wrappers import NO_SHORTCUT, ShortcutOptions
from mlic_fast.models.backbones import create_backbone
from mlic_fast.models.base import Count, Dropout, Head, Model, OptionalSize, Size, Spec
from mlic_fast.models.registry import register

_MOST_SCORES = 1 << 24


def sine_positions(height: int, width: int, dim: int, like: Tensor) -> Tensor:
    """[height·width, dim]: the sines and cosines of the row, then those of the column.

    Positions run to 2π on a map of any size, so a model can be used at another image size.
    """
    dtype = torch.promote_types(like.dtype, torch.float32)
    quarter = math.ceil(dim / 4)
    rates = torch.pow(10_000, -(torch.arange(quarter, dtype=dtype, device=like.device) / quarter))

    def waves(count: int) -> Tensor:
        steps = torch.arange(1, count + 1, dtype=dtype, device=like.device)
        angles = (steps * (2 * math.pi / count))[:, None] * rates
        return torch.cat([angles.sin(), angles.cos()], dim=1)

    rows = waves(height)[:, None].expand(-1, width, -1)
    columns = waves(width)[None].expand(height, -1, -1)
    return torch.cat([rows, columns], dim=2).flatten(0, 1)[:, :dim].to(like.dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    """With dropout, a CPU keeps all [B, heads, T, T] scores.

    So many are computed a block of queries at a time, and again in the backward pass.
    """
    if not (dropout and query.is_cpu):
        return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout)

    def attend(part: Tensor) -> Tensor:
        return dropped((part * part.shape[-1] ** -0.5 @ key.mT).softmax(-1), dropout) @ value

    rows = max(_MOST_SCORES // max(key.shape[:3].numel(), 1), 1)
    if rows >= query.shape[2]:
        return attend(query)
    blocks = [checkpoint(attend, part, use_reentrant=False) for part in query.split(rows, 2)]
    return torch.cat(blocks, 2)


class EncoderLayer(nn.Module):
    """A post-norm transformer encoder layer that can leave out the outputs nobody reads."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.query = nn.Linear(dim, dim)
        self.key_value = nn.Linear(dim, 2 * dim)
        self.output = nn.Linear(dim, dim)
        self.attention_norm = nn.LayerNorm(dim)
        self.feed_forward = nn.Sequential(
            nn.Linear(dim, dim), nn.ReLU(), QuickDropout(dropout), nn.Linear(dim, dim)
        )
        self.feed_forward_norm = nn.LayerNorm(dim)

    def forward(self, tokens: Tensor, start: int = 0) -> Tensor:
        """[B, T, dim] to the new tokens from ``start`` on, each of which attends to all T."""
        dropout = self.dropout if self.training else 0.0
        x = tokens[:, start:]
        query = self.query(x).unflatten(2, (self.heads, -1)).transpose(1, 2)  # [B, heads, T, F]
        pairs = self.key_value(tokens).unflatten(2, (2, self.heads, -1))
        key, value = pairs.permute(2, 0, 3, 1, 4).unbind()
        attended = _attend(query, key, value, dropout)
        x = x + dropped(self.output(attended.transpose(1, 2).flatten(2)), dropout)
        x = self.attention_norm(x)
        return self.feed_forward_norm(x + dropped(self.feed_forward(x), dropout))


class DualAttentionHead(Head):
    form = "dfa"

    def __init__(
        self,
        labels: int,
        channels: int,
        dim: int | None,
        heads: int,
        image_layers: int,
        joint_layers: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.projection = nn.Identity() if dim is None else nn.Linear(channels, dim)
        dim = dim or channels
        self.image_layers = nn.Sequential(
            *(EncoderLayer(dim, heads, dropout) for _ in range(image_layers))
        )
        if joint_layers:
            self.label_tokens = nn.Parameter(torch.randn(labels, dim))
            self.joint_norm = nn.LayerNorm(dim)
        self.joint_layers = nn.ModuleList(
            EncoderLayer(dim, heads, dropout) for _ in range(joint_layers)
        )
        self.weight = nn.Parameter(torch.empty(labels, dim).uniform_(-(dim**-0.5), dim**-0.5))
        self.bias = nn.Parameter(torch.zeros(labels))

    def forward(self, features: Tensor, *, embed: bool = False) -> Tensor:
        """The logits [B, C] of a map [B, D, h, w] or, with ``embed``, the mean of F."""
        # F = encoder(flatten(map + positions))
        image, (height, width) = self.projection(as_tokens(features)), features.shape[2:]
        image = self.image_layers(image + sine_positions(height, width, image.shape[2], image))
        if embed:
            return image.mean(1)
        if not self.joint_layers:  # no label token would see the image
            return F.linear(image.mean(1), self.weight, self.bias)

        # L = the label tokens of encoder(LayerNorm([F, label tokens]))
        labels = self.label_tokens.expand(image.shape[0], -1, -1)
        tokens = self.joint_norm(torch.cat([image, labels], dim=1))
        *inner, last = self.joint_layers
        for layer in inner:
            tokens = layer(tokens)
        labels = last(tokens, image.shape[1])
        return (labels * self.weight).sum(2) + self.bias  # logits[c] = w[c]·L[c] + b[c]

    def embed(self, features: Tensor) -> Tensor:
        return self.forward(features, embed=True)

    def classifiers(self) -> Tensor:
        return self.weight

    def start_biases(self, values: Tensor, *, pooled: bool = False) -> None:
        self.bias.copy_(values)


@register
class DFA(Model):
    """Two transformer encoders read the map, and then the map with a token for each label.

    Args:
        dim: The map is projected to this width. At 2,048 the head has 151 M parameters, so a CPU
            needs about 256.
        image_layers, joint_layers: The depths of the two encoders. With no joint layer, each label
            reads the mean of the first one's tokens.
        heads: The attention heads, which must divide the width.
        dropout: That of the encoders.
        stage: The backbone's stage that gives the map. The paper's "conv4" fits the last one, or
            -2.
        shortcut: Add the logits of a linear classifier that starts at zero. This is ours, and the
            default recipe sets it. ``classifiers`` and ``embed`` describe the deep head alone.
        pooling, peak_share: Whether the shortcut reads ``regions`` or standardised ``peaks``, as in
            ``linear``.

    Departures:
        Positions: The paper names none. These are 2-D sines, which fit any image size.
        Encoder layers: They have the sizes of the paper's baseline, C-Tran, with the norm after
            each part and a feed-forward layer as wide as the model.
    """

    name = "dfa"

    @classmethod
    def label_limit(cls, options: Mapping[str, Any]) -> int:
        return 10_000  # every label is a token, and attention is quadratic in tokens

    def __init__(
        self,
        spec: Spec,
        *,
        dim: OptionalSize = None,
        image_layers: Count = 3,
        joint_layers: Count = 3,
        heads: Size = 4,
        dropout: Dropout = 0.1,
        stage: int = -1,
        shortcut: ShortcutOptions = NO_SHORTCUT,
    ) -> None:
        super().__init__(spec)
        if type(stage) is not int:
            raise TypeError(f"stage must be an integer, got {stage!r}")
        if dim is not None and dim % heads:
            raise ValueError(f"dim must be a multiple of heads ({heads}), got {dim}")
        stages = None if stage == -1 else [stage]
        self.backbone, (channels,) = create_backbone(
            spec.backbone, spec.pretrained, stages, spatial=True
        )
        if dim is None and channels % heads:
            raise ValueError(
                f"the {channels} channels of the features do not split into {heads} heads; "
                "set dim to a multiple of heads"
            )
        labels = len(spec.labels)
        head = DualAttentionHead(labels, channels, dim, heads, image_layers, joint_layers, dropout)
        self.head = shortcut.around(head, labels, channels)

    @classmethod
    def _maps_read(cls, options: Mapping[str, Any]) -> str:
        return "last" if options["stage"] == -1 else f"stage {options['stage']}"
