"""The back ends that are compiled modules.

A module has one function per contract, under the contract's name. It reads addresses and sizes from
the contract, and asks ``torch.empty`` for scratch memory, so it needs no link to torch.
"""

import os
import warnings
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mlic_fast.graph import Csr, Graph
from mlic_fast.kernels.backend import Backend, Status
from mlic_fast.kernels.contracts import Call, Reweight

# In the order of `DType` in csrc/common/types.h.
_DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.int8,
    torch.uint8,
    torch.bool,
)


def _allocate(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(count, dtype=dtype, device=device)


class NativeBackend(Backend):
    module_name: str
    not_built: str

    @property
    def built(self) -> bool:
        return find_spec(self.module_name) is not None

    @cached_property
    def _loaded(self) -> ModuleType | str:
        """The module, or why there is none."""
        if not self.built:
            return self.not_built
        try:
            return import_module(self.module_name)
        except ImportError as error:
            reason = f"{self.module_name} failed to load: {error}"
        warnings.warn(reason, RuntimeWarning, stacklevel=1)
        return reason

    @property
    def module(self) -> ModuleType:
        if isinstance(self._loaded, str):
            raise RuntimeError(self._loaded)
        return self._loaded

    @property
    def load_failure(self) -> str | None:
        return self._loaded if isinstance(self._loaded, str) else None

    def run(self, call: Call | Reweight, device: torch.device, *where: Any) -> list[Tensor]:
        """Call the module. ``where`` is what it needs beyond the call, such as a stream."""
        kernel = getattr(self.module, type(call).__name__)
        return kernel(call, (_DTYPES, _allocate, device), *where)


class CpuBackend(NativeBackend):
    """SIMD and threads. ``MLIC_FAST_CPU`` names a variant to run in place of the widest."""

    module_name = "mlic_fast._cpu"
    not_built = "mlic_fast._cpu is not built: install the package with pip"

    @cached_property
    def variants(self) -> list[str]:
        """The instruction sets that are built and that this processor has, widest first."""
        return self.module.variants()

    @cached_property
    def variant(self) -> str:
        return os.environ.get("MLIC_FAST_CPU") or self.variants[0]

    def status(self) -> Status:
        if self.load_failure:
            return Status(built=self.built, usable=False, detail=self.load_failure)
        self._check_variant()
        threads = "" if self.module.openmp else ", on one thread: built without OpenMP"
        return Status(built=True, usable=True, detail=self.variant + threads)

    def refusal(self, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"it runs on CPU tensors, and these are on {device}"
        if not self.load_failure:
            self._check_variant()
        return self.load_failure

    def _check_variant(self) -> None:
        if self.variant not in self.variants:
            raise ValueError(
                f"MLIC_FAST_CPU must be one of {', '.join(self.variants)} on this processor; "
                f"got {self.variant!r}"
            )

    def launch(self, call: Call, device: torch.device) -> None:
        self.run(call, device, self.variant, torch.get_num_threads())

    def reweight(self, call: Reweight, device: torch.device) -> Graph:
        weight, indices = self.run(call, device, self.variant, torch.get_num_threads())
        edges = weight.shape[0]
        csr = (call.labels + 1, edges, edges)
        edge_index, *parts = indices.split_with_sizes((2 * edges, *csr, *csr))
        return Graph(
            edge_index.view(2, edges), weight, Csr.build(*parts[:3]), Csr.build(*parts[3:])
        )
