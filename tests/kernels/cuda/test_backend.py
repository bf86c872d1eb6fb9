"""Why the back end refuses, as far as that needs no CUDA runtime. inside/ has the rest."""

import pytest
import torch

from mlic_fast.kernels.cuda import CudaBackend

GPU = torch.device("cuda", 0)


def test_other_devices():
    assert "these are on cpu" in CudaBackend().refusal(torch.device("cpu"))


def test_rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert "ROCm" in CudaBackend().refusal(GPU)


def test_not_built(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(CudaBackend, "module_name", "mlic_fast._absent")
    backend = CudaBackend()
    assert backend.status() == {"built": False, "usable": False, "detail": backend.not_built}
    assert "nvcc" in backend.refusal(GPU)


def test_the_built_module_loads_with_or_without_a_gpu():
    backend = CudaBackend()
    if not backend.built:
        pytest.skip(backend.not_built)
    assert backend.load_failure is None
    status = backend.status()
    assert status["built"] and status["usable"] == torch.cuda.is_available(), status
