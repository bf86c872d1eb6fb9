"""The CPU kernels as other systems build them: for ARM, by clang as on macOS, and for Windows."""

import platform
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch

import mlic_fast as mf
from mlic_fast.kernels import BACKENDS
from tests.kernels import rebuilt
from tests.kernels.systems import remote
from tests.kernels.transformer.common import case

HERE = Path(__file__).parent
pytestmark = pytest.mark.slow


def need(*programs):
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("these stand in for other systems on x86-64 Linux")
    if not all(map(shutil.which, programs)):
        pytest.skip(f"needs {' and '.join(programs)}")


def cross_build(folder, system, processor, compiler, **options):
    (folder / "contracts.inc").write_text(remote.contracts_in_cpp())
    options |= {"CMAKE_SYSTEM_NAME": system, "CMAKE_SYSTEM_PROCESSOR": processor}
    options |= {"CMAKE_CXX_COMPILER": compiler, "CMAKE_BUILD_TYPE": "Release"}
    rebuilt.cmake(HERE, folder, options)


def test_the_ops_and_the_transformer_are_right_on_arm(tmp_path):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    static = {"CMAKE_EXE_LINKER_FLAGS": "-static"}
    cross_build(tmp_path, "Linux", "aarch64", "aarch64-linux-gnu-g++", **static)
    for processor, variants in {"max": "dotprod baseline", "cortex-a53": "baseline"}.items():
        module = remote.Remote(["qemu-aarch64", "-cpu", processor, tmp_path / "driver"])
        module.process.communicate()
        assert module.transformer_variants() == variants.split()
    rebuilt.assert_tests_pass(f"qemu-aarch64 -cpu max {tmp_path / 'driver'}")


def test_clang_without_openmp_is_right_and_uses_the_cores(tmp_path):
    need("clang++")
    trial = ["clang++", "-stdlib=libc++", "-fsyntax-only", "-xc++", "-"]
    if subprocess.run(trial, input=b"#include <thread>", capture_output=True).returncode:
        pytest.skip("needs libc++")
    options = {"CMAKE_CXX_COMPILER": "clang++", "CMAKE_CXX_FLAGS": "-stdlib=libc++"}
    module = rebuilt.build_module(tmp_path, options | {"MLIC_FAST_WERROR": "1"})
    assert b"omp_get_thread_num" not in module.read_bytes()
    threads = f"{__file__}::test_a_second_thread_takes_part_of_the_work"
    sharing = "tests/hardening/test_concurrency.py"
    sharing += "::test_python_threads_share_inputs_and_get_the_same_bits"
    rebuilt.assert_tests_pass(module)
    rebuilt.assert_tests_pass(module, [threads, sharing], marks="")


def test_the_kernels_compile_and_link_for_windows(tmp_path):
    need("clang++", "x86_64-w64-mingw32-g++-posix")
    ask = ["x86_64-w64-mingw32-g++-posix", "-print-libgcc-file-name"]
    mingw = Path(subprocess.check_output(ask, text=True).strip()).parent
    headers = [mingw / "include/c++", mingw / "include/c++/x86_64-w64-mingw32"]
    options = {
        "CMAKE_CXX_COMPILER_TARGET": "x86_64-w64-mingw32",
        "CMAKE_CXX_FLAGS": " ".join(["-nostdinc++", *(f"-isystem {each}" for each in headers)]),
        "CMAKE_EXE_LINKER_FLAGS": f"-L{mingw} -static -pthread",
        "CMAKE_CXX_FLAGS_RELEASE": "-O0",  # nothing here runs it
    }
    cross_build(tmp_path, "Windows", "AMD64", "clang++", **options)
    program = (tmp_path / "driver.exe").read_bytes()
    assert program.startswith(b"MZ") and b"avx512_vnni" in program


@pytest.mark.parametrize("kernel", ["op", "transformer"])
def test_a_second_thread_takes_part_of_the_work(set_threads, kernel):
    """By processor time, which does not depend on how busy the machine is."""
    set_threads(2)
    x, weight = torch.randn(64, 256, 384), torch.randn(2000, 384)
    given = case(256, 4, 1024, blocks=4, sides=(96, 96), batch=8)
    run = {"op": lambda: mf.ops.peak_scores(x, weight), "transformer": lambda: given.fused(2)}
    assert BACKENDS["cpu"].status()["usable"]
    before = time.thread_time(), time.process_time()
    for _ in range(5):
        run[kernel]()
    assert time.thread_time() - before[0] < 0.85 * (time.process_time() - before[1])
