from importlib.util import find_spec

import pytest
import torch

import mlic_fast as mf
from mlic_fast.kernels import BACKENDS

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture
def interpreted():
    """The ops run on Triton's interpreter."""
    if reason := BACKENDS["triton"].refusal(torch.device("cpu")):
        pytest.skip(reason)
    torch.manual_seed(0)
    with mf.use_backend("triton"):
        yield
