"""The CPU kernels, in every variant, under AddressSanitizer and UBSan."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlic_fast.kernels import BACKENDS
from tests.kernels import rebuilt

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++"),
]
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


def build(folder, *flags):
    options = {"CMAKE_BUILD_TYPE": "None", "CMAKE_CXX_COMPILER": "g++"}
    return rebuilt.build_module(folder, options | {"CMAKE_CXX_FLAGS": " ".join([*FLAGS, *flags])})


def sanitizing():
    # libstdc++ too, or the sanitizer does not find the function that throws exceptions.
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:malloc_context_size=0"
        ":quarantine_size_mb=16:redzone=64",  # a whole AVX-512 vector
    }


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    return build(tmp_path_factory.mktemp("sanitized"))


def test_the_ops_tests_run_clean(module):
    rebuilt.assert_tests_pass(module, **sanitizing())


def test_the_tiles_of_avx512_run_clean_on_a_processor_without_it(tmp_path):
    if BACKENDS["cpu"].variants[0] != "avx2":
        pytest.skip("needs a processor with AVX2 and without AVX-512")
    left_out = f"{rebuilt.ELSEWHERE} or baseline"
    rebuilt.assert_tests_pass(build(tmp_path, SIXTEEN_LANES), left_out=left_out, **sanitizing())


def test_one_element_too_many_is_reported(module):
    result = rebuilt.run_pytest(module, "tests/hardening/overrun.py", **sanitizing())
    assert "AddressSanitizer: heap-buffer-overflow" in result.stdout, result.stdout[-6000:]
