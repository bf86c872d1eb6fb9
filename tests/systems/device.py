"""Builds device.cpp, and as a pytest plugin makes it torch's accelerator, named "standin"."""

import subprocess
import sys
import types
from pathlib import Path

import torch

NAME = "standin"


def build(folder):
    home, library = Path(torch.__file__).parent, folder / "device.so"
    command = ["g++", "-std=c++20", "-shared", "-fPIC", Path(__file__).with_suffix(".cpp")]
    command += [f"-I{home / 'include'}", f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu", "-o", library]
    subprocess.run(command, check=True)
    return library


def pytest_addoption(parser):
    parser.addoption("--device-library", required=True)


def pytest_configure(config):
    torch.ops.load_library(config.option.device_library)
    torch.utils.rename_privateuse1_backend(NAME)
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # The CPU draws its random numbers.
        manual_seed=torch.default_generator.manual_seed,
        manual_seed_all=torch.default_generator.manual_seed,
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
    )
    torch._register_device_module(NAME, module)
    assert sys.modules[module.__name__] is module
