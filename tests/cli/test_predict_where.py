"""``predict --where``."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image

import mlic_fast as mf
from mlic_fast.inference.engines.in_torch import TorchExtractor
from mlic_fast.inference.scoring import sightings_function
from tests.fixtures import COLOURS, make_squares


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("where")
    settings = {"backbone": "test_vit", "pretrained": False, "image_size": 96, "epochs": 20}
    recipe = mf.training.load_recipe(model="ml_gcn", freeze_backbone=True, hidden=[8], **settings)
    data = mf.read_labels(make_squares(folder / "images", 100))
    return mf.training.train(data, folder / "run", recipe)


@pytest.fixture
def picture(tmp_path):
    """Wide, with red at the top right and blue at the bottom left."""
    pixels = np.full((60, 120, 3), 110, np.uint8)
    pixels[:20, 80:], pixels[40:, :40] = COLOURS["red"], COLOURS["blue"]
    Image.fromarray(pixels).save(tmp_path / "wide.png")
    return tmp_path / "wide.png"


def test_each_label_is_placed_on_its_object_in_every_form_of_output(run, picture, cli):
    (found,) = run.predict(picture, top_k=2, where=True)
    assert found["red"].x > 2 / 3 and found["red"].y < 1 / 3
    assert found["blue"].x < 1 / 3 and found["blue"].y > 2 / 3
    assert [{k: v.probability for k, v in found.items()}] == run.predict(picture, top_k=2)

    command = "predict", run.folder, picture, "--top-k", 2, "--where"
    red = pytest.approx(list(found["red"]), abs=1e-6)
    (row,) = json.loads(cli(*command, "--json").out)
    assert [row["labels"]["red"], *row["where"]["red"]] == red
    rows = {row["label"]: row for row in csv.DictReader(cli(*command, "--csv").out.splitlines())}
    assert [float(rows["red"][key]) for key in ("probability", "x", "y")] == red
    assert "red {:.2f} at ({:.2f}, {:.2f})".format(*found["red"]) in cli(*command).out


def test_an_image_with_no_label_keeps_its_row(run, picture, cli):
    out = cli("predict", run.folder, picture, "--threshold", 1, "--where", "--csv").out
    assert out.splitlines()[1] == f"{picture},,,,"


def test_a_model_that_pools_first_says_that_it_cannot(trained_run, picture, cli):
    outcome = cli("predict", trained_run, picture, "--where")
    assert (outcome.code, outcome.out) == (2, "") and "pooling=peaks" in outcome.err


def test_padding_to_whole_patches_does_not_shift_a_place():
    model = mf.create_model("linear", ["a"], backbone="test_vit", pretrained=False, pooling="peaks")
    images = torch.zeros(2, 3, 36, 36)  # three patches of 16 px a side
    features = torch.zeros_like(model.forward_features(images))
    features[0, :, 0, 1] = features[1, :, 2, 2] = model.classifiers()[0]
    extractor = TorchExtractor(
        model=model, head=model.head, preprocessing=mf.data.Preprocessing(36)
    )
    places = sightings_function(extractor)(features)[:, 0, 1:]
    torch.testing.assert_close(places, torch.tensor([[24 / 36, 8 / 36], [1.0, 1.0]]))
