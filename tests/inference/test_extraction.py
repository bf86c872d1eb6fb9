import re
import shutil

import pytest
import torch

from mlic_fast.data import Preprocessing, eval_transform, load_image
from mlic_fast.inference import batching, store
from mlic_fast.inference.engines import extractor, in_torch
from mlic_fast.models import create_model

SMALL = Preprocessing(64)


def build(name="linear", seed=0, **options):
    torch.manual_seed(seed)
    counts = torch.eye(3, dtype=torch.int64)
    return create_model(
        name, 3, backbone="test_resnet", pretrained=False, cooccurrence=counts, **options
    )


def extract_features(model, paths, preprocessing, cache=None, batch_size=32):
    fields = {"batch_size": batch_size, "cache": cache and store.Store(cache)}
    return in_torch.TorchExtractor(
        model=model, head=model.head, preprocessing=preprocessing, **fields
    ).features(paths)


def plainly(model, paths, preprocessing=SMALL):
    images = torch.stack([eval_transform(preprocessing)(load_image(path)) for path in paths])
    return model.eval().frozen_features(images).detach()


@pytest.fixture
def paths(squares, tmp_path):
    return [shutil.copy(path, tmp_path) for path in sorted(squares.parent.glob("*.png"))[:5]]


@pytest.mark.parametrize("limit", [batching.MAX_BYTES_IN_MEMORY, 0], ids=["memory", "disk"])
def test_features_are_the_eval_mode_ones(paths, monkeypatch, limit):
    monkeypatch.setattr(batching, "MAX_BYTES_IN_MEMORY", limit)
    model = build().train()
    extracted = extract_features(model, paths, SMALL, batch_size=2)
    assert model.training
    assert extracted.untyped_storage().resizable() == bool(limit)  # a mapped file is not
    torch.testing.assert_close(extracted, plainly(model, paths))


def test_other_models_and_splits_share_the_cache(paths, tmp_path):
    first = extract_features(build(), paths[:4], SMALL, cache=tmp_path / "cache")
    model, computed = build("ml_gcn", hidden=8), []
    model.backbone.conv1.register_forward_hook(lambda _, __, out: computed.append(len(out)))
    second = extract_features(model, paths[::-1], SMALL, cache=tmp_path / "cache")
    assert computed == [1]
    assert torch.equal(second.flip(0)[:4], first)


@pytest.mark.parametrize(
    "change", ["weights", "pooling", "size", "mean", "image", "damage", "zeros"]
)
def test_the_cache_is_never_stale(paths, tmp_path, change):
    cache = tmp_path / "cache"
    extract_features(build(), paths, SMALL, cache=cache)
    model = build(seed=int(change == "weights"), pooling="max" if change == "pooling" else "avg")
    others = {"size": Preprocessing(32), "mean": Preprocessing(64, mean=(0, 0, 0))}
    preprocessing = others.get(change, SMALL)
    if change == "image":
        load_image(paths[0]).rotate(90).save(paths[0])
    content = (cache / store.FILE).read_bytes()
    if change == "zeros":  # in the middle of each image's features
        damaged = re.sub(rb"(?s)(NUMPY.{200}).{8}", lambda found: found[1] + bytes(8), content)
        assert damaged != content
        (cache / store.FILE).write_bytes(damaged)
    if change == "damage":
        (cache / store.FILE).write_bytes(content[: len(content) // 2])
    torch.testing.assert_close(
        extract_features(model, paths, preprocessing, cache=cache),
        plainly(model, paths, preprocessing),
    )


def test_a_file_that_is_saved_over_during_extraction_spoils_no_entry(paths, tmp_path, monkeypatch):
    original, resized = shutil.copy(paths[0], tmp_path / "original.png"), extractor.resized

    def after_an_edit(path, steps):
        shutil.copy(paths[1], path)
        return resized(path, steps)

    with monkeypatch.context() as patch:
        patch.setattr(extractor, "resized", after_an_edit)
        extract_features(build(), paths[:1], SMALL, cache=tmp_path / "cache")
    found = extract_features(build(), [original], SMALL, cache=tmp_path / "cache")
    torch.testing.assert_close(found, plainly(build(), [original]))
