"""A map whose cells lie in the space of SigLIP's texts, so that a text's vector is a classifier."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast.models._summary import as_tokens

SIDE = 2
"""A window's side, in patches."""

POOL = "attn_pool."
"""How the names of the pooling's weights begin in a timm network."""

_WHOLE = 0.5  # this and the side were chosen on VOC 2007 val, and stored runs depend on them
_EPSILON = 1e-6


def window_map(patches: Tensor, weights: Mapping[str, Tensor], heads: int) -> Tensor:
    """[B, D, h, w] to [B, D, h / 2, w / 2]: each window's unit vector plus half the picture's.

    The tower ends by pooling its patches under one learned query, which gives the picture's vector.
    A window's plain mean goes through the same layers, so that a small object counts. ``weights``
    are the tower's, by name.
    """

    def layer(name: str) -> tuple[Tensor, Tensor]:
        return weights[f"{POOL}{name}.weight"], weights[f"{POOL}{name}.bias"]

    x, width, (both, bias) = as_tokens(patches), patches.shape[1], layer("kv")
    keys, values = both.view(2, heads, -1, width)
    query = F.linear(weights[f"{POOL}latent"].flatten(), *layer("q")) / math.sqrt(width / heads)
    # With one query, no patch needs a key or a value. The keys' bias would move all scores alike.
    shares = F.linear(x, (query.view(heads, 1, -1) @ keys)[:, 0]).softmax(1)  # [B, P, heads]
    whole = torch.einsum("bhd,hfd->bhf", shares.mT @ x, values).flatten(1)
    means = F.avg_pool2d(patches, SIDE, ceil_mode=True)
    mixed = torch.cat([whole[:, None], F.linear(as_tokens(means), both[width:])], 1) + bias[width:]

    pooled = F.linear(mixed, *layer("proj"))
    hidden = F.linear(F.layer_norm(pooled, [width], *layer("norm"), _EPSILON), *layer("mlp.fc1"))
    pooled = pooled + F.linear(F.gelu(hidden, approximate="tanh"), *layer("mlp.fc2"))
    unit = F.normalize(pooled.to(torch.promote_types(pooled.dtype, torch.float32)), dim=2)
    return (unit[:, 1:] + _WHOLE * unit[:, :1]).mT.unflatten(2, means.shape[2:])
