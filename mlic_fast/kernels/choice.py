"""Which back end serves a call."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mlic_fast._checks import check_choice
from mlic_fast.kernels.backend import Backend, Status
from mlic_fast.kernels.cuda import CudaBackend
from mlic_fast.kernels.native import CpuBackend
from mlic_fast.kernels.triton import TritonBackend

REFERENCE = "reference"
BACKENDS: dict[str, Backend] = {
    "cpu": CpuBackend(),
    "cuda": CudaBackend(),
    "triton": TritonBackend(),
}

# On a GPU, CUDA goes first for its lower launch cost, except from this much work on. Only the
# linear layer has an entry: Triton runs it on tensor cores. The figure, in multiply-adds, is an
# estimate of where arithmetic outweighs a launch. It has not been measured.
_TRITON_FROM = {"interaction_linear": 2**27}

# `os.environ` raises and catches two exceptions for a variable that is not set, which takes as long
# as the loss's kernel at 80 labels. Its own dictionary, `_data`, does not.
_VARIABLE = b"MLIC_FAST_BACKEND"


class BackendError(ValueError, RuntimeError):
    """A forced back end cannot serve the call."""


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_forced = _Forced()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force ``cpu``, ``cuda``, ``triton`` or ``reference`` on the ops that this thread calls.

    A call that the back end cannot serve raises with the reason. Backward uses what forward used,
    even outside the block. This takes precedence over ``MLIC_FAST_BACKEND``.
    """
    check_choice("the back end", name, (*BACKENDS, REFERENCE))
    previous, _forced.name = _forced.name, name
    try:
        yield
    finally:
        _forced.name = previous


def backend_report() -> dict[str, Status]:
    """Whether each back end is built and usable here, with a line of detail."""
    report = {name: backend.status() for name, backend in BACKENDS.items()}
    return report | {REFERENCE: Status(built=True, usable=True, detail="plain PyTorch")}


def choose(op: str, like: Tensor, work: int, *, any_dtype: bool = False) -> str:
    """The back end for ``op`` on tensors such as ``like``. ``work`` is 0 for an empty call."""
    # Exported and traced programs must run without this package, and functorch must see inside.
    if torch.compiler.is_compiling():
        plain, is_set = torch.compiler.is_exporting(), True
    else:
        plain = torch._C._is_tracing() or forward_ad._current_level >= 0
        is_set = _VARIABLE in getattr(os.environ, "_data", (_VARIABLE,))
    forced = _forced.name or (is_set and os.environ.get("MLIC_FAST_BACKEND"))
    if plain or forced == REFERENCE or torch._C._are_functorch_transforms_active():
        return REFERENCE
    device = like.device
    if forced:
        check_choice("MLIC_FAST_BACKEND", forced, (*BACKENDS, REFERENCE))
        reason = _refusal(forced, device)
        if reason is None and like.dtype == torch.float64 and not any_dtype:
            reason = "float64 runs only on the reference back end"
        if reason is not None:
            raise BackendError(f"the {forced} back end cannot run {op}: {reason}")
        return forced if work > 0 else REFERENCE

    if work == 0 or (like.dtype == torch.float64 and not any_dtype):
        return REFERENCE
    if like.is_cpu:
        order: tuple[str, ...] = ("cpu",)
    elif op in _TRITON_FROM and work >= _TRITON_FROM[op]:
        order = ("triton", "cuda")
    else:
        order = ("cuda", "triton")
    for name in order:
        if _refusal(name, device) is None:
            return name
    return REFERENCE


def _refusal(name: str, device: torch.device) -> str | None:
    return BACKENDS[name].refusal(device)


# What torch.compiler.assume_constant_result does, without the seconds of importing Dynamo.
_refusal._dynamo_marked_constant = True  # type: ignore[attr-defined]
