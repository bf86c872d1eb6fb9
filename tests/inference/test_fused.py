"""The engine ``fused``, from training to every way of scoring."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest
import timm
import torch

import mlic_fast as mf
from mlic_fast.inference.engines import fused
from mlic_fast.kernels import BACKENDS, transformer
from mlic_fast.training import load_recipe, train
from tests.inference.common import small_run
from tests.training.common import HOLD_OUT, assert_same_run, stop_in_epoch_2

VIT = {"backbone": "test_vit", "image_size": 72, "half_maps": False} | HOLD_OUT

pytestmark = pytest.mark.skipif(not fused.runs_under("auto"), reason="has only the portable form")


@pytest.fixture(autouse=True)
def on_a_cpu(auto):
    pass


@pytest.fixture
def folder(squares, tmp_path):
    return small_run(squares, tmp_path / "run", **VIT)


def close(found, expected, limit=1e-4):
    torch.testing.assert_close(found, expected, atol=limit, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"class_token": 0.5, "model": "ml_gcn"},
        {"model": "csra"},
        {"freeze_backbone": False, "lr": 1e-3},
    ],
)
def test_a_new_run_is_scored_by_what_predict_runs(squares, tmp_path, settings):
    folder = small_run(squares, tmp_path / "run", **VIT | settings)
    run, exact = mf.load(folder), mf.load(folder, engine="torch")
    paths = run.evaluation.paths
    assert run.uses_fused and not exact.uses_fused and run.engine.fused.record["pictures"] == 4
    close(run.logits(paths), run.evaluation.logits)
    assert 1e-4 < (run.probabilities(paths) - exact.probabilities(paths)).abs().max() < 0.1
    assert torch.cosine_similarity(run.embed(paths), exact.embed(paths)).min() > 0.999


@pytest.mark.parametrize("cached", [False, True])
def test_scores_have_the_same_bits_at_any_batch_size_and_thread_count(
    folder, squares, set_threads, tmp_path, cached
):
    paths, cache = mf.read_labels(squares).paths[:21], tmp_path / "features" if cached else None
    run = mf.load(folder)
    logits, chances = run.logits(paths, feature_cache=cache), run.probabilities(paths)
    labels = run.predict(paths, threshold=0)
    for threads, size in [(1, 1), (2, 5), (3, 32)]:
        set_threads(threads)
        run = mf.load(folder)
        assert run.logits(paths, batch_size=size, feature_cache=cache).equal(logits)
        assert run.predict(paths, batch_size=size, threshold=0) == labels
        assert torch.cat([run.probabilities(path) for path in paths]).equal(chances)


def test_predicting_needs_neither_timm_nor_onnx_runtime(folder, squares):
    script = """
import sys, mlic_fast as mf
assert mf.load(sys.argv[1]).predict(sys.argv[2], top_k=1, where=True)
assert not {"timm", "onnxruntime", "torchvision", "scipy.special"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, folder, squares.with_name("000.png")], check=True)


def test_a_run_stored_without_it_predicts_as_it_did_until_it_is_asked(cli, squares, tmp_path):
    folder = small_run(squares, tmp_path / "run", **VIT, fused=False)
    run, asked = mf.load(folder), mf.load(folder, engine="fused")
    paths = run.evaluation.paths
    assert not run.uses_fused and run.logits(paths).equal(
        mf.load(folder, engine="torch").logits(paths)
    )
    assert asked.uses_fused and asked.engine.fused.record["pictures"] == 4
    assert 0 < (asked.probabilities(paths) - run.probabilities(paths)).abs().max() < 0.1
    close(mf.analysis.held_out_scores(asked).logits[:], asked.logits(paths))
    assert cli("predict", folder, paths[0], "--engine", "fused").code == 0
    later = train(mf.read_labels(squares), tmp_path / "later", load_recipe(epochs=1), init=folder)
    assert not later.uses_fused


def test_another_backbone_stays_as_it_is_with_the_reason(cli, trained_run, squares):
    outcome = cli("predict", trained_run, squares.with_name("000.png"), "--engine", "fused")
    assert outcome.code == 0 and "predicts as it did" in outcome.err and "ResNet" in outcome.err
    assert "fused" not in json.loads((trained_run / "run.json").read_text())


def test_a_changed_backbone_goes_to_torch(folder):
    run = mf.load(folder)
    paths = run.evaluation.paths
    before = run.logits(paths)
    assert run.model and run.logits(paths).equal(before)
    with torch.no_grad():
        run.model.backbone.norm.weight.mul_(2)
    with pytest.warns(UserWarning, match="goes on in torch"):
        assert (run.logits(paths) - before).abs().max() > 0.1
    assert not run.uses_fused


def test_the_portable_form_is_taken_only_by_name(folder, monkeypatch):
    monkeypatch.setattr(transformer, "variant", lambda: "baseline")
    assert not mf.load(folder).uses_fused and mf.load(folder, engine="fused").uses_fused


def test_the_precision_that_a_backbone_needs_is_stored(squares, tmp_path):
    torch.manual_seed(0)
    network = timm.create_model("test_vit").requires_grad_(False)
    mlp = network.blocks[2].mlp
    mlp.fc1.bias[0], mlp.fc2.weight[:, 0] = 30.0, 0.0
    mlp.fc2.weight.mul_(100)
    timm.models.save_for_hf(network, tmp_path / "network")
    settings = VIT | {"backbone": f"local-dir:{tmp_path / 'network'}", "pretrained": True}
    run = mf.load(small_run(squares, tmp_path / "run", **settings))
    assert "blocks.2.mlp.fc2" in run.engine.fused.network.wide
    assert any("12 bits" in note for note in run.summary["notes"])
    close(run.logits(run.evaluation.paths), run.evaluation.logits)

    later = train(
        mf.read_labels(squares), tmp_path / "later", load_recipe(epochs=1), init=run.folder
    )
    assert later.engine.fused.record == run.engine.fused.record


def test_going_on_from_a_run_that_had_no_use_of_it(squares, tmp_path, monkeypatch):
    monkeypatch.setenv("MLIC_FAST_ENGINE", "torch")
    folder, data = small_run(squares, tmp_path / "run", **VIT), mf.read_labels(squares)
    monkeypatch.delenv("MLIC_FAST_ENGINE")
    assert not train(data, tmp_path / "a", load_recipe(epochs=1), init=folder).uses_fused
    assert train(data, tmp_path / "b", load_recipe(epochs=1, fused=True), init=folder).uses_fused


def test_without_the_native_module_everything_is_in_float32(folder, squares, tmp_path, monkeypatch):
    monkeypatch.setitem(vars(BACKENDS["cpu"]), "_loaded", "it failed to load")
    with mf.use_backend("reference"):
        assert not mf.load(small_run(squares, tmp_path / "other", **VIT)).uses_fused
        with pytest.warns(UserWarning, match="failed to load"):
            assert mf.load(folder, engine="fused").predict(squares.with_name("000.png"), top_k=1)


def test_a_stopped_run_resumes_to_the_same_bits(squares, tmp_path):
    data, recipe = (
        mf.read_labels(squares),
        load_recipe(**VIT, pretrained=False, epochs=3, freeze_backbone=True),
    )
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "a", recipe, track=stop_in_epoch_2)
    assert mf.load(tmp_path / "a").uses_fused
    assert_same_run(
        train(data, tmp_path / "a", recipe, resume=True), train(data, tmp_path / "b", recipe)
    )


def test_runs_on_other_pictures_share_the_feature_cache(folder, squares, tmp_path):
    recipe = load_recipe(**VIT, pretrained=False, epochs=1, freeze_backbone=True)
    other = train(mf.read_labels(squares).subset(range(20)), tmp_path / "other", recipe)
    runs = mf.load(folder), other, mf.load(folder, engine="torch")
    first, second, exact = (run.extractor(1).key for run in runs)
    assert first == second != exact


def test_export_states_its_gap_to_predict(folder, tmp_path):
    run, exact = mf.load(folder), mf.load(folder, engine="torch")
    result, paths = mf.inference.export(run, tmp_path / "model.pt2"), run.evaluation.paths[:8]
    gap = (run.probabilities(paths) - exact.probabilities(paths)).abs().max()
    assert 1e-4 < gap <= result.difference + 1e-5 < 0.1


def test_a_copy_of_a_run_predicts_the_same(folder, squares):
    run, path = mf.load(folder), squares.with_name("000.png")
    assert run.logits(path).equal(pickle.loads(pickle.dumps(run)).logits(path))


@pytest.mark.parametrize(
    "change", [{"form": {}}, {"form": None}, {"wide": 3}, {"patch": "a"}, {"class_token": None}]
)
def test_a_damaged_record_is_named(cli, folder, squares, tmp_path, change):
    file = shutil.copytree(folder, tmp_path / "copy") / "run.json"
    description = json.loads(file.read_text())
    file.write_text(json.dumps(description | {"fused": description["fused"] | change}))
    outcome = cli("predict", file.parent, squares.with_name("000.png"), "--where")
    assert outcome.code == 2 and "run.json is damaged" in outcome.err
