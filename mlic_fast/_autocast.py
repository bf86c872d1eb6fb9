"""Following mixed precision, and keeping a computation out of it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from mlic_fast._checks import check_tensor


def under_autocast(tensor: Tensor) -> bool:
    """torch refuses to be asked about the meta device, which has no autocast."""
    kind = "cpu" if tensor.is_cpu else tensor.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    """Compute in the tensors' own dtype, on the device of ``like``."""
    if not under_autocast(like):
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


def autocast(name: str, tensor: Tensor) -> Tensor:
    """An argument as ``F.linear`` would see it under the autocast in force, if any."""
    check_tensor(name, tensor)
    if tensor.dtype == torch.float64 or not under_autocast(tensor):
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))
