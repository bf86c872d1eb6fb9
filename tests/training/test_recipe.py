import dataclasses

import pytest

from mlic_fast.models import list_models
from mlic_fast.training import load_recipe
from mlic_fast.training.choices import choices_of
from mlic_fast.training.resolving import Facts, for_card, resolve

PUBLISHED = {
    "ml_gcn": {
        "image_size": 448,
        "augment": "crop_flip",
        "loss": "summed_bce",
        "optimizer": "sgd",
        "lr": 0.01,
        "momentum": 0.9,
        "weight_decay": 1e-4,
        "schedule": "step",
        "step_epochs": 40,
        "step_factor": 0.1,
        "epochs": 100,
        "clip_norm": 10,
        "backbone_lr_scale": 0.1,
        "options": {"pooling": "max"},
    },
    "ml_m_gat": {
        "image_size": 224,
        "loss": "soft_margin",
        "optimizer": "sgd",
        "lr": 0.01,
        "epochs": 100,
        "options": {"residual": False, "edge_prior": True},
        "backbone_first": True,
    },
    "dfa": {
        "image_size": 576,
        "augment": "randaugment",
        "loss": "asymmetric",
        "gamma_pos": 0,
        "gamma_neg": 4,
        "clip": 0.05,
        "ema": 0.9,
        "options": {},
    },
    "mlcnn_if": {
        "image_size": 96,
        "optimizer": "adam",
        "lr": 1e-4,
        "schedule": "time_decay",
        "batch_size": 32,
        "epochs": 80,
        "balance": True,
        "augment": "affine_noise",
    },
    "sk_fusion": {"loss": "cost_sensitive", "backbone": "vgg16.tv_in1k"},
    "csra": {"options": {"heads": 1, "lam": 0.1, "affine": False}},
    "ml_decoder": {"image_size": 448, "loss": "asymmetric", "epochs": 40, "options": {}},
}


@pytest.mark.parametrize("model", PUBLISHED)
def test_paper_recipes_hold_the_published_values(model):
    recipe = load_recipe("paper", model=model).as_dict()
    assert {key: recipe[key] for key in PUBLISHED[model]} == PUBLISHED[model]
    assert recipe["min_steps"] == 0


@pytest.mark.parametrize("model", list_models())
@pytest.mark.parametrize("source", ["default", "paper"])
def test_every_model_has_both_recipes(source, model):
    if (source, model) == ("paper", "neighbours"):
        with pytest.raises(ValueError, match="neighbours has no paper recipe"):
            load_recipe(source, model=model)
        return
    for way in ({}, {"pretrained": False}, {"freeze_backbone": True}, {"freeze_backbone": False}):
        assert load_recipe(source, model=model, **way).model == model


def test_defaults_follow_the_way_of_training():
    assert load_recipe().freeze_backbone and not load_recipe(pretrained=False).freeze_backbone
    assert load_recipe(freeze_backbone=False).backbone_lr_scale < 1
    assert load_recipe(pretrained=False).backbone_lr_scale == 1
    assert load_recipe(freeze_backbone=True).augment == "none"


def test_a_recipe_that_is_copied_or_changed_is_used_as_it_stands():
    copy = dataclasses.replace(load_recipe(freeze_backbone=True), lr=0.5)
    (changed := load_recipe(model="ml_gcn")).options["tau"] = 0.123
    for recipe in (copy, changed):
        assert resolve(choices_of(recipe), Facts(images=10**5, labels=1000)) == recipe


def test_a_resumed_run_is_not_lengthened_again_for_its_grown_batch():
    recipe = load_recipe(min_steps=20_000, freeze_backbone=False)
    choices, facts = choices_of(recipe), Facts(images=8000)
    begun = for_card(resolve(choices, facts), 8000, 80 * 2**30, 1)
    again = dataclasses.replace(facts, begun=begun.as_dict())
    assert begun.batch_size == 64 and resolve(choices_of(None), again) == begun


def test_epochs_that_were_asked_for_are_exact():
    assert load_recipe().min_steps > 0
    assert load_recipe(epochs=3).min_steps == 0
    assert load_recipe(epochs=3, min_steps=50).min_steps == 50


def test_a_file_sits_between_its_base_and_the_settings(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text(
        'base = "paper"\nmodel = "ml_gcn"\nlr = 0.5\ntau = 0.3\nepochs = 7', "utf-8-sig"
    )
    recipe = load_recipe(file, epochs=2, p=0.1)
    assert (recipe.optimizer, recipe.lr, recipe.epochs) == ("sgd", 0.5, 2)
    assert recipe.options == {"pooling": "max", "tau": 0.3, "p": 0.1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "gcn"}, "unknown model 'gcn'.*ml_gcn"),
        ({"model": "ml_gcn", "tua": 0.3}, "unknown setting 'tua'.*tau.*weight_decay"),
        ({"tua": 0.3}, "unknown setting 'tua'.*pooling"),
        ({"lr": True}, "lr should be a valid number"),
        ({"name": "mine"}, "unknown setting 'name'"),
        (
            {"loss": "focal"},
            "loss must be one of asymmetric, bce, cost_sensitive, missing_labels, soft_margin",
        ),
        ({"epochs": 0}, "epochs should be greater than 0, got 0"),
        ({"epochs": 1.5}, "epochs should be a valid integer"),
        ({"batch_size": True}, "batch_size should be a valid integer"),
        ({"lr": float("nan")}, "lr should be a finite number"),
        ({"lr": "fast"}, "lr should be a valid number"),
        ({"ema": 1}, "ema should be less than 1"),
        ({"seed": -1}, "seed should be greater than or equal to 0"),
        ({"balance": "yes"}, "balance should be a valid boolean"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        load_recipe(**settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "default, paper"), ("lr: 1", "not a TOML recipe"), ('base = "x"', "base must be")],
)
def test_bad_recipe_files_are_named(tmp_path, text, message):
    if text:
        (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(ValueError, match=f"mine.toml.*{message}"):
        load_recipe(tmp_path / "mine.toml")
