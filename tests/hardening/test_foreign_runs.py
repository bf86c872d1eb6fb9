"""A run folder may come from anyone: opening it runs no code of its own, and fetches nothing."""

import pickle
import shutil
import socket
import sys
from types import SimpleNamespace

import pytest
import timm
import torch

import mlic_fast as mf
from mlic_fast.models import import_ml_gcn
from mlic_fast.runs.checkpoints import newest_checkpoint
from tests.hardening.common import edit, write_run


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


@pytest.fixture(autouse=True)
def nothing_is_fetched(monkeypatch):
    """The network and every loader by name are mocks. A swallowed call still fails the test."""
    calls = []

    def mock(*arguments, **keywords):
        calls.append(arguments)
        raise OSError("this is a mock")

    for owner, names in (
        (socket, ["getaddrinfo"]),
        (socket.socket, ["connect", "connect_ex"]),
        (timm.models._factory, ["load_model_config_from_hf", "load_model_config_from_path"]),
        (timm.models._builder, ["load_pretrained"]),
    ):
        for name in names:
            monkeypatch.setattr(owner, name, mock)
    encoders = SimpleNamespace(SentenceTransformer=mock)
    monkeypatch.setitem(sys.modules, "sentence_transformers", encoders)
    yield calls
    assert not calls


@pytest.fixture
def folder(tmp_path):
    return write_run(tmp_path, "ml_gcn")


@pytest.mark.parametrize("name", ["hf-hub:a/b", "local-dir:a", "resnet18.a1_in1k"])
def test_the_mocks_see_what_timm_would_fetch(nothing_is_fetched, name):
    with pytest.raises(OSError, match="mock"):
        timm.create_model(name, pretrained=True)
    assert nothing_is_fetched.pop()


@pytest.mark.parametrize(
    "name",
    [
        *["hf-hub:a/b", "hf_hub:a/b", "HF-HUB:a/b", "local-dir:{}", "{}", "timm/test_resnet"],
        *["test_resnet.hf-hub:a/b", "test_resnet.a/hf-hub:a/b", "test_resnet.local-dir:{}"],
    ],
)
def test_a_backbone_from_elsewhere_is_refused(folder, name):
    (folder / "config.json").write_text('{"architecture": "test_resnet"}')
    edit(folder, "model", backbone=name.format(folder))
    with pytest.raises(ValueError, match=r"run\.json.*(backbone|timm)"):
        mf.load(folder)


@pytest.mark.parametrize("option", ["pretrained", "checkpoint_path", "embeddings", "spec"])
def test_no_option_reaches_past_the_model(folder, option):
    edit(folder, "model", options={option: str(folder / "model.safetensors")})
    with pytest.raises(ValueError, match=f"no option '{option}'"):
        mf.load(folder)


def test_the_commands_run_and_fetch_nothing_that_the_folder_holds(
    cli, trained_run, squares, tmp_path
):
    run, trap = shutil.copytree(trained_run, tmp_path / "run"), Trap(tmp_path / "ran")
    for name in ("checkpoint.pt", "model.pt", "pytorch_model.bin"):
        torch.save(trap, run / name)
    for name in ("__init__.py", "hubconf.py", "ml_gcn.py", "test_resnet.py"):
        (run / name).write_text(f"import os; os.mkdir({str(trap.path)!r})")
    edit(run, "model", backbone="test_resnet.r160_in1k", pretrained=True)
    edit(run, "recipe", pretrained=True, backbone="hf-hub:a/b", embeddings="a/b")
    edit(run, "summary", embeddings="a/b")
    assert cli("predict", run, squares.with_name("000.png")).code == 0
    assert cli("evaluate", run, squares).code == 0
    assert not trap.path.exists()


@pytest.mark.parametrize("name", ["run.json", "model.safetensors", "evaluation.safetensors"])
def test_a_pickle_under_another_name_is_not_unpickled(folder, name):
    torch.save(Trap(folder / "ran"), folder / name)
    with pytest.raises(ValueError, match=f"{name} is .*damaged"):
        _ = mf.load(folder).evaluation
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("form", ["archive", "legacy", "pickle"])
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_code_in_a_checkpoint_is_not_run(tmp_path, monkeypatch, form):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # as old projects tell users to
    path, content = tmp_path / "checkpoint.pt", {"state_dict": Trap(tmp_path / "ran")}
    if form == "pickle":
        path.write_bytes(pickle.dumps(content))
    else:
        torch.save(content, path, _use_new_zipfile_serialization=form == "archive")
    with pytest.raises(ValueError, match="damaged"):
        newest_checkpoint(tmp_path)
    with pytest.raises(ValueError, match="nothing else is loaded"):
        import_ml_gcn(path, 3, torch.eye(3))
    assert not (tmp_path / "ran").exists()
