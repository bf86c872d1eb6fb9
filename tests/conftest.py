import os
import signal

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:  # Triton reads this when a kernel is defined
    os.environ.setdefault("TRITON_INTERPRET", "1")

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# A shell's background job ignores Ctrl-C, and the commands that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("tests.backends", "tests.ops.common")

from tests.backends import backend  # noqa: E402, F401
from tests.fixtures import cli, own_registries, squares, trained_run  # noqa: E402, F401


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """No test reads or fills the user's folder of converted backbones."""
    os.environ["MLIC_FAST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def auto(monkeypatch, tmp_path):
    """The engine `auto` on a CPU. Gives its cache, which starts empty."""
    monkeypatch.delenv("MLIC_FAST_ENGINE", raising=False)
    monkeypatch.setenv("MLIC_FAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MLIC_FAST_DEVICE", "cpu")
    return tmp_path / "cache"


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        name = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if name in ("triton", "cuda") and not HAS_GPU and item.get_closest_marker("wide"):
            item.add_marker(pytest.mark.slow)
        if name in ("cpu-avx512", "cpu-baseline") and item.get_closest_marker("traced"):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
