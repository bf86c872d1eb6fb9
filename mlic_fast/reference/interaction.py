"""Second-order interaction features, and a linear layer over them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast import _autocast
from mlic_fast._checks import check_tensor


def expanded_width(features: int) -> int:
    """How many interaction features ``features`` inputs give."""
    return features + features * (features + 1) // 2


def check_input(x: Tensor) -> None:
    check_tensor("x", x)
    if x.dim() == 0:
        raise ValueError("x must have shape [..., D], got a scalar")


def check_layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_input(x)
    dtypes, device = (x.dtype,), x.device
    check_tensor("weight", weight, dtypes, None, device)
    shape, width = weight.shape, expanded_width(x.shape[-1])
    if len(shape) != 2 or shape[1] != width:
        raise ValueError(
            f"weight must have shape [out_features, {width}] for {x.shape[-1]} input features, "
            f"got {list(shape)}"
        )
    if bias is not None:
        check_tensor("bias", bias, dtypes, (shape[0],), device)


def autocast(
    x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The arguments as ``F.linear`` would see them under the autocast in force, if any."""
    check_input(x)
    if not _autocast.under_autocast(x):
        return x, weight, bias
    cast = _autocast.autocast
    return cast("x", x), cast("weight", weight), None if bias is None else cast("bias", bias)


def interaction_features(x: Tensor) -> Tensor:
    """See :func:`mlic_fast.ops.interaction_features`."""
    check_input(x)
    index = torch.triu_indices(x.shape[-1], x.shape[-1], device=x.device)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # so that gradients sum in float32
    products = wide.index_select(-1, index[0]) * wide.index_select(-1, index[1])
    return torch.cat([wide, products], dim=-1).to(x.dtype)


def interaction_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """See :func:`mlic_fast.ops.interaction_linear`. This form holds the whole expansion."""
    x, weight, bias = autocast(x, weight, bias)
    check_layer(x, weight, bias)
    return F.linear(interaction_features(x), weight, bias)
