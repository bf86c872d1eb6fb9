"""Hugging Face data sets as they are downloaded. The library ``datasets`` writes these files."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image

import mlic_fast as mf
from mlic_fast import _embedded, read_labels
from mlic_fast.data import ImageDataset, Preprocessing, check_images, find_images, train_transform
from tests.data.common import labels_of, make_images, notes_of

NAMES = ["grey heron", "otter", "boat"]


def picture(shade):
    Image.new("RGB", (12, 8), (shade, 0, 0)).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def shade_of(path):
    return mf.load_image(path).getpixel((0, 0))[0]


def shard(file, shades, labels, kind=lambda d: d.List(d.ClassLabel(names=NAMES)), **more):
    import datasets

    images = more.pop("images", None) or [{"bytes": picture(s), "path": None} for s in shades]
    features = datasets.Features({"image": datasets.Image(), "labels": kind(datasets)})
    file.parent.mkdir(parents=True, exist_ok=True)
    datasets.Dataset.from_dict({"image": images, "labels": labels}, features).to_parquet(
        file, **more
    )
    return file


@pytest.fixture
def hub(tmp_path):
    shard(tmp_path / "data/train-00000-of-00002.parquet", [0, 1], [[0, 2], []])
    shard(tmp_path / "data/train-00001-of-00002.parquet", [2], [[1]])
    shard(tmp_path / "data/validation-00000-of-00001.parquet", [3], [[2]])
    shard(tmp_path / "data/test-00000-of-00001.parquet", [4], [None])
    (tmp_path / "README.md").touch()
    return tmp_path


def test_shards_are_one_set_with_named_labels_and_nothing_is_unpacked(hub):
    before, data = set(hub.rglob("*")), read_labels(hub)
    assert data.names == ["boat", "grey heron", "otter"] and not check_images(data.paths)
    assert data.targets.tolist() == [[1, 1, 0], [0, 0, 0], [0, 0, 1], [1, 0, 0]]
    assert data.splits.tolist() == ["train"] * 3 + ["val"]
    assert list(map(shade_of, data.paths)) == [0, 1, 2, 3] and set(hub.rglob("*")) == before
    assert list(map(shade_of, read_labels(hub / "data", split="val").paths)) == [3]
    assert sorted(map(shade_of, find_images(hub))) == [0, 1, 2, 3, 4]


def test_a_missing_shard_is_noted_and_a_damaged_one_is_named(hub):
    (file := hub / "data/train-00001-of-00002.parquet").write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"in train-00001.*damaged"):
        read_labels(hub)
    file.unlink()
    assert "1 of the 2 shards of 'train'" in notes_of(read_labels(hub))


@pytest.mark.parametrize(
    ("kind", "labels", "expected"),
    [
        (lambda d: d.ClassLabel(names=NAMES), [0, 1, -1], [{"grey heron"}, {"otter"}]),
        (lambda d: d.List(d.Value("string")), [["a"], None, []], [{"a"}, set()]),
        (
            lambda d: {"area": d.List(d.Value("int32")), "kind": d.List(d.ClassLabel(names=NAMES))},
            [{"area": [2, 2], "kind": [1, 1]}, {"area": [], "kind": []}, None],
            [{"otter"}, set()],
        ),
    ],
)
def test_the_forms_of_labels(tmp_path, kind, labels, expected):
    data = read_labels(shard(tmp_path / "set.parquet", range(3), labels, kind))
    assert list(labels_of(data).values()) == expected


def test_pictures_that_are_files_beside_the_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = make_images(tmp_path, "a.jpg", "b.jpg")
    cells = [{"bytes": None, "path": image.name} for image in images]
    assert read_labels(shard(tmp_path / "s.parquet", [], [[0], [1]], images=cells)).paths == images
    cells[0] = {"bytes": picture(7), "path": "/elsewhere/cat.png"}
    data = read_labels(shard(tmp_path / "s.parquet", [], [[0], [1]], images=cells))
    assert data.paths[0].name == "cat.png" and list(map(shade_of, data.paths)) == [7, 254]


@pytest.mark.parametrize("group_rows", [7, 100, 250])
def test_any_order_gives_each_row_its_picture_in_bounded_memory(tmp_path, group_rows, monkeypatch):
    monkeypatch.setattr(_embedded, "_KEPT_BYTES", 4000)
    file = shard(tmp_path / "s.parquet", range(250), [[0]] * 250, batch_size=group_rows)
    paths, rows = read_labels(file).paths, random.Random(0).sample(range(250), 250)
    assert [shade_of(paths[row]) for row in rows] == rows and _embedded._reader._bytes <= 4000
    assert check_images([file / "image/250/a.jpg"]) and check_images([file / "other/0/a.jpg"])


def test_workers_read_the_pictures_too(tmp_path):
    data = read_labels(shard(tmp_path / "s.parquet", range(0, 240, 5), [[0]] * 48))
    pictures = ImageDataset(data, train_transform(Preprocessing(8), "none"))
    pictures[0]
    loader = torch.utils.data.DataLoader(pictures, 4, num_workers=2)
    reds = torch.cat([images[:, 0, 0, 0] for images, _ in loader])
    assert len(reds) == 48 and (np.diff(reds) > 0).all()


def test_the_commands_work_on_pictures_inside_a_table(cli, squares, tmp_path):
    given = read_labels(squares)
    images = [{"bytes": path.read_bytes(), "path": path.name} for path in given.paths]
    labels = [row.nonzero()[:, 0].tolist() for row in given.targets]
    kind = lambda d: d.List(d.ClassLabel(names=given.names))  # noqa: E731
    file = shard(tmp_path / "hub/train.parquet", [], labels, kind, images=images)
    flags = ["--backbone", "test_resnet", "--no-pretrained", "--freeze-backbone", "--epochs", 2]
    cache, run = ["--feature-cache", tmp_path / "cache"], tmp_path / "run"
    assert cli("train", file, "--out", run, "--image-size", 32, *flags, *cache).code == 0
    inside, loaded = read_labels(file).paths, mf.load(run)
    assert loaded.trained_on(inside) == loaded.trained_on(given.paths) == len(given)
    assert loaded.predict(file) == loaded.predict(given.paths)
    assert cli("similar", run, inside[0], file).code == cli("audit", run, file).code == 0
    assert cli("predict", run, file, "--table", table := tmp_path / "t.csv", *cache).code == 0
    assert read_labels(table).paths == inside


@pytest.mark.parametrize("more", [[], ["test"]])
def test_a_column_of_splits_holds_rows_of_train_out(tmp_path, more):
    import datasets

    for name in ("train", *more):
        columns = {"image": [f"{name}{at}.jpg" for at in "ab"], "split": ["train", "val"]}
        rows = datasets.Dataset.from_dict(columns | {"labels": [["cat"], ["dog"]]})
        rows.to_parquet(tmp_path / f"{name}-00000-of-00001.parquet")
    assert read_labels(tmp_path).splits.tolist() == [*more, *more, "train", "val"]
    assert len(read_labels(tmp_path, split="train")) == 1
