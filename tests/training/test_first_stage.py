"""A backbone that is trained under a linear classifier before its model is."""

import pytest
import torch

from mlic_fast.data import read_labels
from mlic_fast.training import train
from tests.fixtures import make_squares
from tests.training.common import assert_same_run, stop_in_epoch_2, tiny_recipe

SETTINGS = {"model": "ml_m_gat", "hidden": 8, "label_dim": 8, "batch_size": 4, "epochs": 3}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return read_labels(make_squares(tmp_path_factory.mktemp("stages"), 12))


def run(data, folder, settings=None, **options):
    recipe = tiny_recipe("paper", val_fraction=0, **SETTINGS | (settings or {}))
    return train(data, folder, recipe, **options)


def test_the_model_starts_from_the_backbone_that_the_first_stage_left(data, tmp_path):
    models = [run(data, tmp_path / f"{on}", {"backbone_first": on}) for on in (True, False)]
    first, other = (each.model.backbone.bn1 for each in models)
    assert (first.num_batches_tracked, other.num_batches_tracked) == (18, 9)
    assert not torch.equal(first.weight, other.weight)
    assert [record["epoch"] for record in models[0].history] == [1, 2, 3]


def test_a_stop_in_either_stage_loses_nothing(data, tmp_path):
    folder, notes = tmp_path / "run", []
    with pytest.raises(KeyboardInterrupt):
        run(data, folder, track=stop_in_epoch_2)
    assert not (folder / "run.json").exists()  # its linear classifier is no model of this run

    def stop_in_the_second_stage(items, description, total):
        in_second = notes[-1].startswith("Training ml_m_gat on that") if notes else False
        return stop_in_epoch_2(items, description, total) if in_second else items

    with pytest.raises(KeyboardInterrupt):
        run(data, folder, resume=True, note=notes.append, track=stop_in_the_second_stage)
    assert_same_run(
        run(data, folder, resume=True, note=notes.append), run(data, tmp_path / "whole")
    )
    assert [note[:16] for note in notes if note.startswith("Resuming")] == ["Resuming epoch 2"] * 2
    assert sum(note.startswith("Training the backbone first") for note in notes) == 1


def test_a_frozen_backbone_has_no_first_stage(data, tmp_path):
    assert not run(data, tmp_path, {"freeze_backbone": True}).recipe["backbone_first"]
