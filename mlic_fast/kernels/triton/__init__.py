"""The ``triton`` back end."""

import torch

from mlic_fast.kernels.backend import Backend, Status
from mlic_fast.kernels.contracts import Call

_NO_KERNELS = "it has no kernels"


class TritonBackend(Backend):
    def status(self) -> Status:
        return Status(built=False, usable=False, detail=_NO_KERNELS)

    def refusal(self, device: torch.device) -> str | None:
        return _NO_KERNELS

    def launch(self, call: Call, device: torch.device) -> None:
        raise RuntimeError(_NO_KERNELS)
