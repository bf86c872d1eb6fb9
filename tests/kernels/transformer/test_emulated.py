"""The variants that this processor may lack: ARM's under qemu, and VNNI's in plain C++."""

import platform
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from mlic_fast.kernels import transformer as kernel
from tests.kernels.transformer.common import case, errors

HERE = Path(__file__).parent
ARM = "aarch64-linux-gnu-g++", ["qemu-aarch64", "-cpu", "max"]
X86 = "g++", []
VNNI = ["-DMLIC_VNNI", "-include", HERE / "emulated_vnni.h"]
FORMS = {
    "dotprod": (*ARM, ["-DMLIC_LANES=4", "-march=armv8.2-a+dotprod"]),
    "baseline": (*ARM, ["-DMLIC_LANES=4"]),
    "avx_vnni": (*X86, ["-DMLIC_LANES=8", *VNNI]),
    "avx512_vnni": (*X86, ["-DMLIC_LANES=16", *VNNI]),
}
CASES = [
    {"width": 48, "hidden": 600, "blocks": 2, "sides": (43, 44), "prefix": 5},
    {"wide": True, "sides": (12, 12), "sharpness": 4.0},
    {"hidden": 1048, "silent": [1]},
]


def computed(command, given):
    (batch, _, height, width), sizes = given.images.shape, given.sizes
    grid = -(-height // sizes.patch), -(-width // sizes.patch)
    counts = torch.tensor([*sizes[:6], batch, height, width, *grid, len(given.start)])
    arrays = counts, *kernel.packed(given.layers), given.images, given.start.T
    sent = b"".join(struct.pack("<q", a.nbytes) + a.numpy().tobytes() for a in arrays)
    out = subprocess.run(command, input=sent, stdout=subprocess.PIPE, check=True).stdout
    return torch.frombuffer(bytearray(out), dtype=torch.float32).view(batch, -1, sizes.width)


@pytest.mark.slow
@pytest.mark.parametrize("variant", FORMS)
def test_an_emulated_variant_follows_the_reference(variant, tmp_path):
    compiler, emulator, flags = FORMS[variant]
    if platform.machine() != "x86_64" or not all(map(shutil.which, [compiler, *emulator[:1]])):
        pytest.skip(f"needs x86-64, and {' with '.join([compiler, *emulator[:1]])}")
    build = [compiler, "-std=c++17", "-O2", "-static", "-fno-strict-aliasing", "-ffp-contract=fast"]
    build += ["-Wall", "-Wextra", "-Werror", "-Wno-psabi", "-Wno-ignored-attributes", *flags]
    build += [f"-DMLIC_VARIANT={variant}", "-I", HERE.parents[2] / "csrc", HERE / "driver.cpp"]
    subprocess.run([*build, "-o", tmp_path / "driver"], check=True)
    for settings, limit in zip(CASES, (0.03, 0.004, 0.006), strict=True):
        given = case(**settings)
        found = computed([*emulator, tmp_path / "driver"], given)
        assert errors(found, given.expected()).max() < limit
