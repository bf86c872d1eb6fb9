"""Where a model looked for a label: Grad-CAM (Selvaraju et al., ICCV 2017)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast.models._pooling import holding_scale
from mlic_fast.models._summary import Standardizer
from mlic_fast.models.backbones import added_class_token, covered_share, pools_windows
from mlic_fast.models.base import PooledHead
from mlic_fast.models.csra import ResidualAttentionHead


def heat_map(model: Any, image: Tensor, label: int) -> Tensor:
    """The evidence for ``label`` in one preprocessed ``image`` [3, H, W], as [H, W] from 0 to 1.

    Each channel of the maps that the head reads is weighted by its mean gradient. For a linear
    head on averages, that is the class activation map. The model is left as it was.
    """
    if image.ndim != 3:
        raise ValueError(f"image must be [3, H, W]; got {list(image.shape)}")
    if not 0 <= label < len(model.labels):
        raise ValueError(f"label must be an index below {len(model.labels)}; got {label}")
    if model.training:
        raise ValueError("model is in training mode; call model.eval() first")
    with torch.inference_mode(False), torch.no_grad():
        features = model.forward_features(image[None].to(next(model.parameters())))
    return heat_of(model, features, image.shape[1:], label)


def heat_of(model: Any, features: Any, sides: Sequence[int], label: int) -> Tensor:
    """The same, from what the backbone gave for one image of these ``sides``."""
    with torch.inference_mode(False):
        single = isinstance(features, Tensor)
        maps = [each.detach().requires_grad_() for each in ([features] if single else features)]
        with torch.enable_grad(), holding_scale():
            logits = model.forward_head(maps[0] if single else maps)[0]
            logit = logits[label]
            if logits.mean() < logit < 0:
                # A head without a bias makes rare labels unlikely by counting every region
                # against all of them. What is left to explain is this label's lead.
                logit = logit - logits.mean()
            gradients = torch.autograd.grad(logit, maps)
    height, width = sides
    # A transformer pads the image to whole patches, and its map spans that padding too.
    heat = torch.zeros([round(n * covered_share(model.backbone, n)) for n in (height, width)])
    # The whole picture's vector, where it is added to each cell, would light them all up alike.
    shared = added_class_token(model.backbone) or pools_windows(model.backbone)
    maps[-1] = maps[-1] - (maps[-1].mean((2, 3), keepdim=True) if shared else _centre(model.head))
    for each, gradient in zip(maps, gradients, strict=True):
        evidence = (each.detach() * gradient.mean((2, 3), keepdim=True)).sum(1, keepdim=True)
        heat += F.interpolate(evidence.float().cpu(), heat.shape, mode="bicubic")[0, 0]
    heat = heat[:height, :width].clamp(min=0)
    return heat / heat.max() if heat.any() else heat


def _centre(head: nn.Module) -> Tensor | float:
    """The patch that is evidence for nothing: the mean one, if the head takes that off its map."""
    for layer in head.modules():
        if isinstance(layer, PooledHead) and layer.pooling in ("max", "regions"):
            break
        if isinstance(layer, Standardizer | ResidualAttentionHead) and hasattr(layer, "centre"):
            return layer.centre[:, None, None]
    return 0.0
