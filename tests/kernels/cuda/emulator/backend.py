"""The `cuda` back end over the host build, on CPU tensors."""

import ctypes
from collections import Counter
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mlic_fast.kernels.cuda import CudaBackend

MAX_BLOCKS = 2**31 - 1
NAN, HUGE = 0xFFFFFFFF, 0x7F007F00  # in every floating-point type, and far out as an index


class Card(ctypes.Structure):
    """What emulator.cpp pretends to be, and what it last saw."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            "multiprocessors",
            "max_blocks",  # the grid's limit
            "last_blocks",  # only this many blocks at the end of a grid are run
            "reverse",  # the order of blocks, warps and lanes
            "shared_fill",  # the word that fresh shared memory holds
            "driver_version",
            "driver_error",  # these three are the cudaError_t to fail with, or 0
            "load_error",
            "launch_error",
            "launches",
            "device",
            "stream",
        )
    ]

    @contextmanager
    def set(self, **fields):
        before = {name: getattr(self, name) for name in fields}
        self.__init__(**fields)
        try:
            yield
        finally:
            self.__init__(**before)


def content(tensor):
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def moved(call, shift):
    """The call on copies that start `shift` elements into an allocation, and end where it ends."""

    def copy(tensor):
        result = torch.empty(shift + tensor.numel(), dtype=tensor.dtype)[shift:]
        ctypes.memmove(result.data_ptr(), tensor.data_ptr(), tensor.nbytes)
        return result

    return tree_map_only(torch.Tensor, copy, call)


class EmulatedBackend(CudaBackend):
    """Runs each call twice, under conditions that must not change one bit of the result."""

    built = True

    def __init__(self, path, multiprocessors):
        super().__init__()
        self._loaded = module_from_spec(spec := spec_from_file_location("_cuda", path))
        spec.loader.exec_module(self._loaded)
        self.card = Card.in_dll(ctypes.CDLL(path), "emulated_card")
        self.card.__init__(multiprocessors, MAX_BLOCKS, MAX_BLOCKS, False, NAN, 13000)
        self.calls = Counter()

    def refusal(self, device):
        return None if device.type == "cpu" else f"it is emulated on the CPU, not on {device}"

    def launch(self, call, device):
        name = type(call).__name__
        self.calls[name] += 1
        first, second = moved(call, 0), moved(call, 1)
        self.run(first, device, 0, 0)
        # Misaligned, backwards, and on a grid so small that each block takes many tasks.
        with self.card.set(reverse=True, shared_fill=HUGE, max_blocks=2):
            self.run(second, device, 0, 0)

        for tensor, one, other in zip(*map(tree_leaves, (call, first, second)), strict=True):
            if isinstance(tensor, torch.Tensor):
                if content(one) != content(other):
                    raise AssertionError(f"two schedules of {name} gave different bits")
                ctypes.memmove(tensor.data_ptr(), one.data_ptr(), tensor.nbytes)
