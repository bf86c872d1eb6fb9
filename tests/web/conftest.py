"""A run that has learned the squares."""

import pytest

import mlic_fast as mf
from tests.fixtures import make_squares
from tests.web.common import NAMES


@pytest.fixture(scope="session")
def learned(tmp_path_factory):
    """The folder of a default run with awkward label names, and its label file. Shared."""
    folder = tmp_path_factory.mktemp("learned")
    labels = make_squares(folder / "squares", 60, names=NAMES)
    settings = {"backbone": "test_vit", "pretrained": False, "image_size": 48, "min_steps": 60}
    recipe = mf.training.load_recipe(freeze_backbone=True, **settings)
    return mf.training.train(mf.read_labels(labels), folder / "run", recipe).folder, labels
