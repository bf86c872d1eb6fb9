"""The variants with VNNI, which this processor may lack, with its instructions in plain C++."""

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
LANES = {"avx_vnni": 8, "avx512_vnni": 16}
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
@pytest.mark.parametrize("variant", LANES)
def test_an_emulated_variant_follows_the_reference(variant, tmp_path):
    if platform.machine() != "x86_64" or not shutil.which("g++"):
        pytest.skip("needs g++ on x86-64")
    flags = [f"-DMLIC_LANES={LANES[variant]}", "-DMLIC_VNNI", "-include", HERE / "emulated_vnni.h"]
    build = ["g++", "-std=c++17", "-O2", "-fopenmp", "-fno-strict-aliasing", "-ffp-contract=fast"]
    build += ["-Wall", "-Wextra", "-Werror", "-Wno-psabi", "-Wno-ignored-attributes", *flags]
    build += [f"-DMLIC_VARIANT={variant}", "-I", HERE.parents[2] / "csrc", HERE / "driver.cpp"]
    subprocess.run([*build, "-o", tmp_path / "driver"], check=True)
    for settings, limit in zip(CASES, (0.03, 0.004, 0.006), strict=True):
        given = case(**settings)
        found = computed([tmp_path / "driver"], given)
        assert errors(found, given.expected()).max() < limit
