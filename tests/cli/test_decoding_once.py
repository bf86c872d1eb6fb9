"""No command decodes an image to check it and again to use it, and broken ones are still named."""

import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from mlic_fast.data import check_images, images, read_labels
from mlic_fast.training import load_recipe
from mlic_fast.training.splits import Splits, Splitter
from tests.fixtures import TINY


@pytest.fixture
def commands(trained_run, squares, tmp_path):
    labels = shutil.copytree(squares.parent, tmp_path / "data") / squares.name
    frozen = ["--freeze-backbone", "--epochs", 1, "--no-report", *TINY]
    return {
        "evaluate": ["evaluate", trained_run, labels],
        "similar": ["similar", trained_run, squares.with_name("000.png"), labels],
        "train": ["train", labels, "--out", tmp_path / "run", *frozen],
    }


def damage_the_middle(path):
    content = path.read_bytes()
    path.write_bytes(content[:41] + bytes(100) + content[141:])
    assert check_images([path]) and not check_images([path], quick=True)


@pytest.mark.parametrize("command", ["evaluate", "similar", "train"])
def test_each_jpeg_is_decoded_once(cli, commands, monkeypatch, tmp_path, command):
    """``train`` also decodes each at a reduced size, to look for copies."""
    for path in (tmp_path / "data").glob("*.png"):
        Image.open(path).convert("RGB").save(path, "JPEG")
    counts, decoded = Counter(), images.decoded

    def counting(image, *options, **named):
        if file := getattr(image, "fp", None):  # else it was decoded already
            counts[file.name] += 1
        return decoded(image, *options, **named)

    monkeypatch.setattr(images, "decoded", counting)
    result = cli(*commands[command])
    assert result.code == 0, result.err
    assert len(counts) >= 48 and set(counts.values()) == {2 if command == "train" else 1}


@pytest.mark.parametrize("command", ["evaluate", "similar", "train"])
def test_damage_that_only_decoding_shows(cli, commands, tmp_path, command):
    for name in ("007.png", "041.png"):
        damage_the_middle(tmp_path / "data" / name)
    outcome = cli(*commands[command])
    assert outcome.err.count("007.png") == outcome.err.count("041.png") == 1
    assert outcome.code == (0 if command == "similar" else 2)
    if command != "similar":
        assert "--skip-broken" in outcome.err and not (tmp_path / "run").exists()
        skipped = cli(*commands[command], "--skip-broken")
        assert skipped.code == 0 and "2 images cannot be read" in skipped.err


def test_damage_in_the_test_set_is_found_before_training(cli, commands, tmp_path):
    command = [*commands["train"], "--set", "test_fraction=0.2"]
    data, recipe = read_labels(command[1]), load_recipe(test_fraction=0.2, val_fraction=0.0)
    damage_the_middle(Splitter(recipe, Splits(data, None), np.arange(len(data)))().test.paths[0])
    outcome = cli(*command)
    assert outcome.code == 2 and "Epoch" not in outcome.err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp"])
def test_a_quick_check_finds_a_file_that_is_cut_short(tmp_path, suffix):
    whole, cut, longer = paths = [tmp_path / f"{name}.{suffix}" for name in "abc"]
    Image.effect_noise((64, 64), 50).save(whole)
    cut.write_bytes(whole.read_bytes()[:1000])
    longer.write_bytes(whole.read_bytes() + b"a phone's video")
    assert list(check_images([*paths, tmp_path / "absent.jpg"], quick=True)) == [1, 3]
