"""Each label's best score over the patches of an image."""

from typing import Literal, overload

import torch
from torch import Tensor

from mlic_fast._autocast import autocast, without_autocast
from mlic_fast._checks import check_flag, check_tensor

_HALVES = (torch.float16, torch.bfloat16)


def check_arguments(features: Tensor, weight: Tensor) -> None:
    check_tensor("features", features)
    dtype, shape = features.dtype, features.shape
    dtypes = (dtype, torch.float32) if dtype in _HALVES else (dtype,)
    check_tensor("weight", weight, dtypes, None, features.device)
    if len(shape) != 3:
        raise ValueError(f"features must have shape [B, P, D], got {list(shape)}")
    if shape[1] == 0:
        raise ValueError(f"features must have at least one patch, got shape {list(shape)}")
    if weight.dim() != 2 or weight.shape[1] != shape[2]:
        raise ValueError(
            f"weight must have shape [labels, {shape[2]}] for features of shape {list(shape)}, "
            f"got {list(weight.shape)}"
        )


@overload
def peak_scores(
    features: Tensor, weight: Tensor, *, return_indices: Literal[False] = False
) -> Tensor: ...
@overload
def peak_scores(
    features: Tensor, weight: Tensor, *, return_indices: Literal[True]
) -> tuple[Tensor, Tensor]: ...
@overload
def peak_scores(
    features: Tensor, weight: Tensor, *, return_indices: bool
) -> Tensor | tuple[Tensor, Tensor]: ...
def peak_scores(
    features: Tensor, weight: Tensor, *, return_indices: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """See :func:`mlic_fast.ops.peak_scores`. This form holds the whole [B, P, C] product."""
    features, weight = autocast("features", features), autocast("weight", weight)
    check_arguments(features, weight)
    check_flag("return_indices", return_indices)
    # Scores are compared before they are rounded: in half precision, close ones would tie.
    wide = torch.promote_types(weight.dtype, torch.float32)
    with without_autocast(weight):
        peaks, indices = (features.to(wide) @ weight.to(wide).T).max(dim=1)
    out = peaks.to(weight.dtype)
    return (out, indices) if return_indices else out
