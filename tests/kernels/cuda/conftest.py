import pytest

from tests.kernels.cuda.emulator import host


@pytest.fixture(scope="session")
def host_cache(request, tmp_path_factory):
    """Where the host build keeps its objects: in pytest's cache, so that a second run is quick."""
    if not host.SUPPORTED:
        pytest.skip("the CUDA emulator needs g++ on x86-64 Linux")
    cache = getattr(request.config, "cache", None)
    return cache.mkdir("cuda-emulator") if cache else tmp_path_factory.mktemp("cuda-emulator")
