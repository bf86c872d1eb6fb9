"""An exported file gives the run's probabilities, without this package."""

import dataclasses
import json
import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import mlic_fast as mf
from examples.serve_onnx import Classifier, open_image
from mlic_fast.data import Preprocessing, eval_transform
from mlic_fast.inference import exporting
from tests.models.common import MODELS, image_size, perturbed, small_model

# The quick suite has the trained run, which stands for every folded head, and these.
QUICK = ("mlcnn_if",)


def run_of(name, trained_run, **options):
    """The trained run, with another model in it."""
    model = perturbed(small_model(name, **options)).eval()
    preprocessing = Preprocessing(image_size(name), (0.4, 0.5, 0.6), (0.2, 0.3, 0.4), "bilinear")
    run = mf.load(trained_run, "cpu")
    run.model, run.preprocessing, run.thresholds = model, preprocessing, torch.rand(5)
    run.calibration = None
    return run


@pytest.fixture
def pictures(squares):
    return sorted(squares.parent.glob("*.png"))[:33]


def assert_onnx_matches(run, path, pictures):
    classifier = Classifier(str(path))
    for batch in (pictures[:1], pictures):
        found = classifier.probabilities(
            [open_image(picture, classifier.preprocessing) for picture in batch]
        )
        assert_close(torch.from_numpy(found), run.probabilities(batch), rtol=0, atol=1e-4)


def test_the_command_writes_onnx_and_its_description(cli, trained_run, pictures, tmp_path):
    path, run = tmp_path / "new folder" / "model.onnx", mf.load(trained_run)
    outcome = cli("export", trained_run, path)
    assert outcome.code == 0, outcome.err
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.onnx.json"]
    assert "model.onnx.json" in outcome.out and "[batch, 3, 32, 32]" in outcome.err
    assert_onnx_matches(run, path, pictures)

    description = json.loads(path.with_name("model.onnx.json").read_text())
    assert (description["format_version"], description["labels"]) == (1, run.labels)
    assert description["thresholds"] == run.thresholds.tolist()
    assert Preprocessing(**description["preprocessing"]) == run.preprocessing
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert json.loads(session.get_modelmeta().custom_metadata_map["mlic_fast"]) == description
    assert session.get_inputs()[0].shape == ["batch", 3, 32, 32]
    assert session.get_outputs()[0].shape == ["batch", 3]
    onnx.checker.check_model(path)
    assert b".py" not in path.read_bytes().replace(b"pytorch", b"")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(pytest.param(n, {}, marks=[] if n in QUICK else pytest.mark.slow) for n in MODELS),
        ("ml_gcn", {"pooling": "regions"}),
        pytest.param("csra", {"affine": True}, marks=pytest.mark.slow),
        pytest.param("ml_decoder", {"heads": 16}, marks=pytest.mark.slow),
        pytest.param("sk_fusion", {"shortcut": True}, marks=pytest.mark.slow),
    ],
)
def test_onnxruntime_gives_the_runs_probabilities(name, options, trained_run, pictures, tmp_path):
    run = run_of(name, trained_run, **options)
    exporting.export(run, tmp_path / "model.onnx")
    assert_onnx_matches(run, tmp_path / "model.onnx", pictures)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext", "mobilenetv3_small_050"])
def test_other_families_export(backbone, trained_run, pictures, tmp_path):
    run = run_of("linear", trained_run, backbone=backbone, pooling="max")
    exporting.export(run, tmp_path / "model.onnx")
    assert_onnx_matches(run, tmp_path / "model.onnx", pictures)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "mlcnn_if" else pytest.mark.slow) for n in MODELS]
)
def test_a_program_holds_only_torchs_own_ops(name, trained_run, pictures, tmp_path):
    run, extras = run_of(name, trained_run), {"mlic_fast": ""}
    exporting.export(run, tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2", extra_files=extras)
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    assert extras["mlic_fast"] == (tmp_path / "model.pt2.json").read_text()
    transform = eval_transform(run.preprocessing)
    images = torch.stack([transform(mf.load_image(picture)) for picture in pictures])
    assert_close(program.module()(images), run.probabilities(pictures), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_program_runs_where_this_package_cannot_be_imported(trained_run, tmp_path):
    exporting.export(run_of("mlcnn_if", trained_run), tmp_path / "model.pt2")
    script = (
        "import sys, torch; sys.modules.update(mlic_fast=None, timm=None);"
        "print(*torch.export.load('model.pt2').module()(torch.zeros(4, 3, 16, 16)).shape)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split() == [
        b"4",
        b"5",
    ]


@pytest.mark.parametrize("existing", ["model.pt2", "model.pt2.json"])
def test_an_existing_file_is_kept(cli, trained_run, tmp_path, existing):
    (tmp_path / existing).write_text("mine")
    outcome = cli("export", trained_run, tmp_path / "model.pt2")
    assert outcome.code == 2 and f"{existing} already exists" in outcome.err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_overwrite_replaces_a_file_only_with_a_right_one(cli, trained_run, tmp_path, monkeypatch):
    path = tmp_path / "model.pt2"
    path.write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(exporting, "_write_program", lambda *_: lambda x: torch.ones(len(x), 3))
        outcome = cli("export", trained_run, path, "--overwrite")
    assert outcome.code == 2 and "nothing was written" in outcome.err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    assert cli("export", trained_run, path, "--overwrite").code == 0
    assert torch.export.load(path).module()(torch.zeros(1, 3, 32, 32)).shape == (1, 3)


def test_pictures_that_are_gone_or_broken_are_left_out_of_the_trial(trained_run, tmp_path):
    run, broken = mf.load(trained_run, "cpu"), tmp_path / "broken.png"
    broken.write_text("no picture")
    paths = [tmp_path / "gone.png", broken, *run.evaluation.paths[:2]]
    run.evaluation = dataclasses.replace(run.evaluation, paths=paths)
    written = exporting.export(run, tmp_path / "model.pt2")
    assert written.own_pictures == 2 and written.difference < 1e-4


def test_mistakes_are_named(cli, trained_run, tmp_path):
    assert ".onnx (ONNX) or .pt2" in cli("export", trained_run, tmp_path / "model.pb").err
    assert "not a run folder" in cli("export", tmp_path, tmp_path / "model.onnx").err
    assert not any(tmp_path.iterdir())


def test_weights_past_onnxs_limit_go_into_a_second_file(
    trained_run, pictures, tmp_path, monkeypatch
):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 1)
    written = exporting.export(run := mf.load(trained_run), tmp_path / "model.onnx")
    assert "model.onnx.data" in [file.name for file in written.files]
    assert_onnx_matches(run, tmp_path / "model.onnx", pictures)
