"""The accuracy script's machinery, on generated pictures. The script itself takes hours."""

import subprocess

import numpy as np
import pytest

import mlic_fast as mf
from benchmarks.accuracy.plan import LOGISTIC, TABLES, Data, Variant
from benchmarks.accuracy.runs import measure, recipe_of
from benchmarks.accuracy.sets import Voc
from benchmarks.recording import in_parallel
from benchmarks.resolution import measures as resolution
from tests.fixtures import make_squares

TINY = {"backbone": "test_vit", "pretrained": False, "image_size": 64}


@pytest.fixture
def voc(tmp_path):
    file = make_squares(tmp_path / "images", 80)
    header, *rows = file.read_text().splitlines()
    rows = [f"{row},{'val' if index % 4 == 0 else 'train'}" for index, row in enumerate(rows)]
    file.write_text("\n".join([f"{header},split", *rows]))
    return Voc(file, tmp_path / "scratch")


@pytest.mark.parametrize(("model", "settings"), [("linear", {"epochs": 20}), (LOGISTIC, {})])
def test_a_run_learns(voc, model, settings):
    assert measure(voc, Variant(model, TINY | settings), 0)["mAP"] > 0.9


def test_a_failed_case_does_not_leave_the_others_to_run_in_vain(tmp_path):
    cases = [
        (["false"],),
        *((["sh", "-c", f"sleep 0.2; touch {tmp_path}/{n}"],) for n in range(20)),
    ]
    with pytest.raises(subprocess.CalledProcessError):
        list(in_parallel(subprocess.check_call, cases, 1))
    assert len(list(tmp_path.iterdir())) < 10


def test_a_seed_draws_the_training_images_alone(voc):
    (train, scored), (other, same) = (voc.sets(Data("train", "val", 9, 5), seed) for seed in (0, 1))
    assert (len(train), len(scored)) == (9, 5)
    assert train.paths != other.paths and scored.paths == same.paths


def test_an_altered_image_is_its_negative_upside_down(voc):
    (plain, _), (altered, _) = (voc.sets(Data(images=2, altered=each), 0) for each in (False, True))
    before, after = (np.asarray(mf.load_image(data.paths[1])) for data in (plain, altered))
    assert np.array_equal(after, 255 - before[::-1, ::-1]) and altered.targets.equal(plain.targets)


def test_a_larger_size_is_timed_as_slower(voc):
    sets, settings = voc.sets(Data(images=16), 0), TINY | {"freeze_backbone": True, "epochs": 1}
    small, large = (resolution.measure(*sets, **settings | {"image_size": s}) for s in (32, 448))
    assert small["rate"] > large["rate"] > 0


def test_every_planned_run_has_a_recipe_and_only_one_that_is_scored_on_a_sample_is_split():
    for variant in (variant for variants in TABLES.values() for variant in variants):
        assert bool(recipe_of(variant).val_fraction) == bool(variant.data.scored_images)
