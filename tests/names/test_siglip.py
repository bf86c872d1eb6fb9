"""SigLIP as a backbone, against the library that published it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import mlic_fast as mf
from mlic_fast.models._siglip import text_vectors
from mlic_fast.models.backbones import feature_maps
from tests.names.common import SIZE


@pytest.fixture
def folder(siglip):
    return Path(siglip.partition(":")[2])


@pytest.fixture
def library(folder):
    return transformers.SiglipModel.from_pretrained(folder).eval().requires_grad_(False)


def test_each_cell_is_the_librarys_pooling_of_a_window_plus_half_the_picture(siglip, library):
    images = torch.randn(2, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
    tower = library.vision_model
    out = tower(pixel_values=images)
    means = F.avg_pool2d(out.last_hidden_state.mT.unflatten(2, (6, 6)), 2).flatten(2).mT
    windows = tower.head(means.flatten(0, 1)[:, None]).view(2, 9, -1)
    expected = F.normalize(windows, dim=2) + 0.5 * F.normalize(out.pooler_output)[:, None]
    (found,) = feature_maps(mf.create_model("linear", 1, backbone=siglip).eval().backbone, images)
    torch.testing.assert_close(found.flatten(2).mT, expected, atol=1e-5, rtol=0)


def test_a_texts_vector_is_the_librarys(folder, library):
    texts = ["a dog", "a photo of a red car.", "x" * 100] * 7
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(texts, padding="max_length", max_length=32, truncation=True).input_ids
    expected = library(torch.tensor(ids), torch.zeros(1, 3, SIZE, SIZE)).text_embeds
    torch.testing.assert_close(text_vectors(str(folder), texts), expected, atol=1e-5, rtol=0)


def test_a_picture_is_prepared_as_its_processor_does(folder, squares, tmp_path):
    run, image = mf.from_names(["a"], tmp_path / "run"), mf.load_image(squares.with_name("000.png"))
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    expected = processor(image, return_tensors="pt").pixel_values[0]
    found = torch.as_tensor(mf.data.eval_transform(run.preprocessing)(image))
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"freeze_backbone": False, "lr": 0.01, "epochs": 12}])
def test_it_trains_as_any_backbone_does(siglip, squares, tmp_path, settings):
    recipe = mf.training.load_recipe(backbone=siglip, val_fraction=0.25, **settings)
    run = mf.training.train(mf.read_labels(squares), tmp_path / "run", recipe)
    assert run.summary["metrics"]["mAP"] > 0.9 and not run.by_name
    paths = run.evaluation.paths
    torch.testing.assert_close(run.logits(paths), run.evaluation.logits, atol=0.05, rtol=0)


def without_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["text_model.head.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def with_another_activation(folder):
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["hidden_act"] = "relu"
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (without_a_weight, "no weights for text_model.head.weight"),
        (with_another_activation, "other layers"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors"),
    ],
)
def test_a_folder_that_is_not_whole_is_refused(cli, folder, tmp_path, damage, said):
    damage(copy := shutil.copytree(folder, tmp_path / "copy"))
    outcome = cli("from-names", "dog", "--backbone", f"local-dir:{copy}", "--out", tmp_path / "run")
    assert outcome.code == 2 and said in outcome.err
    assert not any((tmp_path / "run").glob("*"))


def test_a_machine_with_no_network_gets_one_message(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    outcome = cli("from-names", "dog", "--backbone", "hf-hub:a/b", "--out", tmp_path / "run")
    assert outcome.code == 2 and len(outcome.err.splitlines()) == 1
    assert "cannot be reached" in outcome.err and "local-dir:" in outcome.err
