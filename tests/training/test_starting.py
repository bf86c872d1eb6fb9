"""Where a run starts from, which stages it tunes, and how much of its features it keeps."""

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

import mlic_fast as mf
from mlic_fast.analysis import similar_images
from mlic_fast.inference import batching
from mlic_fast.models.backbones import feature_maps
from mlic_fast.training import Recipe, load_recipe, resolving, train
from mlic_fast.training.stages import early_layers, stages
from tests.training.common import (
    HOLD_OUT,
    assert_same_run,
    cached,
    stop_in_epoch_2,
    tiny_recipe,
    train_tiny,
)

FROZEN = {"freeze_backbone": True, "image_size": 128, "epochs": 3} | HOLD_OUT  # a map of 4 × 4


@pytest.mark.parametrize("name", ["linear", "ml_gcn", "ml_m_gat"])
@pytest.mark.parametrize("shape", [(8,), (3, 8)])
def test_the_features_scale_and_offset_do_not_matter(squares, tmp_path, name, shape):
    data, torch_seed = mf.read_labels(squares), torch.Generator().manual_seed(0)
    features = torch.randn(len(data), *shape, generator=torch_seed)
    recipe = load_recipe(model=name, freeze_backbone=True, epochs=3, val_fraction=0.0)
    logits = [
        train(data, tmp_path / str(index), recipe, features=each).logits(features=each)
        for index, each in enumerate((features, 1000 * features + 5000))
    ]
    assert_close(*logits, rtol=0, atol=0.02)


@pytest.mark.parametrize("name", ["linear", "ml_gcn"])
@pytest.mark.parametrize("shape", [(8,), (3, 8)])
def test_features_that_say_nothing_give_each_labels_base_rate(squares, tmp_path, name, shape):
    data = mf.read_labels(squares)
    features = torch.full((len(data), *shape), 3.3)
    recipe = load_recipe(model=name, freeze_backbone=True, epochs=1, lr=1e-9, val_fraction=0.0)
    run = train(data, tmp_path, recipe, features=features)
    expected = (data.counts + 0.5) / (len(data) + 1)
    assert_close(run.probabilities(features=features)[0], expected, rtol=0, atol=1e-4)


def test_centred_features_give_the_papers_ml_gcn_a_bias_too(squares, tmp_path):
    data = mf.read_labels(squares)
    features = torch.full((len(data), 8), 3.3)
    recipe = load_recipe(model="ml_gcn", residual=False, epochs=1, lr=1e-9, val_fraction=0.0)
    found = train(data, tmp_path, recipe, features=features).probabilities(features=features)
    assert_close(found[0], (data.counts + 0.5) / (len(data) + 1), rtol=0, atol=1e-4)


def test_patches_are_cached_in_half_precision_and_may_stream_from_disk(
    squares, tmp_path, monkeypatch
):
    options = {"feature_cache": tmp_path / "cache"}
    expected = train_tiny(squares, tmp_path / "memory", options=options, **FROZEN)
    assert min(cached(tmp_path / "cache").values()) == 128 + 2 * 96 * 4 * 4  # with a header
    assert_close(
        expected.logits(expected.evaluation.paths), expected.evaluation.logits, atol=0.02, rtol=0
    )
    monkeypatch.setattr(batching, "MAX_BYTES_IN_MEMORY", 0)
    assert_same_run(train_tiny(squares, tmp_path / "disk", **FROZEN), expected)


def test_past_the_budget_the_grid_is_coarser_in_training_and_after(squares, tmp_path):
    settings = FROZEN | {"cache_gb": 48 * 96 * 2 * 15 / 1e9}  # room for 15 of the 16 patches
    with pytest.raises(KeyboardInterrupt):
        train_tiny(squares, tmp_path / "run", options={"track": stop_in_epoch_2}, **settings)
    run = train_tiny(squares, tmp_path / "run", options={"resume": True}, **settings)
    assert any("averaged to 2 × 2" in note for note in run.summary["notes"])
    assert_same_run(run, train_tiny(squares, tmp_path / "asked", grid=2, **FROZEN))
    assert run.model.frozen_features(torch.zeros(1, 3, 128, 128)).shape == (1, 96, 2, 2)


TUNED = {"head_first": True, "pooling": "peaks", "standardize": True, "half_maps": True}


@pytest.fixture
def short_head_stage(monkeypatch):
    monkeypatch.setattr("mlic_fast.training.sampling.MAX_ADDED_EPOCHS", 1)


@pytest.mark.usefixtures("short_head_stage")
def test_when_tuning_does_harm_the_frozen_runs_model_is_kept(squares, tmp_path, cli):
    frozen = load_recipe(
        model="linear",
        backbone="test_resnet",
        pretrained=False,
        image_size=32,
        freeze_backbone=True,
        **HOLD_OUT,
    )
    expected = train(mf.read_labels(squares), tmp_path / "frozen", frozen)
    harmful = {"lr": 3.0, "weight_decay": 0.33, "gamma_neg": frozen.gamma_neg, "clip": frozen.clip}
    run = train_tiny(squares, tmp_path / "tuned", **harmful, **TUNED)
    assert max(record["mAP"] for record in run.history) < run.summary["metrics"]["mAP"]
    assert run.summary["epoch"] == 0
    assert_close(run.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    assert cli("report", run.folder).code == 0
    assert "from before the first epoch" in (run.folder / "report.html").read_text()


@pytest.mark.usefixtures("short_head_stage")
def test_a_run_that_tunes_one_stage_leaves_the_rest_and_resumes_exactly(squares, tmp_path):
    settings = TUNED | {"tune_stages": 1, "val_fraction": 0.0, "ema": 0.5}
    expected = train_tiny(squares, tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        train_tiny(squares, tmp_path / "run", options={"track": stop_in_epoch_2}, **settings)
    notes = []
    options = {"resume": True, "note": notes.append}
    assert_same_run(train_tiny(squares, tmp_path / "run", options=options, **settings), expected)
    assert not any("head first" in note for note in notes)

    before = train_tiny(squares, tmp_path / "frozen", freeze_backbone=True).model.backbone
    after = expected.model.backbone.state_dict()
    changed = [key for key, value in before.state_dict().items() if not value.equal(after[key])]
    assert {key.split(".")[0] for key in changed} == {"layer4"}


@pytest.mark.parametrize(
    ("name", "options", "tuned"),
    [
        ("test_vit", {}, {"blocks.5", "norm.weight", "norm.bias"}),
        ("test_vit", {"features_only": True}, {"model.blocks"}),
        ("test_convnext", {}, {"stages.3", "head.norm"}),
        ("test_convnext", {"features_only": True}, {"stages_3.downsample", "stages_3.blocks"}),
    ],
)
def test_the_last_stage_of_each_kind_of_backbone(name, options, tuned):
    backbone = timm.create_model(name, num_classes=0, **options)
    early = {p for layer in early_layers(backbone, 1) for p in layer.parameters(recurse=False)}
    names = [name for name, p in backbone.named_parameters() if p not in early]
    assert {".".join(name.split(".")[:2]) for name in names} == tuned


def test_the_stages_of_a_users_module_are_its_children_with_weights():
    first, second = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)
    assert stages(nn.Sequential(nn.Sequential(first, nn.ReLU(), second))) == [first, second]
    assert stages(first) == [first]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"tune_stages": 6}, "has 5 stages"), ({"tune_stages": 1, "freeze_backbone": True}, "none")],
)
def test_stages_that_cannot_be_tuned_are_refused(squares, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        train_tiny(squares, tmp_path / "run", **settings)


def test_a_run_goes_on_under_the_defaults_that_it_began_with(squares, tmp_path, monkeypatch):
    data, today = mf.read_labels(squares), tiny_recipe(model="ml_gcn", freeze_backbone=True)
    older, tables = {"half_maps": False, "lr": 7e-4, "pooling": "regions"}, resolving._from_tables
    with monkeypatch.context() as then:
        then.setattr(resolving, "_from_tables", lambda *given: tables(*given) | older)
        before = tiny_recipe(model="ml_gcn", freeze_backbone=True)
        expected = train(data, tmp_path / "whole", before)
        with pytest.raises(KeyboardInterrupt):
            train(data, tmp_path / "run", before, track=stop_in_epoch_2)
    asked = tiny_recipe(model="ml_gcn", freeze_backbone=True, lr=today.lr)
    with pytest.raises(ValueError, match=r"lr was 0\.0007"):
        train(data, tmp_path / "run", asked, resume=True)
    assert_same_run(train(data, tmp_path / "run", today, resume=True), expected)


def _small_backbone():
    backbone = nn.Conv2d(3, 4, 8, stride=8)
    backbone.data_config = {"image_size": 16}
    return backbone


@pytest.mark.usefixtures("short_head_stage")
def test_the_default_backbones_settings_do_not_reach_a_built_model(squares, tmp_path):
    data = mf.read_labels(squares)

    def used(folder, model, **settings):
        run = train(data, tmp_path / folder, load_recipe(epochs=1, **settings), model=model)
        return [run.recipe[key] for key in ("image_size", "lr", "backbone_lr_scale")]

    model = mf.create_model("linear", data.names, backbone=_small_backbone())
    assert used("built", model) == [16, 1e-4, 1.0]
    assert used("asked", model, image_size=24, backbone_lr_scale=0.1) == [24, 1e-4, 0.1]
    whole = nn.Sequential(_small_backbone(), nn.Flatten(), nn.Linear(16, len(data.names)))
    whole.data_config = {"image_size": 16}
    assert used("whole", whole) == [16, 1e-3, 1.0]


def test_a_transforms_size_comes_before_the_default_one(squares, tmp_path):
    recipe = load_recipe(backbone="test_resnet", pretrained=False, freeze_backbone=True, epochs=1)
    run = train(
        mf.read_labels(squares), tmp_path, recipe, transform=lambda _: torch.rand(3, 32, 32)
    )
    assert run.recipe["image_size"] == 32


class _SeveralMaps(mf.models.Head):
    def __init__(self, widths, labels):
        super().__init__()
        self.layer = nn.Linear(sum(widths), labels)

    def forward(self, maps):
        return self.layer(torch.cat([each.mean((2, 3)) for each in maps], dim=1))


@pytest.mark.usefixtures("own_registries")
def test_a_head_that_reads_several_maps_is_tuned_at_once(squares, tmp_path):
    @mf.models.register
    class Several(mf.models.Model):
        name, run_backbone = "several", staticmethod(feature_maps)

        def __init__(self, spec):
            super().__init__(spec)
            self.backbone, widths = mf.models.create_backbone(spec.backbone, False, [-2, -1])
            self.head = _SeveralMaps(widths, len(spec.labels))

    run = train_tiny(squares, tmp_path, model="several", head_first=True)
    assert not run.recipe["head_first"]


@pytest.mark.usefixtures("short_head_stage")
@pytest.mark.parametrize("learns", [True, False])
def test_a_head_may_keep_a_result_or_be_frozen_by_its_user(squares, tmp_path, learns):
    data = mf.read_labels(squares)
    model = mf.create_model("linear", data.names, backbone=_small_backbone())
    model.head.latest = model(torch.zeros(1, 3, 16, 16))
    model.head.requires_grad_(learns)
    run = train(data, tmp_path, load_recipe(epochs=1), model=model)
    assert run.recipe["head_first"] == learns


@pytest.mark.usefixtures("short_head_stage")
def test_a_head_with_no_grid_is_fitted_on_as_many_images_as_have_room(squares, tmp_path):
    settings = {"model": "csra", "head_first": True, "cache_gb": 20 * 96 * 4 / 1e9}
    run = train_tiny(squares, tmp_path / "run", options={"feature_cache": tmp_path}, **settings)
    assert 18 <= len(cached(tmp_path)) <= 20
    assert any("The head is fitted on" in note for note in run.summary["notes"])
    assert run.summary["train_images"] + run.summary["validation_images"] == 48


def test_tuning_one_stage_leaves_a_users_model_as_trainable_as_it_was(squares, tmp_path):
    data = mf.read_labels(squares)
    model = mf.create_model("linear", data.names, backbone="test_resnet", pretrained=False)
    model.backbone.conv1.requires_grad_(False)
    before = [parameter.requires_grad for parameter in model.parameters()]
    train(data, tmp_path, tiny_recipe(epochs=1, tune_stages=1), model=model)
    assert [parameter.requires_grad for parameter in model.parameters()] == before


def test_a_search_reads_the_maps_that_training_cached(squares, tmp_path):
    cache, paths = tmp_path / "cache", mf.read_labels(squares).paths
    options = {"feature_cache": cache}
    run = train_tiny(squares, tmp_path / "run", options=options, mixed_precision=False, **FROZEN)
    files = cached(cache)
    found = dict(similar_images(run, paths[0], paths, top_k=len(paths), feature_cache=cache))
    assert cached(cache) == files
    expected = dict(similar_images(run, paths[0], paths, top_k=len(paths)))
    assert found == pytest.approx(expected, abs=1e-3)


def test_a_recipe_may_give_a_built_model_any_name(squares, tmp_path):
    data = mf.read_labels(squares)
    model = mf.create_model("linear", data.names, backbone=_small_backbone())
    assert train(data, tmp_path, Recipe(model="mine", epochs=1), model=model).summary["finished"]


@pytest.mark.usefixtures("short_head_stage")
def test_the_first_tuned_epoch_is_saved_however_slow_saving_is(squares, tmp_path, monkeypatch):
    def crash(items, description, total):
        if description.startswith("Epoch 2"):
            raise MemoryError
        return items

    monkeypatch.setattr("mlic_fast.training.keeping._SAVING_SHARE", 1e-9)
    with pytest.raises(MemoryError):
        train_tiny(squares, tmp_path, options={"track": crash}, **TUNED)
    notes = []
    train_tiny(squares, tmp_path, options={"resume": True, "note": notes.append}, **TUNED)
    assert any(note.startswith("Resuming epoch 2") for note in notes)
