"""int8 backbones: their arithmetic, the gate on accuracy, and what is stored."""

import dataclasses
import json
import re
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import nn

import mlic_fast as mf
from mlic_fast._progress import untracked
from mlic_fast.data import Preprocessing
from mlic_fast.inference import export, quantize, quantizing
from mlic_fast.inference.engines import converting
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.engines.converting import convert
from mlic_fast.inference.int8.candidates import candidates, features, graph_inputs, relative_error
from mlic_fast.inference.int8.rounding import WEIGHT_LIMIT, rounded
from tests.fixtures import TINY
from tests.inference.common import small_run

pytestmark = pytest.mark.usefixtures("auto")


@pytest.fixture(scope="module")
def quantized_folder(trained_run, squares, tmp_path_factory):
    folder = shutil.copytree(trained_run, tmp_path_factory.mktemp("int8") / "run")
    quantize(mf.load(folder, "cpu"), mf.read_labels(squares), max_drop=100)
    return folder


@pytest.fixture
def quantized(quantized_folder, tmp_path):
    return shutil.copytree(quantized_folder, tmp_path / "quantized")


def versions(backbone, squares, size=32):
    torch.manual_seed(0)
    model = mf.create_model("linear", 3, backbone=backbone, pretrained=False)
    exact = convert(model, Preprocessing(size), "")
    inputs = graph_inputs(mf.data.find_images(squares.parent), Preprocessing(size))
    return exact, inputs[32:], candidates(exact, inputs[:32], untracked)


@pytest.mark.parametrize("groups", [1, 2])
def test_rounding_beats_the_nearest_on_inputs_that_go_together(groups):
    torch.manual_seed(0)
    rows = torch.randn(groups, 6, 32)
    x = torch.randn(groups, 32, 4) @ torch.randn(groups, 4, 500) + 0.1 * torch.randn(
        groups, 32, 500
    )
    blocks = x.reshape(2 * groups, 16, 500)
    whole, steps = rounded(rows, blocks @ blocks.mT, torch.zeros(6 * groups))
    assert whole.dtype == torch.int8 and whole.abs().max() == WEIGHT_LIMIT
    steps = steps.view(groups, 6, 1)
    ours, nearest = whole.view_as(rows) * steps, (rows / steps).round() * steps
    assert ((ours - rows) @ x).norm() < 0.6 * ((nearest - rows) @ x).norm()


@pytest.mark.parametrize(
    "backbone",
    [
        "test_vit",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("test_resnet", "test_convnext", "test_efficientnet", "test_byobnet")
        ),
    ],
)
def test_features_stay_close(squares, backbone):
    exact, trial, found = versions(backbone, squares, 64)
    first = next(found)
    onnx.checker.check_model(onnx.load_from_string(first.graph), full_check=True)
    assert first.facts.int8["int8_share"] > 0.5
    assert 0 < relative_error(features(first.graph, trial), features(exact.graph, trial)) < 0.1


def test_no_processor_saturates(quantized_folder, squares):
    """ONNX's own evaluator sums in 32 bits, as a processor with VNNI does."""
    graph = Converted.read(quantized_folder / "int8.safetensors").graph
    model = onnx.load_from_string(graph)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    weights = [constants[n.input[3]] for n in model.graph.node if n.op_type == "QLinearConv"]
    assert 2 * 255 * max(int(np.abs(w).max()) for w in weights) < 2**15
    (image,) = graph_inputs([squares.with_name("000.png")], Preprocessing(32))
    expected = ReferenceEvaluator(model).run(None, {"images": image})
    assert relative_error(features(graph, [image]), expected) < 0.02


def test_the_sensitive_layers_are_the_first_to_stay_in_float32(squares, monkeypatch):
    monkeypatch.setattr(converting, "TOLERANCE", 1e-2)  # this network is hard on float32 too
    torch.manual_seed(0)
    layers = [nn.Conv2d(3 if i == 0 else 8, 8, 3, padding=1) for i in range(10)]
    with torch.no_grad():
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight)
            layer.bias.zero_()
        # The small values between layers 4 and 5 ride on a large one, and bytes lose them.
        layers[4].bias += 300
        layers[5] = nn.Conv2d(8, 8, 1)
        layers[5].bias.copy_(-300 * layers[5].weight.sum((1, 2, 3)))
    network = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))
    exact, trial, found = versions(network, squares)
    expected, (first, second, *rest) = features(exact.graph, trial), found
    errors = [relative_error(features(each.graph, trial), expected) for each in (first, second)]
    assert second.facts.int8["float_layers"] == 2 and errors[1] < errors[0] / 4
    assert all(each.facts.int8["int8_share"] >= 0.5 for each in rest)


def test_the_gate_takes_the_first_version_that_qualifies(cli, quantized, squares, monkeypatch):
    def scores(*values):
        each = iter(values)
        monkeypatch.setattr(
            quantizing.metrics, "evaluate", lambda *_, **__: {"mAP": next(each, 0.5)}
        )

    before = {file.name: file.read_bytes() for file in quantized.iterdir()}
    scores(0.9, 0.88, 0.89)
    refused = cli("quantize", quantized, squares)
    assert refused.code == 2 and "the best loses 1.00" in refused.err
    assert {file.name: file.read_bytes() for file in quantized.iterdir()} == before

    scores(0.9, 0.88, 0.896)
    result = json.loads(cli("quantize", quantized, squares, "--json").out)
    assert result["float_layers"] == 2 and result["drop"] == pytest.approx(0.4)
    assert (quantized / "model.safetensors").read_bytes() == before["model.safetensors"]


def test_the_reported_drop_is_that_of_the_stored_backbone(quantized_folder, squares):
    report = Converted.read(quantized_folder / "int8.safetensors").facts.int8
    held_out = np.random.default_rng(0).permutation(48)[report["calibration_images"] :]
    data = mf.read_labels(squares).subset(held_out)
    for engine, key in {"int8": "int8_mAP", "torch": "float_mAP"}.items():
        logits = mf.load(quantized_folder, engine=engine).logits(data.paths)
        assert 100 * mf.metrics.evaluate(logits, data.targets)["mAP"] == pytest.approx(report[key])


def test_auto_prefers_int8_and_the_float_engines_do_not(cli, quantized, trained_run, squares):
    def scored(folder, *flags):
        return cli("predict", folder, squares.parent, "--json", "--top-k", 3, *flags)

    exact, preferred = scored(trained_run), scored(quantized)
    assert scored(quantized, "--engine", "torch").out == exact.out != preferred.out
    assert scored(quantized, "--engine", "int8").out == preferred.out and "int8" in preferred.err
    assert not mf.load(quantized, engine="onnx").uses_int8


def test_a_feature_cache_keeps_int8_apart(quantized, squares, tmp_path):
    for engine in ("torch", "int8"):
        run = mf.load(quantized, engine=engine)
        cached = run.logits(squares.parent, feature_cache=tmp_path / "kept")
        torch.testing.assert_close(cached, run.logits(squares.parent), atol=1e-4, rtol=0)


@pytest.mark.parametrize("fault", ["cannot be read", "other weights"])
def test_a_damaged_or_stale_backbone_is_named_and_never_used(quantized, squares, tmp_path, fault):
    file = quantized / "int8.safetensors"
    stored = Converted.read(file)
    Converted(stored.graph, dataclasses.replace(stored.facts, source="other")).write(file)
    if fault == "cannot be read":
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.warns(UserWarning, match=fault):
        run = mf.load(quantized)
    exact = mf.load(quantized, engine="torch")
    assert torch.equal(run.logits(squares.parent), exact.logits(squares.parent))
    with pytest.raises(ValueError, match=fault):
        mf.load(quantized, engine="int8")
    with pytest.raises(ValueError, match=fault):
        export(exact, tmp_path / "model.onnx", int8=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"backbone": "test_vit"},
        pytest.param({"model": "sk_fusion", "image_size": 128}, marks=pytest.mark.slow),
    ],
    ids=["products", "convolutions"],
)
def test_train_and_export_and_no_score_depends_on_its_batch(squares, tmp_path, settings):
    settings = settings | {"int8": True, "half_maps": False, "val_fraction": 0.2}
    run = mf.load(small_run(squares, tmp_path / "run", **settings))
    paths = run.evaluation.paths
    assert run.uses_int8
    torch.testing.assert_close(run.logits(paths), run.evaluation.logits, atol=1e-4, rtol=0)
    alone = torch.cat([run.probabilities(path) for path in paths])
    torch.testing.assert_close(run.probabilities(paths), alone, atol=1e-6, rtol=0)

    graph = run.engine.converted.graph
    assert Converted.read(quantize(run, mf.read_labels(squares), max_drop=100).file).graph == graph

    export(run, tmp_path / "model.onnx", int8=True)
    assert json.loads((tmp_path / "model.onnx.json").read_text())["int8"] is True
    onnx.checker.check_model(tmp_path / "model.onnx")
    images = np.concatenate(graph_inputs(paths, run.preprocessing))
    loud = np.concatenate([images, 50 * images[:1]])
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": loud})[0]
    torch.testing.assert_close(torch.from_numpy(found[:-1]), alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "int8"),
    [(["m.onnx"], True), (["m.onnx", "--no-int8"], False), (["m.pt2"], False)],
)
def test_export_follows_predict_and_states_its_gap_to_it(cli, quantized, tmp_path, arguments, int8):
    file, run = tmp_path / arguments[0], mf.load(quantized)
    outcome = cli("export", quantized, file, *arguments[1:])
    assert ("backbone in int8" in outcome.err, "in float32" in outcome.err) == (int8, not int8)
    assert json.loads(file.with_name(f"{file.name}.json").read_text()).get("int8", False) == int8
    paths = run.evaluation.paths[:8]
    images = np.concatenate(graph_inputs(paths, run.preprocessing))
    if file.suffix == ".onnx":
        found = torch.tensor(onnxruntime.InferenceSession(file).run(None, {"images": images})[0])
    else:
        found = torch.export.load(file).module()(torch.tensor(images))
    gap = (found - run.probabilities(paths)).abs().max()
    stated = float(re.search(r"8 pictures of the run, they are within (\S+)", outcome.err)[1])
    assert gap <= 1.05 * stated + 1e-6 and (stated < 1e-4) == int8


def test_export_states_no_gap_that_only_generated_inputs_gave(
    cli, quantized, tmp_path, monkeypatch
):
    monkeypatch.setattr(mf.inference.Run, "_own_pictures", lambda *_: [])
    said = " ".join(cli("export", quantized, tmp_path / "m.pt2").err.split())
    assert "was not measured" in said and "are within" not in said


def test_a_run_that_predicts_in_float32_is_exported_so(quantized, tmp_path):
    changed = mf.load(quantized)
    with torch.no_grad():
        next(changed.model.backbone.parameters()).mul_(2)
    with pytest.warns(UserWarning, match="goes on in torch"):
        written = export(changed, tmp_path / "m.onnx")
    assert not written.int8 and written.difference < 1e-4


def test_quantize_asks_for_new_thresholds_only_for_a_goal(cli, quantized, squares):
    def asks():
        return "run thresholds again" in cli("quantize", quantized, squares, "--max-drop", 100).err

    assert cli("calibrate", quantized).code == 0
    assert cli("thresholds", quantized, "--set", "red=0.2").code == 0 and not asks()
    assert cli("thresholds", quantized, "--recall", 0.2).code == 0 and asks()


def test_mistakes_get_one_message(cli, trained_run, quantized, squares, tmp_path):
    few = tmp_path / "few.csv"
    few.write_text(f"image,labels\n{squares.with_name('000.png')},red\n")
    for arguments, message in [
        (["export", trained_run, tmp_path / "a.onnx", "--int8"], "has no int8 backbone"),
        (["export", quantized, tmp_path / "a.pt2", "--int8"], "only as ONNX"),
        (["train", squares, "--out", tmp_path / "new", *TINY, "--int8"], "--freeze-backbone"),
        (["quantize", quantized, few], "cannot show what int8 costs"),
    ]:
        outcome = cli(*arguments)
        assert outcome.code == 2 and message in outcome.err
    assert not (tmp_path / "new").exists()
