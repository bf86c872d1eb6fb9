"""The ``cuda`` back end."""

import torch

from mlic_fast.kernels.backend import Status
from mlic_fast.kernels.contracts import Call
from mlic_fast.kernels.native import NativeBackend


class CudaBackend(NativeBackend):
    module_name = "mlic_fast._cuda"
    not_built = "mlic_fast._cuda is not built"

    def status(self) -> Status:
        return Status(built=False, usable=False, detail=self.not_built)

    def refusal(self, device: torch.device) -> str | None:
        return self.not_built

    def launch(self, call: Call, device: torch.device) -> None:
        raise RuntimeError(self.not_built)
