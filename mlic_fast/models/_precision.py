"""Keeping a part of a model out of mixed precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Compute in the tensors' own dtype. torch refuses to name a device that has no autocast."""
    return torch.autocast(device.type, enabled=False) if under_autocast(device) else nullcontext()


def under_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)
