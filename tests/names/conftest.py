import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import mlic_fast as mf
from mlic_fast.models.backbones import feature_maps
from mlic_fast.training import naming
from tests.fixtures import COLOURS
from tests.names.common import SIZE, save_siglip


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    """Its name as a backbone. Shared: do not change it."""
    return save_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(autouse=True)
def default_backbone(siglip, monkeypatch, auto):
    monkeypatch.setattr("mlic_fast.training.resolving.NAMES_BACKBONE", siglip)


@pytest.fixture
def knows_colours(siglip, monkeypatch):
    """The text tower has learned three words: each points at the windows of that colour."""
    model, random = mf.create_model("linear", 1, backbone=siglip).eval(), naming.text_vectors
    prepare = mf.data.eval_transform(mf.data.Preprocessing(SIZE, (0.5,) * 3, (0.5,) * 3))

    def window(colour):
        with torch.no_grad():
            pixels = torch.as_tensor(prepare(Image.new("RGB", (SIZE, SIZE), colour)))
            return feature_maps(model.backbone, pixels[None])[0].mean((0, 2, 3))

    grey = window((110, 110, 110))
    known = {f"a photo of a {name}.": window(rgb) - grey for name, rgb in COLOURS.items()}

    def vectors(location, texts, track):
        rows = zip(texts, random(location, texts, track), strict=True)
        return F.normalize(torch.stack([known.get(text, row) for text, row in rows]))

    monkeypatch.setattr(naming, "text_vectors", vectors)
