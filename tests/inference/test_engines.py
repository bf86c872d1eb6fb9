"""ONNX Runtime behind a Run: it agrees with torch, is chosen by the rule, and is never stale."""

import copy
import dataclasses
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import mlic_fast as mf
from mlic_fast.inference import hardware, store
from mlic_fast.inference.engines import choice, graph_cache
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.engines.in_onnx import OnnxExtractor
from mlic_fast.training import load_recipe, train
from tests.inference.common import small_run

pytestmark = pytest.mark.usefixtures("auto")


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def halved(function):
    return lambda x: function(x) / 2


def on_onnx(run, count=1):
    return isinstance(run.extractor(count), OnnxExtractor)


@pytest.fixture(scope="module")
def graph_file(trained_run, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLIC_FAST_CACHE", str(folder := tmp_path_factory.mktemp("warm")))
        assert on_onnx(mf.load(trained_run, engine="onnx"))
    return folder / store.FILE


@pytest.fixture
def warm(graph_file, auto):
    """The cache holds the graph of `trained_run`, in this file."""
    auto.mkdir()
    return shutil.copyfile(graph_file, auto / store.FILE)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "ml_gcn", "backbone": "test_vit", "class_token": 0.5, "image_size": 40},
        *[
            pytest.param(settings, marks=pytest.mark.slow)
            for settings in [
                *({"model": name} for name in ("linear", "ml_m_gat", "dfa", "csra", "ml_decoder")),
                {"model": "dfa", "stage": 2},
                {"model": "sk_fusion", "image_size": 128},
                {"model": "mlcnn_if", "backbone": "", "freeze_backbone": False},
                {"model": "linear", "backbone": "test_convnext", "pooling": "regions"},
            ]
        ],
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_every_model_agrees_with_torch(squares, tmp_path, settings):
    folder, images = small_run(squares, tmp_path / "run", fused=False, **settings), squares.parent
    plain = mf.load(folder, engine="torch")
    for engine in ("onnx", "auto"):  # the first converts, and the second finds the cached graph
        run = mf.load(folder, engine=engine)
        assert on_onnx(run) and not on_onnx(plain)
        close(run.probabilities(images), plain.probabilities(images))
        close(run.embed(images), plain.embed(images))
        kept = {"feature_cache": tmp_path / engine} if settings["model"] != "mlcnn_if" else {}
        for _ in range(2):  # the second reads the cache
            found = run.logits(images, **kept).sigmoid()
            torch.testing.assert_close(found, plain.probabilities(images), atol=0.01, rtol=0)
    if plain.recipe["options"].get("pooling") == "peaks":
        ours, theirs = (r.predict(images, top_k=1, where=True) for r in (run, plain))
        close(*(torch.tensor([[*row.values()] for row in rows]) for rows in (ours, theirs)))


def test_auto_converts_only_for_a_large_job(trained_run, auto, set_threads):
    set_threads(4)
    run = mf.load(trained_run)
    assert not on_onnx(run, 999) and not auto.exists()
    assert on_onnx(run, 1000) and on_onnx(mf.load(trained_run), 1)


def test_one_thread_or_several_give_the_same_scores(trained_run, squares, warm, set_threads):
    set_threads(2)
    run, paths = mf.load(trained_run), mf.data.find_images(squares.parent)[:5]
    close(torch.cat([run.logits(path) for path in paths]), run.logits(paths))


def test_a_cached_graph_spares_the_import_of_timm(trained_run, squares, warm):
    script = """
import sys
from mlic_fast.cli import app
app(sys.argv[1:], standalone_mode=False)
assert "onnxruntime" in sys.modules and "timm" not in sys.modules
"""
    command = ["predict", trained_run, squares.with_name("000.png"), "--engine", "onnx"]
    subprocess.run([sys.executable, "-c", script, *command], check=True)


@pytest.mark.parametrize("cut", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_damaged_graph_is_rebuilt(trained_run, squares, warm, cut):
    content = bytearray(warm.read_bytes())
    content[len(content) // 2] ^= 1
    warm.write_bytes(content[:100] if cut else content)
    found = mf.load(trained_run, engine="onnx").logits(squares.parent)
    close(found, mf.load(trained_run, engine="torch").logits(squares.parent))
    assert on_onnx(mf.load(trained_run))


def test_other_weights_or_libraries_never_get_the_graph(trained_run, warm, tmp_path, monkeypatch):
    from safetensors.torch import load_file, save_file

    other = shutil.copytree(trained_run, tmp_path / "other")
    assert on_onnx(mf.load(other))
    state = load_file(other / "model.safetensors")
    state["backbone.conv1.0.weight"] = -state["backbone.conv1.0.weight"]
    save_file(state, other / "model.safetensors")
    assert not on_onnx(mf.load(other))
    monkeypatch.setattr(graph_cache, "version", lambda name: "0")
    assert not on_onnx(mf.load(trained_run))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.backbone.conv1[0].weight.data.neg_(),
        lambda model: (w := model.backbone.conv1[0].weight.data).copy_(w.flip(1)),
        lambda model: model.backbone.layer1.register_forward_hook(lambda _, __, out: out / 2),
        lambda model: setattr(model.backbone, "act1", nn.Tanh()),
        lambda model: setattr(model.backbone.bn1, "eps", 1.0),
        lambda model: setattr(b := model.backbone, "forward_features", halved(b.forward_features)),
        lambda model: next(model.head.parameters()).data.mul_(2),
    ],
    ids=["weights", "order", "hook", "layer", "setting", "method", "head"],
)
@pytest.mark.parametrize("engine", ["auto", "onnx"])
@pytest.mark.filterwarnings("ignore:This run goes on in torch")
def test_predictions_follow_a_change_to_the_model(trained_run, squares, warm, change, engine):
    run, plain = mf.load(trained_run, engine=engine), mf.load(trained_run, engine="torch")
    before = run.logits(squares.parent)
    assert on_onnx(run) and run.model.backbone is not None
    assert on_onnx(run, 10**6) == (engine == "onnx")
    for each in (run, plain):
        change(each.model)
    close(after := run.logits(squares.parent), plain.logits(squares.parent))
    assert (after - before).abs().max() > 0.01


@pytest.mark.parametrize("to", ["meta", torch.float64])
def test_a_model_that_has_moved_stays_on_torch(trained_run, warm, to):
    run = mf.load(trained_run, engine="onnx")
    run.model.to(to)
    with pytest.warns(UserWarning, match="changed or moved") as caught:
        assert not on_onnx(run) and not on_onnx(run)
    assert len(caught) == 1


def test_a_given_module_neither_reads_nor_fills_the_cache(trained_run, squares, warm):
    module, before = mf.load(trained_run).model, warm.read_bytes()
    module.backbone.act1 = nn.Tanh()
    plain = mf.load(trained_run, model=module)
    assert not on_onnx(plain, 10**6)
    run = mf.load(trained_run, model=module, engine="onnx")
    close(run.logits(squares.parent), plain.logits(squares.parent))
    assert on_onnx(run) and warm.read_bytes() == before


def test_a_model_that_is_built_late_can_be_trained(trained_run, warm):
    run = mf.load(trained_run)
    with torch.inference_mode():
        model = run.model
    assert not any(weight.is_inference() for weight in model.parameters())


def test_a_run_can_be_copied(trained_run, squares, warm):
    run = mf.load(trained_run)
    expected = run.logits(squares.parent)
    for twin in (pickle.loads(pickle.dumps(run)), copy.deepcopy(run), dataclasses.replace(run)):
        assert on_onnx(twin, 10**6)
        close(twin.logits(squares.parent), expected)


def test_the_engines_share_a_feature_cache(trained_run, warm):
    keys = {mf.load(trained_run, engine=name).extractor(1).key for name in ("onnx", "torch")}
    assert len(keys) == 1


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        return self.layer(x if x.mean() > 0 else -x)


def test_a_network_that_does_not_convert_stays_on_torch(squares, tmp_path, auto):
    data, recipe = mf.read_labels(squares), load_recipe(epochs=1, image_size=32, model="linear")
    model = mf.create_model("linear", data.names, backbone=Branching())
    expected = train(data, tmp_path / "run", recipe, model=model).logits(data.paths)
    run = mf.load(tmp_path / "run", backbone=Branching(), engine="onnx")
    with pytest.warns(UserWarning, match="stays on torch") as caught:
        assert all(torch.equal(run.logits(data.paths), expected) for _ in range(2))
    assert len(caught) == 1 and not auto.exists()


def test_a_cache_that_is_full_or_cannot_be_written(trained_run, warm, monkeypatch):
    graph, notes = mf.load(trained_run).engine.converted, []
    monkeypatch.setattr(graph_cache, "_MOST_BYTES", 2.5 * len(graph.graph))
    for source in "abc":
        facts = dataclasses.replace(graph.facts, source=source)
        graph_cache.keep(Converted(graph.graph, facts), print)
        assert graph_cache.cached("a", 32) is not None
    assert [graph_cache.cached(source, 32) is None for source in "bc"] == [True, False]
    monkeypatch.setenv("MLIC_FAST_CACHE", str(warm))
    graph_cache.keep(graph, notes.append)
    assert "cannot be kept" in notes[0]


def test_a_processor_with_bfloat16_scores_in_float32(squares, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "half_precision", lambda device: torch.bfloat16)
    run = mf.load(small_run(squares, tmp_path / "run", half_maps=False, val_fraction=0.2))
    assert run.autocast is None
    close(run.logits(run.evaluation.paths), run.evaluation.logits)


def test_a_large_jpeg_is_decoded_at_a_reduced_size_in_every_form(trained_run, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(50, 60, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((480, 400)).save(path := tmp_path / "large.jpg")
    run, reduced = mf.load(trained_run), mf.load_image(path, min_side=48)
    assert run.preprocessing.min_side == 48 and reduced.size == (60, 50)
    expected, full = run.logits(reduced), run.logits(mf.load_image(path))
    assert torch.equal(run.logits(path), expected) and not torch.equal(expected, full)
    assert torch.equal(run.logits(path.read_bytes()), expected)
    run.preprocessing = dataclasses.replace(run.preprocessing, min_side=None)
    assert torch.equal(run.logits(path), full)


def test_a_large_frozen_run_extracts_through_onnx(squares, tmp_path, monkeypatch, auto):
    monkeypatch.setattr(choice, "is_worth_converting", lambda images: images >= 48)
    plain = mf.load(small_run(squares, tmp_path / "plain", onnx=False))
    assert not auto.exists()
    run = mf.load(small_run(squares, tmp_path / "run"))
    assert on_onnx(run)
    torch.testing.assert_close(run.evaluation.logits, plain.evaluation.logits, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "tensorrt"}, "engine must be one of auto, torch, onnx, int8"),
        ({"engine": "onnx", "device": "meta"}, "runs on the CPU"),
        ({"engine": "onnx", "half_precision": True}, "needs the torch engine"),
        ({"engine": "int8"}, "has no int8 backbone"),
    ],
)
def test_refusals(trained_run, options, message):
    with pytest.raises(ValueError, match=message):
        mf.load(trained_run, **options)
