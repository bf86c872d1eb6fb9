"""Whole jobs on the stand-in device. test_devices.py runs this file in a process of its own."""

import json

import numpy as np
import pytest
import torch

import mlic_fast as mf
from mlic_fast.inference import devices
from mlic_fast.inference.engines import in_fused, in_onnx
from mlic_fast.training import load_recipe, loop, train
from tests.fixtures import make_squares
from tests.models.common import MODELS, SMALL, image_size
from tests.systems.device import NAME


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return mf.read_labels(make_squares(tmp_path_factory.mktemp("data"), 20))


@pytest.fixture(autouse=True)
def steps(monkeypatch):
    """The devices on which training steps were taken. No backbone is downloaded."""
    from mlic_fast.models import backbones

    seen, step, create = set(), loop.Trainer._take_step, backbones._create_timm_model

    def watched(trainer, batches):
        seen.add(trainer._device.type)
        step(trainer, batches)

    monkeypatch.setattr(loop.Trainer, "_take_step", watched)
    monkeypatch.setattr(backbones, "_create_timm_model", lambda n, _, s: create(n, False, s))
    return seen


def recipe(name="linear", **settings):
    backbone = {} if name == "mlcnn_if" else {"backbone": "test_resnet"}
    small = {"image_size": image_size(name), "epochs": 1, **backbone, **SMALL[name]}
    return load_recipe(model=name, **small | settings)


def assert_the_cpu_agrees(run, **inputs):
    assert run.device.type == NAME
    on_cpu = mf.load(run.folder, "cpu", engine="torch")
    torch.testing.assert_close(run.logits(**inputs), on_cpu.logits(**inputs), rtol=1e-3, atol=1e-3)


def test_it_refuses_what_it_should_and_is_chosen():
    x = torch.ones(3, device=NAME)
    with pytest.raises(TypeError, match="no float64"):
        x.double()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    assert devices.default_device().type == NAME


@pytest.mark.parametrize(
    ("name", "frozen"),
    [(n, frozen) for n in MODELS for frozen in (False, True) if (n, frozen) != ("mlcnn_if", True)],
)
def test_every_model_trains(data, tmp_path, steps, name, frozen):
    run = train(data, tmp_path / "run", recipe(name, freeze_backbone=frozen), workers=0)
    assert steps == {NAME}
    assert_the_cpu_agrees(run, images=data.paths)


def test_a_loop_of_the_users_own(data):
    def results(device):
        torch.manual_seed(0)
        targets, features = data.targets.to(device), torch.randn(len(data), 8).to(device)
        counts = mf.ops.cooccurrence(targets).to_dense().to(device)
        heads = [
            mf.create_head(name, 3, 8, cooccurrence=counts).to(device).eval()
            for name in ("ml_gcn", "ml_m_gat", "neighbours")
        ]
        logits = sum(head(features) for head in heads)
        loss = mf.CostSensitiveLoss(targets.sum(0))(logits, targets)
        thresholds = torch.full([3], 0.4, device=device)
        figures = mf.metrics.evaluate(
            logits.sigmoid(),
            targets,
            threshold=thresholds,
            probabilities=True,
            counts=targets.sum(0),
        )
        votes = mf.metrics.average_precision((logits > 0).int(), targets)
        return loss.item(), figures["mAP"], figures["CF1"], votes.mean().item()

    assert results(NAME) == pytest.approx(results("cpu"), rel=1e-4)


def test_many_labels_train_from_features(tmp_path, steps):
    random = np.random.default_rng(0)
    targets, features = random.random((300, 210)) < 0.05, random.random((300, 16), np.float32)
    data = mf.LabelSet.from_targets(map(str, range(300)), targets, [f"l{i}" for i in range(210)])
    run = train(data, tmp_path / "run", features=features)
    assert steps == {NAME} and run.model.name == "neighbours"
    assert_the_cpu_agrees(run, features=features)


def test_the_commands(cli, tmp_path, steps):
    table, run = make_squares(tmp_path, 40), tmp_path / "run"
    other, picture = make_squares(tmp_path / "other", 12, seed=1), tmp_path / "000.png"
    small = ["--backbone", "test_vit", "--image-size", "32", "--epochs", "1"]
    for command in (
        ["train", table, "--out", run, *small],
        ["train", other, "--out", tmp_path / "next", "--init", run, "--epochs", "1"],
        ["train", table, "--out", tmp_path / "loose", "--missing-labels", *small],
        ["evaluate", run, other],
        ["predict", run, picture, "--where"],
        ["audit", run, table],
        ["calibrate", run, other],
        ["suggest", run, other.parent, "--top-k", "3"],
        ["similar", run, picture, table],
        ["compare", run, tmp_path / "loose", "--data", other],
        ["report", run, other],
        ["export", run, tmp_path / "model.pt2"],
        ["demo", "--scenes", "40", "--epochs", "1"],
    ):
        outcome = cli(*command)
        assert outcome.code == 0, (command, outcome.err)
    assert steps == {NAME}


def test_the_flag_and_the_variable_choose(cli, tmp_path, steps, monkeypatch):
    def chosen(*flags):
        return json.loads(cli("info", "--json", *flags).out)["device"]

    small = ["--backbone", "test_resnet", "--image-size", "32", "--epochs", "1", "--no-report"]
    table = make_squares(tmp_path, 12)
    assert cli("train", table, "--out", tmp_path / "run", *small, "--device", "cpu").code == 0
    assert steps == {"cpu"} and chosen() == NAME
    refused = cli("predict", tmp_path / "run", tmp_path, "--device", NAME, "--engine", "onnx")
    assert refused.code == 2 and f"runs on the CPU, not on {NAME}" in refused.err
    monkeypatch.setenv("MLIC_FAST_DEVICE", "cpu")
    assert (chosen(), chosen("--device", "auto"), chosen("--device", NAME)) == ("cpu", NAME, NAME)


@pytest.mark.parametrize(
    ("engine", "extractor"), [("onnx", in_onnx.OnnxExtractor), ("fused", in_fused.FusedExtractor)]
)
def test_an_engine_that_the_variable_names_is_heeded(
    data, tmp_path, steps, monkeypatch, engine, extractor
):
    counts, stage = [], extractor.stage
    monkeypatch.setattr(extractor, "stage", lambda *given: counts.append(given[2]) or stage(*given))
    monkeypatch.setenv("MLIC_FAST_ENGINE", engine)
    run = train(data, tmp_path / "run", recipe(backbone="test_vit", image_size=32))
    assert steps == {NAME} and len(data) in counts
    counts.clear()
    run.predict(data.paths[:3])
    assert run.device.type == "cpu" and counts == [3]
    assert mf.load(run.folder, NAME).device.type == NAME
