"""Pictures that are unlike a run's training set."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import mlic_fast as mf
from mlic_fast.data.empty_frames import BLANK, NOISE, emptiness
from mlic_fast.inference.familiar import Familiar
from mlic_fast.training import load_recipe, train

SETTINGS = {"backbone": "test_vit", "pretrained": False, "image_size": 64, "epochs": 2}
FROZEN = SETTINGS | {"freeze_backbone": True, "folds": 0, "val_fraction": 0.0, "min_steps": 0}


def scene(seed, hue=(200, 60, 40)):
    """Soft blotches of one hue."""
    random = np.random.default_rng(seed)
    pixels = (random.uniform(0.3, 1, (4, 4, 1)) * hue).astype(np.uint8)
    return Image.fromarray(pixels).resize((80, 60), Image.Resampling.BICUBIC)


def noise(seed, size=(120, 160), mean=128, spread=70, channels=3):
    pixels = np.random.default_rng(seed).normal(mean, spread, (*size, channels)).clip(0, 255)
    return Image.fromarray(pixels.astype(np.uint8).squeeze()).convert("RGB")


def saved(folder, images):
    folder.mkdir()
    paths = [folder / f"{at:03}.png" for at in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    return mf.LabelSet.from_lists(paths, [["a"], ["b"]] * (len(paths) // 2))


BLACK, OTHER = Image.new("RGB", (80, 60)), scene(0, (30, 90, 250))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("scenes") / "set", [scene(seed) for seed in range(60)])


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("run"), load_recipe(**FROZEN))


@pytest.mark.parametrize("seed", range(25))
def test_empty_frames_are_told_from_scenes(seed):
    random = np.random.default_rng(seed)
    colour, side = tuple(random.integers(256, size=3).tolist()), int(random.integers(32, 300))
    Image.new("RGB", (side, 50), colour).save(content := io.BytesIO(), "JPEG")
    flat = Image.open(content)
    assert emptiness(flat) == BLANK
    assert emptiness(noise(seed, (480, 640), 8, 3)) == BLANK
    assert emptiness(noise(seed, (side, side), channels=(1, 3)[seed % 2])) == NOISE
    assert not emptiness(scene(seed))
    flat.paste(ImageOps.solarize(flat, 0).crop((0, 0, 3, 3)), (10, 10))
    assert not emptiness(flat)


def test_a_tiny_object_is_no_blank_frame():
    (sky := Image.new("RGB", (4000, 3000), "white")).paste("black", (900, 900, 908, 908))
    assert not emptiness(sky.resize((224, 224)))


@pytest.mark.parametrize("count", [10, 40, 1000])
def test_few_vectors_of_the_same_kind_are_far(count):
    random, shares = torch.Generator().manual_seed(count), []
    for _ in range(20):
        vectors = torch.randn(count + 300, 24, generator=random) * torch.linspace(0.1, 2, 24) + 99
        familiar = Familiar.of(vectors[:count], np.arange(count), np.full(count, ""))
        shares.append(familiar.is_far(vectors[count:]).float().mean())
        assert not familiar.is_far(vectors[:count]).any() and familiar.is_far(vectors + 9).all()
    assert np.mean(shares) < 0.03


def test_copies_do_not_narrow_it():
    vectors = torch.randn(200, 24, generator=torch.Generator().manual_seed(0))
    frames = Familiar.of(vectors[:50].repeat(4, 1), np.tile(np.arange(50), 4), np.full(200, ""))
    assert frames.is_far(vectors[50:]).float().mean() < 0.03


def test_only_a_blank_frame_loses_its_tags(run):
    images = [scene(99), OTHER, noise(0), BLACK]
    assert run.unfamiliar(images).tolist() == [False, True, True, True]
    for where in (False, True):
        found = [tags for _, tags in run.stream(images, top_k=1, where=where, marked=True)]
        assert [tags.unfamiliar for tags in found] == [False, True, True, True]
        assert [len(tags) for tags in found] == [1, 1, 1, 0]
    assert run.unfamiliar([scene(seed) for seed in range(100, 300)]).float().mean() <= 0.03
    assert type(run.predict(BLACK)[0]) is dict and run.unfamiliar([]).shape == (0,)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model": "mlcnn_if", "backbone": "", "image_size": 16, "blocks": 3, "hidden": 16},
        {"freeze_backbone": True, "backbone": "test_resnet", "pooling": "max"},
        pytest.param({"freeze_backbone": True, "model": "dfa"}, marks=pytest.mark.slow),
    ],
)
def test_any_run_knows_its_pictures(data, tmp_path, settings):
    run = train(data, tmp_path / "run", load_recipe(**SETTINGS | {"min_steps": 0} | settings))
    assert run.unfamiliar(data.paths).float().mean() < 0.05
    assert run.unfamiliar([noise(1), BLACK]).all()


def test_a_run_with_no_record_knows_only_blank_frames(run, tmp_path):
    file = shutil.copytree(run.folder, tmp_path / "copy") / "familiar.safetensors"
    file.write_bytes(file.read_bytes()[:99])
    with pytest.warns(UserWarning, match="damaged"):
        damaged = mf.load(file.parent)
    file.unlink()
    for each in (damaged, mf.load(file.parent)):
        assert each.unfamiliar([OTHER, noise(0), BLACK]).tolist() == [False, False, True]


def test_a_run_that_learned_blank_frames_still_tags_them(tmp_path):
    frames = [Image.new("RGB", (80, 60), (grey,) * 3) for grey in range(10)]
    data = saved(tmp_path / "set", [*frames, *map(scene, range(40))])
    run = train(data, tmp_path / "run", load_recipe(**FROZEN))
    images = [BLACK, Image.new("RGB", (9, 9), "blue")]
    (_, black), (_, blue) = run.stream(images, top_k=1, marked=True)
    assert black and not black.unfamiliar and blue.blank and not blue


def test_a_run_that_goes_on_knows_the_earlier_pictures_too(run, tmp_path):
    blue = saved(tmp_path / "blue", [scene(seed, (30, 90, 250)) for seed in range(1, 31)])
    later = train(blue, tmp_path / "later", load_recipe(epochs=1, folds=0), init=run.folder)
    assert later.unfamiliar([scene(99), OTHER, scene(0, (0, 255, 0))]).tolist() == [0, 0, 1]


def test_predict_marks_them_also_from_its_caches(cli, run, tmp_path):
    paths = saved(tmp_path / "new", [scene(99), OTHER, noise(0), BLACK]).paths
    command = "predict", run.folder, *paths, "--top-k", 1, "--feature-cache", tmp_path / "cache"
    for step in range(3):
        if step == 2:  # their scores are gone, and their features are not
            for path in paths:
                path.write_bytes(path.read_bytes())
        outcome = cli(*command, "--json")
        rows = [(row["unfamiliar"], len(row["labels"])) for row in json.loads(outcome.out)]
        assert rows == [(False, 1), (True, 1), (True, 1), (True, 0)]
        assert "3 unfamiliar pictures" in outcome.err and "1 blank frame" in outcome.err
    lines = cli(*command).out.splitlines()[1:]
    assert ["(unfamiliar" in line for line in lines] == [False, True, True, True]
