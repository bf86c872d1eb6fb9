"""A stand-in for mlic_fast._cpu, whose kernels run in driver.cpp, as under qemu."""

import ctypes
import pkgutil
import struct
import subprocess
import threading
import types
import typing

import torch

from mlic_fast.graph import Csr
from mlic_fast.kernels import contracts
from mlic_fast.kernels.native import _DTYPES

GPU_STEPS = (contracts.CountEdges, contracts.WeighEdges)
KERNELS = [each for each in typing.get_args(contracts.Call) if each not in GPU_STEPS]
KERNELS += [contracts.Reweight, contracts.Transformer]


def contracts_in_cpp():
    """The text of contracts.inc. The structs of arguments.h have the fields of these classes."""
    lines = []
    for contract in (Csr, contracts.Attention, contracts.Linear, contracts.Peak, *KERNELS):
        fields = [*contract._fields, *["num_segments"] * (contract is Csr)]
        reads = " ".join(f"read(to.{name});" for name in fields)
        lines.append(f"void read({contract.__name__}& to) {{ {reads} }}")
    lines.append("void run(const std::string& kernel, const std::string& variant, Context on) {")
    for name in (kernel.__name__ for kernel in KERNELS):
        run = f"{name} call{{}}; read(call); dispatch(variant, call, on);"
        lines.append(f'if (kernel == "{name}") {{ {run} }}')
    return "\n".join([*lines, "}"])


def leaves(value):
    if not isinstance(value, tuple):
        return [value]
    own = [leaf for field in value for leaf in leaves(field)]
    return own + [len(value.segments)] if isinstance(value, Csr) else own  # noqa: RUF005


def content(tensor):
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def packed(value):
    if isinstance(value, torch.Tensor):
        return packed(_DTYPES.index(value.dtype)) + packed(content(value))
    if isinstance(value, bytes):
        return packed(len(value)) + value
    return struct.pack("<d", -1 if value is None else value)


class Remote(types.ModuleType):
    openmp = False

    def __init__(self, command):
        super().__init__("mlic_fast._cpu")
        self.__file__, self.lock = command[-1], threading.Lock()
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.variants, self.transformer_variants = (self.bytes().decode().split for _ in range(2))
        for kernel in KERNELS:
            setattr(self, kernel.__name__, self.launch)

    def number(self):
        return int(struct.unpack("<d", self.process.stdout.read(8))[0])

    def bytes(self):
        return self.process.stdout.read(self.number())

    def receive(self, tensor):
        if (sent := self.bytes()) != content(tensor):
            ctypes.memmove(tensor.data_ptr(), sent, len(sent))
        return tensor

    def launch(self, call, link, variant, threads):
        values = [type(call).__name__.encode(), variant.encode(), threads, *leaves(call)]
        with self.lock:
            self.process.stdin.write(b"".join(map(packed, values)))
            self.process.stdin.flush()
            refused, results = self.bytes().decode(), []
            for value in values:
                if isinstance(value, torch.Tensor):
                    self.receive(value)
            for _ in range(self.number()):
                make = link[1][self.number()]
                results.append(self.receive(make([self.number() for _ in range(self.number())])))
        if refused:
            is_name = refused.startswith("mlic_fast.")
            raise ValueError(pkgutil.resolve_name(refused) if is_name else refused)
        return results
