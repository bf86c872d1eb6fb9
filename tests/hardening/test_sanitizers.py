"""The CPU kernels, in every variant, under AddressSanitizer and UBSan."""

import pytest

from mlic_fast.kernels import BACKENDS
from tests.hardening import sanitized

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not sanitized.SUPPORTED, reason="needs Linux and g++"),
]
# The other back ends, and tests that spend their time in the compiler, the dispatcher or a profile.
ELSEWHERE = "triton or cuda or compiles or opcheck or registered or twentieth"
TESTS = [
    "tests/ops",
    "tests/kernels/test_cpu.py",
    "tests/kernels/test_cpu_peak_scores.py",
    "tests/kernels/transformer/test_kernel.py",
    "tests/hardening/test_properties.py",
]


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    return sanitized.build(tmp_path_factory.mktemp("sanitized"))


def assert_clean(module, left_out):
    result = sanitized.run_pytest(module, *TESTS, "-m", "not slow", "-k", f"not ({left_out})")
    assert result.returncode == 0, result.stdout[-6000:]
    assert f"sanitized: {module}" in result.stdout


def test_the_ops_tests_run_clean(module):
    assert_clean(module, ELSEWHERE)


def test_the_tiles_of_avx512_run_clean_on_a_processor_without_it(tmp_path):
    if BACKENDS["cpu"].variants[0] != "avx2":
        pytest.skip("needs a processor with AVX2 and without AVX-512")
    assert_clean(sanitized.build(tmp_path, sanitized.SIXTEEN_LANES), f"{ELSEWHERE} or baseline")


def test_one_element_too_many_is_reported(module):
    result = sanitized.run_pytest(module, "tests/hardening/overrun.py")
    assert "AddressSanitizer: heap-buffer-overflow" in result.stdout, result.stdout[-6000:]
