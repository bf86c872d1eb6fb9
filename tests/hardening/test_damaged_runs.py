"""Damaged run folders, of the kinds that fuzzing looks for. Each is refused by name, and soon."""

import json
import os

import pytest
import safetensors.torch
import torch

import mlic_fast as mf
from mlic_fast.models import restore_model
from mlic_fast.nn import GraphBuffer
from tests.hardening.common import edit, write_run
from tests.models.common import LABELS


@pytest.mark.parametrize(
    ("model", "section", "changes", "message"),
    [
        ("linear", "model", {"labels": 10**12}, "list the labels"),
        ("ml_gcn", "model", {"options": {"hidden": [10**9]}}, "far larger"),
        ("ml_gcn", "model", {"options": {"hidden": 10**400}}, "far larger"),
        ("ml_m_gat", "model", {"options": {"heads": 10**9}}, "far larger"),
        ("dfa", "model", {"options": {"dim": 4, "joint_layers": 10**9}}, "far larger"),
        ("csra", "model", {"options": {"heads": 10**9}}, "heads must be one of"),
        ("csra", "model", {"options": {"lam": 10**400}}, "too large"),
        ("ml_decoder", "model", {"options": {"dim": 8, "feed_forward": 10**9}}, "far larger"),
        ("ml_decoder", "model", {"options": {"dim": 8 * 10**400}}, "far larger"),
        ("linear", "preprocessing", {"size": 10**9}, "size"),
        ("linear", "preprocessing", {"size": True}, "size"),
        ("mlcnn_if", "preprocessing", {"size": 1}, "too small"),
        ("linear", "preprocessing", {"mean": [float("nan")] * 3}, "mean"),
        ("linear", "preprocessing", {"mean": [10**400] * 3}, "too large"),
        ("linear", "preprocessing", {"std": [1e-50] * 3}, "std"),
    ],
)
def test_a_description(tmp_path, monkeypatch, model, section, changes, message):
    monkeypatch.setattr("mlic_fast.models._budget._SPARE", 0)  # or the layers take a second
    edit(write_run(tmp_path, model), section, **changes)
    with pytest.raises(ValueError, match=rf"run\.json is damaged.*{message}"):
        mf.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backbone", "options"),
    [
        ("sk_fusion", "vgg16", {"width": 8, "hidden": 8}),
        ("dfa", "resnet152", {"stage": 0, "image_layers": 0, "joint_layers": 1}),
    ],
)
def test_a_backbone_that_drops_most_of_its_layers_is_not_too_large(name, backbone, options):
    model = mf.create_model(name, LABELS, backbone=backbone, pretrained=False, **options)
    assert restore_model(model.config, model.state_dict()).config == model.config


@pytest.mark.parametrize("model", ["ml_gcn", "ml_m_gat"])
def test_a_graph_of_other_labels(tmp_path, model):
    path = write_run(tmp_path, model) / "model.safetensors"
    other = GraphBuffer(mf.Graph.from_dense(torch.eye(3))).state_dict(
        prefix="head.wrapped.adjacency."
    )
    weights = safetensors.torch.load(path.read_bytes())
    assert other.keys() <= weights.keys()
    safetensors.torch.save_file(weights | other, path)
    with pytest.raises(ValueError, match=r"damaged.*graph"):
        mf.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, b"[" * 10**5 + b"\n") for name in ("run.json", "metrics.jsonl")),
        ("evaluation.json", b"{}"),
        ("evaluation.json", json.dumps({"paths": [1, 2], "held_out": True}).encode()),
        ("evaluation.safetensors", safetensors.torch.save({"logits": torch.zeros(2, 5)})),
        ("evaluation.safetensors", safetensors.torch.save({"logits": torch.zeros(3)})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_file(tmp_path, name, content):
    (write_run(tmp_path, "linear") / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        run = mf.load(tmp_path)
        _ = run.history, run.evaluation


def test_a_pipe_in_place_of_a_file_is_not_waited_for(tmp_path):
    run = mf.load(write_run(tmp_path, "linear"))
    for name in ("metrics.jsonl", "evaluation.json", "model.safetensors"):
        (tmp_path / name).unlink()
        os.mkfifo(tmp_path / name)
    assert (run.history, run.evaluation) == ([], None)
    with pytest.raises(ValueError, match=r"model\.safetensors is missing"):
        mf.load(tmp_path)


def test_a_summary_without_its_keys(tmp_path):
    file = write_run(tmp_path, "linear") / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"summary": {}}))
    with pytest.raises(ValueError, match="no summary with 'finished'"):
        mf.load(tmp_path)


def test_a_setting_from_a_later_release_names_that_release(tmp_path):
    file = write_run(tmp_path, "linear") / "run.json"
    edit(tmp_path, "preprocessing", crop=True)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"mlic_fast_version": "99.0"}))
    with pytest.raises(ValueError, match=r"needs mlic_fast 99\.0.*crop"):
        mf.load(tmp_path)
