"""Builds mlic_fast._cpu with AddressSanitizer and UBSan, and runs tests on it in a new process.

In that process this file is a pytest plugin, which swaps the module in.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SUPPORTED = sys.platform == "linux" and shutil.which("g++")
FLAGS = [
    "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all",
    f'-include "{Path(__file__).with_name("masked_access.h")}"',
    # These shorten the build.
    "-Og -g1 -fno-sanitize-address-use-after-scope",
    "--param=asan-instrumentation-with-call-threshold=0",
]
# Every variant then has the lanes and the tiles of AVX-512, in instructions that it can run.
# -Wp puts its flag after the build's own.
SIXTEEN_LANES = "-UMLIC_LANES -DMLIC_LANES=16 -Wp,-UMLIC_VNNI"


def build(folder, *flags, source=ROOT):
    """The module's path. It is the package's own CMake build, with other flags."""
    import pybind11

    options = {
        "CMAKE_BUILD_TYPE": "None",
        "CMAKE_CXX_COMPILER": "g++",
        "CMAKE_CXX_FLAGS": " ".join([*FLAGS, *flags]),
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": folder,
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"MLIC_FAST_CUDA": "0", "PATH": tools}
    configure = ["cmake", "-G", "Ninja", "-S", source, "-B", folder]
    configure += [f"-D{name}={value}" for name, value in options.items()]
    subprocess.run(configure, env=environment, check=True)
    subprocess.run(["cmake", "--build", folder], env=environment, check=True)
    return next(folder.glob("_cpu*.so"))


def run_pytest(module, *arguments):
    """pytest with `module` as the CPU back end. Its output is all in `stdout`."""
    # libstdc++ too, or the sanitizer does not find the function that throws exceptions.
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")} | {
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:malloc_context_size=0"
        ":quarantine_size_mb=16:redzone=64",  # a whole AVX-512 vector
        "CUDA_VISIBLE_DEVICES": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += ["--capture=sys"]  # a sanitizer's report must outlive the process
    command += ["-p", __name__, f"--sanitized-module={module}", *arguments]
    return subprocess.run(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def pytest_addoption(parser):
    parser.addoption("--sanitized-module", required=True)


def pytest_configure(config):
    import torch  # noqa: F401 (first, so that the module shares its OpenMP)

    spec = importlib.util.spec_from_file_location("mlic_fast._cpu", config.option.sanitized_module)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def pytest_terminal_summary(terminalreporter):
    from mlic_fast.kernels import BACKENDS

    terminalreporter.line(f"sanitized: {BACKENDS['cpu'].module.__file__}")
