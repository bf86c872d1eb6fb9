"""The back ends that are compiled modules.

A module has one function per contract, under the contract's name. It reads addresses and sizes from
the contract, and asks for memory through a ``Link``, so it is not compiled against torch.
"""

import os
import warnings
from collections.abc import Callable
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from mlic_fast.graph import Graph
from mlic_fast.kernels.backend import Backend, Status
from mlic_fast.kernels.contracts import Call, NotCanonical, Reweight, Transformer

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
_CPU = torch.device("cpu")

Link = tuple[tuple[torch.dtype, ...], tuple[Callable[..., Tensor], ...]]
"""All that a module needs of torch: the dtypes, and for each a function from sizes to a tensor."""

# `new_empty` takes half the time of `torch.empty` with its keywords. `frombuffer` gives it a real
# tensor even if this module is first imported while torch traces with fake ones.
_CPU_LINK: Link = _DTYPES, tuple(torch.frombuffer(bytearray(8), dtype=d).new_empty for d in _DTYPES)


@cache
def link_to(device: torch.device) -> Link:
    return _DTYPES, tuple(partial(torch.empty, dtype=dtype, device=device) for dtype in _DTYPES)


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

    @cached_property
    def module(self) -> ModuleType:
        if isinstance(self._loaded, str):
            raise RuntimeError(self._loaded)
        return self._loaded

    @property
    def load_failure(self) -> str | None:
        return self._loaded if isinstance(self._loaded, str) else None


class CpuBackend(NativeBackend):
    """SIMD and threads. ``MLIC_FAST_CPU`` names a variant to run in place of the widest."""

    module_name = "mlic_fast._cpu"
    not_built = (
        "mlic_fast._cpu is not built: install a wheel, or install the package again with g++ or "
        "clang++ on the path, and with pip's --no-cache-dir"
    )

    @cached_property
    def variants(self) -> list[str]:
        """The instruction sets that are built and that this processor has, widest first."""
        return self.module.variants()

    @cached_property
    def variant(self) -> str:
        name = os.environ.get("MLIC_FAST_CPU") or self.variants[0]
        if name not in self.variants:
            raise ValueError(
                f"MLIC_FAST_CPU must be one of {', '.join(self.variants)} on this processor; "
                f"got {name!r}"
            )
        return name

    def status(self) -> Status:
        if self.load_failure:
            return Status(built=self.built, usable=False, detail=self.load_failure)
        threads = "" if self.module.openmp else ", on threads of its own"
        return Status(built=True, usable=True, detail=self.variant + threads)

    def refusal(self, device: torch.device) -> str | None:
        if device != _CPU and device.type != "cpu":  # the first test is quicker, but misses cpu:0
            return f"it runs on CPU tensors, and these are on {device}"
        return self._loaded if isinstance(self._loaded, str) else None

    def launch(self, call: Call, device: torch.device) -> None:
        self.run(call, self.variant, torch.get_num_threads())

    def run(self, call: Call | Transformer, variant: str, threads: int) -> None:
        getattr(self.module, type(call).__name__)(call, _CPU_LINK, variant, threads)

    def reweight(self, call: Reweight, device: torch.device) -> Graph:
        parts = self.module.Reweight(call, _CPU_LINK, self.variant, torch.get_num_threads())
        if not parts:
            raise NotCanonical
        return Graph._from_tensors(parts)
