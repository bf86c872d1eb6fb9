"""The ``triton`` back end. Triton itself is imported only when a call may need it."""

import os
import shutil
from collections.abc import Callable
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from mlic_fast.kernels.backend import Backend, Status
from mlic_fast.kernels.contracts import Call

OLDEST_TRITON = (3, 6)
OLDEST_CARD = (7, 5)

# Each file's LAUNCHERS maps the contracts that it serves to functions.
_OPS = (
    "aggregate",
    "asymmetric_loss",
    "graph_attention",
    "interaction",
    "interaction_linear",
    "peak_scores",
    "reweight_adjacency",
)


class TritonBackend(Backend):
    def __init__(self) -> None:
        self._refusals: dict[torch.device, str | None] = {}

    def status(self) -> Status:
        if reason := _import_failure():
            return Status(built=False, usable=False, detail=reason)
        version = f"Triton {import_module('triton').__version__}"
        if _interpreted():
            return Status(built=True, usable=True, detail=f"{version}, in its interpreter")
        if not torch.cuda.is_available():
            return Status(built=True, usable=False, detail=f"{version}, but torch sees no GPU")
        device = torch.device("cuda", torch.cuda.current_device())
        if reason := self.refusal(device):
            return Status(built=True, usable=False, detail=reason)
        name = torch.cuda.get_device_name(device)
        return Status(built=True, usable=True, detail=f"{version} on {name}")

    def refusal(self, device: torch.device) -> str | None:
        if device not in self._refusals:
            self._refusals[device] = _find_refusal(device)
        return self._refusals[device]

    @cached_property
    def _launchers(self) -> dict[type, Callable[[Any], None]]:
        modules = [import_module(f"{__name__}.{op}") for op in _OPS]
        return {kind: run for module in modules for kind, run in module.LAUNCHERS.items()}

    def launch(self, call: Call, device: torch.device) -> None:
        # Triton launches on the current device, wherever the tensors are. -1 changes nothing.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            self._launchers[type(call)](call)


def _find_refusal(device: torch.device) -> str | None:
    if device.type not in ("cuda", "cpu"):
        return f"it runs on CUDA tensors, and these are on {device}"
    if reason := _import_failure():
        return reason
    if _interpreted():
        return None
    if device.type == "cpu":
        return "it runs on CPU tensors only in a process started with TRITON_INTERPRET=1"
    capability = torch.cuda.get_device_capability(device)
    if capability < OLDEST_CARD:
        return "it needs sm_{}{} or later, and {} is sm_{}{}".format(
            *OLDEST_CARD, device, *capability
        )
    return _launcher_failure()


@cache
def _import_failure() -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed: pip install triton"
    try:
        version = import_module("triton").__version__
    except ImportError as error:
        return f"Triton failed to load: {error}"
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TRITON:
        return "it needs Triton {}.{} or later, and this is {}".format(*OLDEST_TRITON, version)
    return None


def _interpreted() -> bool:
    return import_module(f"{__name__}.launch").INTERPRETED


def _launcher_failure() -> str | None:
    """Triton builds a C module on first use. Try now, while another back end can still serve."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler for its launcher: install gcc or clang, or set CC"
    try:
        import_module("triton.runtime").driver.active.get_current_target()
    except Exception as error:  # it asserts, raises and lets the compiler's failure through
        return f"Triton could not build its launcher, which needs Python.h and libcuda: {error}"
    return None
