"""The precision, the layout and the workers that suit a device."""

import os

import torch
from torch import Tensor, nn

from mlic_fast._system import can_copy_ahead, cores

_MAX_WORKERS = 24


def half_precision(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that ``device`` computes natively, if any. Emulated, it is slower."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return None


def place(model: nn.Module, device: torch.device) -> None:
    """Move ``model`` to ``device``, in the channels-last layout that suits convolutions."""
    model.to(device)
    if getattr(model, "own_backbone", False):  # a user's code may rely on the usual layout
        return
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)


def seed_device(device: torch.device, seed: int) -> None:
    """As ``torch.manual_seed``, for this device alone, and cheap enough for every batch."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.get_device_module(device).manual_seed(seed)


def default_workers(device: torch.device) -> int:
    """How many processes should load images. On a CPU the network has better use for the cores."""
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if device.type == "cpu":
        return 0
    return min(max(cores() // sharing - 1, 1), _MAX_WORKERS)  # one launches the kernels


def card_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def has_room(device: torch.device, size: int) -> bool:
    """Whether ``device`` is a GPU that can keep ``size`` bytes, and as much again for its work."""
    return device.type == "cuda" and 2 * size <= torch.cuda.mem_get_info(device)[0]


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor`` on ``device``. From pinned memory, the host need not wait for the copy."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu and can_copy_ahead(device))


def device_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device
