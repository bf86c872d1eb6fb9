"""Which device computes, and on how many threads."""

import os
import warnings
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast import _system
from mlic_fast._autocast import without_autocast

VARIABLE = "MLIC_FAST_DEVICE"
_CPU = torch.device("cpu")
_TOLERANCE = 1e-2  # a GPU may round a convolution's inputs to TF32
# With any of these the user has chosen. The last four pin this thread, which then sees one core.
_THREAD_VARIABLES = ["OMP_NUM_THREADS", "MKL_NUM_THREADS"]
_THREAD_VARIABLES += ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"]


class Automatic(NamedTuple):
    """``reason`` says why an accelerator that is there was passed over."""

    device: torch.device
    reason: str = ""


def default_device() -> torch.device:
    """That which the user named, or else the accelerator if it works, or else the CPU."""
    return named_device() or automatic().device


def named_device() -> torch.device | None:
    """That of ``MLIC_FAST_DEVICE``, which ``--device`` sets. It is taken without a trial."""
    name = os.environ.get(VARIABLE) or "auto"
    if name in ("auto", "cpu"):
        return None if name == "auto" else _CPU
    found = _accelerator()
    if found is not None and name == found.type:
        return found
    offered = "auto or cpu, as torch sees no GPU" if found is None else f"auto, cpu or {found.type}"
    raise ValueError(
        f"--device or {VARIABLE} gave {name!r}, but here it must be {offered}. "
        "mlic-fast info says more"
    )


@cache
def automatic() -> Automatic:
    """An accelerator is taken only if a short trial gives the CPU's results."""
    if (found := _accelerator()) is None:
        return Automatic(_CPU)
    try:
        pairs = zip(_trial(own_card(found)), _trial(_CPU), strict=True)
        if all((ours - true).norm() <= _TOLERANCE * true.norm() for ours, true in pairs):
            return Automatic(found)
        fault = "it gives other results than the CPU"
    except (RuntimeError, TypeError) as error:
        if _is_full(error):  # it works, and a job of hours should not move to the CPU unasked
            return Automatic(found)
        fault = str(error).strip().partition("\n")[0]
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:  # the others would wait for it on their cards
        raise ValueError(
            f"this process's {found.type} device failed a short trial: {fault}. "
            "--device cpu runs all the processes on the CPU"
        )
    reason = (
        f"The CPU is used, as the {found.type} device failed a short trial: {fault}. "
        f"--device {found.type} takes it all the same."
    )
    warnings.warn(reason, RuntimeWarning, stacklevel=1)
    return Automatic(_CPU, reason)


def own_card(kind: torch.device) -> torch.device:
    """This process's card under ``torchrun``, and otherwise the current one."""
    if (rank := os.environ.get("LOCAL_RANK")) is None:
        return kind
    return torch.device(kind.type, int(rank) % torch.accelerator.device_count())


def _accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def _is_full(error: Exception) -> bool:
    return "out of memory" in str(error) or "ALLOC_FAILED" in str(error)


@torch.inference_mode(False)
@torch.enable_grad()
def _trial(device: torch.device) -> list[Tensor]:
    """Both passes through the kinds of layer that every backbone has."""
    random = torch.Generator().manual_seed(0)
    shapes = (2, 3, 16, 16), (8, 3, 4, 4), (8, 8)
    drawn = (torch.randn(s, generator=random, dtype=torch.float32, device=_CPU) for s in shapes)
    images, kernel, weight = inputs = [each.to(device).requires_grad_() for each in drawn]
    with without_autocast(images):
        tokens = F.layer_norm(F.conv2d(images, kernel, stride=4).flatten(2).mT, [8])
        out = F.gelu(tokens @ weight).log_softmax(2)
        gradients = torch.autograd.grad(out.square().sum(), inputs)
    return [each.detach().cpu() for each in (out, *gradients)]


def check_compiling() -> None:
    """Refuse ``torch.compile`` where it cannot build, before a job has spent any time."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(2, device=default_device()))
    except RuntimeError as error:
        fault = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"--compile needs a C++ compiler, and on a GPU Triton. Its trial failed: {fault}"
        ) from error


@cache
def follow_quota() -> None:
    """Lower torch's threads to a container's quota. torch counts the cores of the whole host."""
    if not any(map(os.environ.get, _THREAD_VARIABLES)):
        allowed = _system.cores()
        if allowed < min(torch.get_num_threads(), os.cpu_count() or 1):
            torch.set_num_threads(allowed)
