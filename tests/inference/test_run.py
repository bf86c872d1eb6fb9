import json
import shutil
import socket

import numpy as np
import pytest
import torch
from PIL import Image

from mlic_fast.data import eval_transform, load_image, read_labels
from mlic_fast.inference import load


@pytest.fixture(scope="module")
def run(trained_run):
    return load(trained_run, "cpu")


@pytest.fixture(scope="module")
def paths(squares):
    return list(read_labels(squares).paths[:6])


@pytest.fixture
def copied(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "moved")


def test_probabilities_are_the_models_own(run, paths):
    images = torch.stack([eval_transform(run.preprocessing)(load_image(path)) for path in paths])
    expected = run.calibration(run.model(images)).sigmoid().detach()
    torch.testing.assert_close(run.probabilities(paths, batch_size=4), expected)
    torch.testing.assert_close(run.probabilities(str(paths[0])), expected[:1])
    assert run.embed(paths).shape[0] == 6
    assert run.probabilities([]).shape == (0, 3)
    assert run.predict([]) == []


def test_an_open_image_is_treated_as_its_file(run, paths, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    load_image(paths[1]).convert("RGBA").save(tmp_path / "turned.png", exif=exif)
    with Image.open(tmp_path / "turned.png") as image:
        assert torch.equal(run.logits(image), run.logits(tmp_path / "turned.png"))


def test_two_files_alone_predict_the_same_offline(run, paths, copied, monkeypatch):
    for file in copied.iterdir():
        if file.name not in ("run.json", "model.safetensors"):
            file.unlink()
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    moved = load(copied, "cpu")
    assert moved.predict(paths) == run.predict(paths)
    assert torch.equal(moved.model.label_graph.to_dense(), run.model.label_graph.to_dense())
    assert (moved.history, moved.evaluation) == ([], None)


def test_prediction_follows_further_training(copied, paths):
    run = load(copied, "cpu")
    run.calibration = None
    before = run.logits(paths)
    with torch.no_grad():
        run.model.head.wrapped.layers[-1].weight.mul_(2)
    torch.testing.assert_close(run.logits(paths), 2 * before)


def test_thresholds_are_probabilities(copied, paths, monkeypatch):
    run = load(copied, "cpu")
    logits, run.calibration = torch.tensor([[0.2, -0.2, 3.0]]), None
    monkeypatch.setattr(run.model.head, "fold", lambda: lambda _: logits)
    first, second, third = run.labels

    def predicted(**rule):
        return list(run.predict(paths[0], **rule)[0])

    run.thresholds = torch.tensor([0.6, 0.4, 0.99])
    assert predicted() == [second]
    assert predicted(threshold=0.5) == [third, first]
    assert predicted(top_k=3) == [third, first, second]
    assert predicted(top_k=2, threshold=0.9) == [third]
    assert run.predict(paths[0], top_k=1) == [{third: pytest.approx(0.952574)}]


@pytest.mark.parametrize("native", [torch.bfloat16, None])
def test_half_precision_is_the_hardwares_own(run, paths, monkeypatch, native):
    monkeypatch.setattr("mlic_fast.inference.hardware.half_precision", lambda device: native)
    half = load(run.folder, "cpu", half_precision=True)
    assert (half.autocast, load(run.folder, "cpu", engine="torch").autocast) == (native, None)
    for method in ("probabilities", "embed"):
        found, full = getattr(half, method)(paths), getattr(run, method)(paths)
        assert torch.equal(found, full) == (native is None)
        torch.testing.assert_close(found, full, atol=0.1 * full.abs().max().item(), rtol=0)
    with pytest.raises(TypeError, match="half_precision must be True or False"):
        load(run.folder, half_precision="bf16")


def test_bad_arguments_are_named(run, paths):
    with pytest.raises(ValueError, match=r"gone\.jpg: file not found"):
        run.predict([paths[0], "gone.jpg"])
    with pytest.raises(ValueError, match="threshold is a probability"):
        run.predict(paths, threshold=50)
    with pytest.raises(ValueError, match="batch_size"):
        run.predict(paths, batch_size=0)


def test_every_form_of_a_picture_gives_its_files_logits(run, paths, tmp_path):
    expected = run.logits(paths[:2])
    arrays = np.stack([load_image(path) for path in paths[:2]])
    tensors = torch.from_numpy(arrays).permute(0, 3, 1, 2)
    for path in paths[:2]:
        shutil.copy(path, tmp_path)
    mixed = [paths[0].read_bytes(), arrays[1]]
    names = np.array(list(map(str, paths[:2])))
    for images in (
        arrays,
        tensors,
        tensors / 255,
        torch.from_numpy(arrays),
        mixed,
        names,
        tmp_path,
    ):
        assert torch.equal(run.logits(images), expected)
    for image in (arrays[0], tensors[0], paths[0].read_bytes()):
        assert run.predict(image) == run.predict(paths[0])
    assert [path.name for path, _ in run.stream(tmp_path)] == ["000.png", "001.png"]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((5, 8), np.uint8), r"must be \[H, W, 3\].*got \[5, 8\]"),
        (np.zeros((5, 8, 3), np.int64), "must be uint8"),
        (-torch.ones(1, 3, 32, 32), "between 0 and 1.*run.model"),
        (torch.full((3, 8, 8), torch.nan), "between 0 and 1"),
        (b"text", "4 bytes are not an image"),
        ([3], "images must be paths.*got int"),
        (None, "images must be paths.*got NoneType"),
    ],
)
def test_what_is_no_picture_is_refused(run, images, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run.predict(images)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "format version 4.*upgrade"),
        ({"thresholds": [0.5]}, r"run\.json is damaged: .*threshold"),
        ({"model": {}}, r"run\.json is damaged"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(copied, change, message):
    description = json.loads((copied / "run.json").read_text())
    (copied / "run.json").write_text(json.dumps(description | change))
    with pytest.raises(ValueError, match=message):
        load(copied)


@pytest.mark.parametrize("name", ["run.json", "model.safetensors"])
def test_damaged_and_missing_files_are_named(copied, name):
    (copied / name).write_bytes((copied / name).read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{name} is .*damaged"):
        load(copied)
    (copied / name).unlink()
    with pytest.raises(ValueError, match=name):
        load(copied)


def test_an_open_file_is_one_image(run, paths):
    with paths[0].open("rb") as file:
        assert torch.equal(run.logits(file), run.logits(paths[0]))
    with paths[0].open(encoding="latin-1") as file, pytest.raises(TypeError, match="as bytes"):
        run.logits(file)
