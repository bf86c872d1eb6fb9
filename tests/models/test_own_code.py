"""The user's own backbones and models."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

import mlic_fast as mf
from mlic_fast.models import Head, MissingCode, Model, register, registry, restore_model
from mlic_fast.models.backbones import feature_maps
from tests.models.common import LABELS, small_model

EXAMPLE = Path(__file__).parents[2] / "examples/own_head.py"
IMAGES = torch.randn(2, 3, 64, 48, generator=torch.Generator().manual_seed(0))


class Network(nn.Module):
    def __init__(self, gives, width=8):
        super().__init__()
        self.gives, self.layer = gives, nn.Conv2d(3, width, 8, stride=8)

    def forward(self, images):
        maps = self.layer(images)
        forms = {"map": maps, "tokens": maps.flatten(2).mT, "vector": maps.mean((2, 3))}
        return (forms | {"stages": [images, maps, maps, maps], "dict": forms})[self.gives]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_MODELS", dict(registry._MODELS))


@pytest.mark.parametrize("gives", ["map", "tokens", "vector", "stages"])
def test_a_module_may_give_any_form(gives):
    network = Network(gives)
    model = small_model("linear", backbone=network)
    assert model.backbone is network and model.own_backbone
    assert_close(model(IMAGES), model.head.score(network.layer(IMAGES).mean((2, 3))))


@pytest.mark.parametrize(
    ("name", "gives"), [("ml_gcn", "vector"), ("dfa", "tokens"), ("sk_fusion", "stages")]
)
def test_a_module_is_handed_back_in(name, gives):
    model = small_model(name, backbone=Network(gives)).eval()
    config, state, fresh = json.loads(json.dumps(model.config)), model.state_dict(), Network(gives)
    assert torch.equal(restore_model(config, state, backbone=fresh)(IMAGES), model(IMAGES))
    assert not torch.equal(fresh.layer.weight, model.backbone.layer.weight)
    with pytest.raises(MissingCode, match="your own backbone, a Network"):
        restore_model(config, state)
    with pytest.raises(MissingCode, match="does not fit the stored weights"):
        restore_model(config, state, backbone=Network(gives, 12))


@pytest.mark.parametrize(
    ("name", "backbone", "options", "message"),
    [
        ("dfa", Network("vector"), {}, "needs a map or tokens"),
        ("dfa", Network("stages"), {"stage": -2}, "choose a stage"),
        ("sk_fusion", Network("map"), {}, "maps of 3 stages"),
        ("linear", Network("dict"), {}, "it gives a dict"),
        ("linear", nn.Linear(32, 4), {}, "data_config"),
        ("mlcnn_if", Network("map"), {}, "takes no backbone"),
        ("linear", "local-dir:absent", {}, "cannot load backbone 'local-dir:absent'"),
    ],
)
def test_a_backbone_that_does_not_suit_is_refused(name, backbone, options, message):
    with pytest.raises(ValueError, match=message):
        small_model(name, backbone=backbone, **options)


def test_a_module_states_its_input():
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 4))
    network.data_config = {"image_size": 8, "mean": [0, 0, 0]}
    model = small_model("linear", backbone=network)
    network.register_forward_pre_hook(lambda _, inputs: inputs[0].view(2, -1))
    assert model(torch.ones(2, 3, 8, 8).to(memory_format=torch.channels_last)).shape == (2, 5)
    config = model.data_config
    assert (config["image_size"], config["mean"], config["std"][0]) == (8, [0, 0, 0], 0.229)


@pytest.mark.parametrize(
    ("prefix", "architecture", "arguments"),
    [
        ("local-dir:", "test_vit", {"depth": 1}),
        ("hf-hub:", "test_resnet", {}),
        ("hf_hub:", "test_resnet", {}),
    ],
)
def test_a_published_network_reloads_without_its_source(
    prefix, architecture, arguments, tmp_path, monkeypatch
):
    folder, mean = tmp_path / "network", [0.1, 0.2, 0.3]
    theirs = timm.create_model(architecture, pretrained_cfg_overlay={"mean": mean}, **arguments)
    timm.models.save_for_hf(theirs, folder, model_args=arguments, safe_serialization=True)
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda repo_id, filename, **_: str(folder / filename)
    )
    name = prefix + (str(folder) if prefix == "local-dir:" else "someone/network")
    model = mf.create_model("linear", LABELS, backbone=name).eval()
    assert torch.equal(next(model.parameters()), next(theirs.parameters()))

    shutil.rmtree(folder)
    config = json.loads(json.dumps(model.config))
    restored = restore_model(config, model.state_dict())
    assert torch.equal(restored(IMAGES), model(IMAGES))
    assert (restored.config, restored.data_config["mean"]) == (model.config, mean)

    config["timm"]["arguments"]["checkpoint_path"] = str(tmp_path / "weights.pt")
    with pytest.raises(ValueError, match="may not set checkpoint_path"):
        restore_model(config, model.state_dict())


def test_a_registered_model_meets_the_contract():
    assert len(EXAMPLE.read_text().splitlines()) < 40
    runpy.run_path(str(EXAMPLE))
    runpy.run_path(str(EXAMPLE))  # as a notebook does
    model = mf.create_model(
        "mlp", LABELS, backbone="test_resnet", pretrained=False, hidden=7
    ).eval()
    assert torch.equal(restore_model(model.config, model.state_dict())(IMAGES), model(IMAGES))
    assert_close(model.forward_head(model.frozen_features(IMAGES)), model(IMAGES))
    assert torch.equal(model.classifiers(), model.head.layers[2].weight)
    assert mf.models.create_head("mlp", 3, 20)(torch.ones(2, 6, 20)).shape == (2, 3)

    del registry._MODELS["mlp"]
    with pytest.raises(MissingCode, match="import the file that registers it"):
        restore_model(model.config, model.state_dict())


def test_a_head_that_compacts_in_its_own_way_shares_no_cached_features():
    class Corner(Head):
        def compact(self, features):
            return features[:, :, :1, :1]

    assert Head().signature == "map" != Corner().signature


def test_what_register_refuses():
    def positional(self, spec, hidden=3):
        pass

    for candidate, message in [
        (nn.Linear, "subclass of mf.models.Model"),
        (type("Nameless", (Model,), {}), "needs a class attribute"),
        (type("Linear", (Model,), {"name": "linear"}), "'linear' is taken"),
        (type("Odd", (Model,), {"name": "odd", "__init__": positional}), "keyword-only"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            register(candidate)
    register(type("Headless", (Model,), {"name": "headless"}))
    with pytest.raises(TypeError, match=r"must set self\.backbone, and self\.head"):
        mf.create_model("headless", 2)


@pytest.mark.parametrize("kind", ["ViTForImageClassification", "SiglipModel", "ResNetModel"])
def test_a_model_of_transformers_is_a_backbone(tmp_path, kind):
    import transformers as t

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text = sizes | {"num_attention_heads": 2}
    vision = text | {"image_size": 32, "patch_size": 8}
    config = {
        "ViTForImageClassification": t.ViTConfig(**vision),
        "SiglipModel": t.SiglipConfig(text_config=text, vision_config=vision),
        "ResNetModel": t.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1]),
    }[kind]
    getattr(t, kind)(config).save_pretrained(tmp_path)
    network = getattr(t, kind).from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="normalises images"):
        mf.create_model("linear", LABELS, backbone=network)
    size, mean = {"height": 32, "width": 32}, [0.1, 0.2, 0.3]
    t.ViTImageProcessor(size=size, image_mean=mean).save_pretrained(tmp_path)
    model = mf.create_model("linear", LABELS, backbone=network).eval()
    assert (model.data_config["image_size"], model.data_config["mean"]) == (32, mean)

    images = torch.randn(2, 3, 32, 32)
    tower = getattr(network, "vit", getattr(network, "vision_model", network))
    theirs = tower(images).last_hidden_state
    theirs = theirs if theirs.ndim == 4 else theirs[:, -16:].mT.unflatten(2, (4, 4))
    assert_close(feature_maps(model.backbone, images)[0], theirs)
    again = restore_model(model.config, model.state_dict(), backbone=network).eval()
    assert_close(again(images), model(images))
