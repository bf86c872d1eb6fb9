"""The CPU kernels, in every variant, under AddressSanitizer and UBSan."""

import pytest

from tests.hardening import sanitized

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not sanitized.SUPPORTED, reason="needs Linux and g++"),
]
# The other back ends, and tests that spend their time in the compiler or the dispatcher.
ELSEWHERE = "triton or cuda or compiles or opcheck or registered"


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    return sanitized.build(tmp_path_factory.mktemp("sanitized"))


def test_the_ops_tests_run_clean(module):
    tests = ["tests/ops", "tests/kernels/test_cpu.py", "tests/hardening/test_properties.py"]
    result = sanitized.run_pytest(module, *tests, "-m", "not slow", "-k", f"not ({ELSEWHERE})")
    assert result.returncode == 0, result.stdout[-6000:]
    assert f"sanitized: {module}" in result.stdout


def test_one_element_too_many_is_reported(module):
    result = sanitized.run_pytest(module, "tests/hardening/overrun.py")
    assert "AddressSanitizer: heap-buffer-overflow" in result.stdout, result.stdout[-6000:]
