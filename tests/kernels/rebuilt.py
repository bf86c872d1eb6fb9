"""Builds the CPU kernels in another way, and runs their tests on that build in a new process.

In that process this file is a pytest plugin, which swaps the build in.
"""

import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = [
    "tests/ops",
    "tests/kernels/test_cpu.py",
    "tests/kernels/test_cpu_peak_scores.py",
    "tests/kernels/transformer/test_kernel.py",
    "tests/hardening/test_properties.py",
]
# The other back ends, and tests that spend their time in the compiler, the dispatcher or a profile.
ELSEWHERE = "triton or cuda or compiles or opcheck or registered or twentieth"


def cmake(source, folder, options):
    tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"MLIC_FAST_CUDA": "0", "PATH": tools}
    configure = ["cmake", "-G", "Ninja", "-S", source, "-B", folder]
    configure += [f"-D{name}={value}" for name, value in options.items()]
    subprocess.run(configure, env=environment, check=True)
    subprocess.run(["cmake", "--build", folder], env=environment, check=True)


def build_module(folder, options):
    """The path of mlic_fast._cpu, from the package's own CMake build."""
    import pybind11

    python = {"Python_EXECUTABLE": sys.executable, "pybind11_DIR": pybind11.get_cmake_dir()}
    cmake(ROOT, folder, options | python | {"CMAKE_LIBRARY_OUTPUT_DIRECTORY": folder})
    return next(folder.glob("_cpu*.so"))


def run_pytest(build, *arguments, **variables):
    """`build` is a module, or the command of a driver. The output is all in `stdout`."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += ["--capture=sys"]  # a sanitizer's report must outlive the process
    command += ["-p", __name__, f"--cpu-build={build}", *arguments]
    return subprocess.run(
        command,
        cwd=ROOT,
        env=environment | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def assert_tests_pass(build, tests=TESTS, *, left_out=ELSEWHERE, marks="not slow", **variables):
    result = run_pytest(build, *tests, "-m", marks, "-k", f"not ({left_out})", **variables)
    assert result.returncode == 0, result.stdout[-6000:]
    assert f"the CPU back end: {shlex.split(str(build))[-1]}" in result.stdout


def pytest_addoption(parser):
    parser.addoption("--cpu-build", required=True)


def pytest_configure(config):
    import torch  # noqa: F401 (first, so that the module shares its OpenMP)

    spec = importlib.util.spec_from_file_location("mlic_fast._cpu", config.option.cpu_build)
    if spec is None:
        from tests.kernels.systems.remote import Remote

        module = Remote(shlex.split(config.option.cpu_build))
        module.__spec__ = importlib.util.spec_from_loader(module.__name__, None)
    else:
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    sys.modules["mlic_fast._cpu"] = module


def pytest_terminal_summary(terminalreporter):
    from mlic_fast.kernels import BACKENDS

    terminalreporter.line(f"the CPU back end: {BACKENDS['cpu'].module.__file__}")
