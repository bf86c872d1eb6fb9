"""The start in closed form, and the defaults that follow from the data."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch.testing import assert_close

import mlic_fast as mf
from mlic_fast.inference.engines import in_torch
from mlic_fast.training import closed_form, load_recipe, train
from mlic_fast.training.choices import choices_of
from mlic_fast.training.closed_form import bias_shifts, ridge_classifiers
from mlic_fast.training.resolving import Facts, resolve
from tests.marks import slow_except
from tests.models.common import SMALL
from tests.training.common import TINY, long_tail, tiny_recipe


def sample(images=400, width=12, noise=1.0):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(images, width, generator=generator) * torch.linspace(0.2, 2, width)
    scores = x @ torch.randn(width, 6, generator=generator)
    scores += noise * torch.randn(images, 6, generator=generator)
    return x, (scores > 2).to(torch.int8)


def solved(x, targets):
    return ridge_classifiers(zip(x.split(64), targets.split(64), strict=True), targets.shape[1])


def test_the_directions_are_scikit_learns_at_one_spread(monkeypatch):
    monkeypatch.setattr(closed_form, "_RIDGES", [0.5])
    x, targets = sample()
    alpha = 0.5 * len(x) * float(x.var(0, correction=0).mean())
    expected = torch.from_numpy(Ridge(alpha).fit(x, targets).coef_).float()
    expected *= 0.6 / (x @ expected.T).std(0, correction=0)[:, None]
    assert_close(solved(x, targets), expected, atol=1e-4, rtol=1e-3)


def test_noisier_labels_get_a_stronger_ridge(monkeypatch):
    chosen, best = [], closed_form._best_ridge
    monkeypatch.setattr(closed_form, "_best_ridge", lambda *a: chosen.append(best(*a)) or best(*a))
    for noise in (0.0, 20.0):
        solved(*sample(noise=noise))
    assert chosen[1] > 10 * chosen[0]


def test_unknown_targets_are_no_negatives_and_a_label_with_one_kind_gets_zeros():
    x = torch.tensor([[1.0], [1], [-1], [-1], [9], [9]])
    unknown = mf.UNKNOWN
    labels = [[1, 1, 0, 0, unknown, unknown], [0] * 6, [1, 1, 1, 1, unknown, 1], [unknown] * 6]
    weights = solved(x - x.mean(), torch.tensor(labels).T)
    assert weights[0] > 0 and not weights[1:].any()


@pytest.mark.parametrize("widest", [8, 4096])
def test_fewer_images_than_features_and_a_constant_feature(monkeypatch, widest):
    monkeypatch.setattr(closed_form, "_WIDEST", widest)
    x, targets = sample(20, 50)
    x[:, 0] = 0
    assert mf.metrics.evaluate(x @ solved(x, targets).T, targets)["mAP"] > 0.9


def test_shifted_logits_predict_each_label_as_often_as_wanted():
    logits = 1.5 * torch.randn(500, 3, generator=torch.Generator().manual_seed(0)) + 40
    wanted = torch.tensor([-9.0, -4, 0.5])
    shares = (logits + bias_shifts(logits, wanted)).sigmoid().mean(0)
    assert_close(shares.logit(), wanted, atol=0.02, rtol=0)


def held_out_map(folder, data, features, **settings):
    rows = np.arange(len(data))
    seen, unseen = rows[: 2 * len(rows) // 3], rows[2 * len(rows) // 3 :]
    recipe = load_recipe(freeze_backbone=True, val_fraction=0.0, folds=0, **settings)
    run = train(data.subset(seen), folder, recipe, features=features[seen])
    return mf.metrics.evaluate(run.logits(features=features[unseen]), data.rows(unseen))["mAP"]


@pytest.mark.parametrize(
    "name", ["linear", "ml_gcn", "ml_m_gat", *slow_except(["csra", "dfa", "ml_decoder"])]
)
def test_every_head_learns_rare_labels(tmp_path, name):
    data, features = long_tail()
    options = {"dfa": SMALL["dfa"] | {"epochs": 1}, "ml_decoder": {"dim": 64, "feed_forward": 64}}
    tokens = features[:, None].expand(-1, 4, -1)
    score = held_out_map(tmp_path, data, tokens, model=name, **options.get(name, {}))
    assert score > (0.1 if name == "ml_decoder" else 0.5)  # guessing gives 0.03


@pytest.mark.parametrize(("distinct", "least_gain"), [(0.0, 0.0), (1.0, -0.015)])
def test_the_graph_is_weakened_only_where_neighbours_look_unlike(tmp_path, distinct, least_gain):
    data, features = long_tail(distinct=distinct)
    linked, alone = (held_out_map(tmp_path / str(p), data, features, p=p) for p in (0.2, 0.0))
    assert linked - alone > least_gain
    run = mf.load(tmp_path / "0.2")
    assert any("weaker edges" in note for note in run.summary["notes"]) == bool(distinct)
    assert_close(run.model.label_graph.to_dense().sum(1), torch.ones(240))


@pytest.mark.parametrize("labels", slow_except([20, 240], 240))
def test_one_rate_suits_features_of_any_kind(tmp_path, labels):
    data, x = long_tail(labels=labels)
    kinds = {"plain": x, "large": 1e4 * x + 1e5, "unit": x / x.norm(dim=1, keepdim=True)}
    kinds["sparse"] = torch.cat([x > 1.2 * x.std(), x < -1.2 * x.std()], 1)
    scores = {kind: held_out_map(tmp_path / kind, data, each) for kind, each in kinds.items()}
    assert scores["large"] == pytest.approx(scores["plain"], abs=0.01)
    assert scores["unit"] > scores["plain"] - 0.05 and scores["sparse"] > 0.6 * scores["plain"]


@pytest.mark.parametrize("name", ["ml_gcn", "mlcnn_if"])
def test_a_network_from_scratch_starts_at_the_log_odds(squares, tmp_path, name):
    paths = mf.read_labels(squares).paths
    data = mf.LabelSet.from_lists(paths, [[f"{i} {j}" for j in range(5)] for i in range(48)])
    backbone = {"backbone": ""} if name == "mlcnn_if" else {}
    recipe = tiny_recipe(model=name, epochs=1, val_fraction=0.0, **backbone)
    assert train(data, tmp_path, recipe).history[0]["loss"] < 0.2 * 240  # at even odds it is 0.69


def test_fine_tuning_begins_from_the_closed_form(squares, tmp_path):
    paths = mf.read_labels(squares).paths
    data = mf.LabelSet.from_lists(paths, [[f"{i} {j}" for j in range(5)] for i in range(48)])
    settings = {"epochs": 1, "head_first": True, "val_fraction": 0.0, "lr": 1e-9}
    run = train(data, tmp_path, load_recipe(**TINY | settings | {"backbone": "test_vit"}))
    assert run.model.name == "neighbours" and run.history[0]["loss"] < 0.2 * 240


def suited(images=5000, labels=3000, source="default", vectors=False, **settings):
    choices = choices_of(load_recipe(source, freeze_backbone=True, **settings))
    return resolve(choices, Facts(images=images, labels=labels, vectors=vectors))


def test_the_defaults_follow_the_data_and_leave_what_was_chosen():
    assert suited(labels=199) == load_recipe(freeze_backbone=True)
    assert suited(source="paper") == load_recipe("paper", freeze_backbone=True)
    assert (suited().closed_form, suited().model) == (True, "neighbours")
    assert [suited(images).batch_size for images in (500, 13_000, 10**6)] == [128, 256, 1024]
    assert suited(10**6, 50_000).batch_size == 512
    assert suited(backbone="resnet18").options["pooling"] == "avg" != suited().options["pooling"]
    own = suited(epochs=10, batch_size=32, lr=2e-4, pooling="max", closed_form=False)
    assert (own.epochs, own.min_steps, own.batch_size, own.lr) == (10, 0, 32, 2e-4)
    assert (own.options["pooling"], own.closed_form) == ("max", False)
    assert suited(backbone="resnet18", grid=2).options["pooling"] == "peaks"


@pytest.mark.parametrize("name", ["linear", "ml_gcn", "ml_m_gat", "neighbours"])
@pytest.mark.parametrize("labels", [199, 200])
def test_a_name_means_one_model_at_any_number_of_labels(name, labels):
    assert suited(labels=labels, model=name).model == name
    assert suited(labels=labels).model == ("linear" if labels < 200 else "neighbours")


@pytest.mark.parametrize(
    ("labels", "options", "model"),
    [
        (20, {"pooling": "max"}, "linear"),
        (20, {"p": 0.1}, "ml_gcn"),
        (20, {"neighbours": 4, "p": 0.1}, "neighbours"),
        (3000, {"p": 0.1}, "neighbours"),
        (3000, {"tau": 0.3, "p": 0.1}, "ml_gcn"),
    ],
)
def test_the_default_model_has_a_use_for_the_options_that_were_given(labels, options, model):
    found = suited(labels=labels, **options)
    assert found.model == model and found.options.items() >= options.items()


def test_a_small_set_gets_a_higher_rate_unless_its_head_is_solved_for():
    usual = load_recipe(freeze_backbone=True).lr
    assert suited(499, 20).lr > usual == suited(500, 20).lr
    assert suited(499, 20, vectors=True).lr == suited(500, 20, vectors=True).lr < usual


def test_label_vectors_go_to_a_model_that_reads_them(squares, tmp_path):
    data, recipe = mf.read_labels(squares), load_recipe(**TINY, epochs=1)
    assert train(data, tmp_path, recipe, embeddings=torch.eye(3)).model.name == "ml_gcn"


def test_an_option_of_another_model_names_that_model():
    with pytest.raises(ValueError, match="linear has no option 'lam', which needs --model csra"):
        suited(labels=20, lam=0.3)


@pytest.mark.parametrize("labels", [20, 3000])
@pytest.mark.parametrize("choice", [{"closed_form": False}, {"model": "ml_gcn", "residual": False}])
def test_a_head_that_is_not_solved_for_keeps_the_usual_schedule(labels, choice):
    found = suited(labels=labels, vectors=True, **choice)
    usual = load_recipe(freeze_backbone=True, **choice | {"model": found.model})
    assert (found.lr, found.epochs, found.batch_size) == (usual.lr, 10, 32)


@pytest.mark.parametrize("transform", [None, lambda image: image])
def test_the_backbone_does_not_take_the_heads_large_batch(
    squares, tmp_path, monkeypatch, transform
):
    sizes, apply = [], in_torch.TorchExtractor.apply
    monkeypatch.setattr(in_torch, "_CPU_PIXELS_PER_THREAD", 10**9)  # a GPU has no such limit
    monkeypatch.setattr(
        in_torch.TorchExtractor, "apply", lambda *a: sizes.append(len(a[2])) or apply(*a)
    )
    paths = mf.read_labels(squares).paths
    data = mf.LabelSet.from_lists(paths, [[f"{i} {j}" for j in range(5)] for i in range(48)])
    recipe = tiny_recipe(freeze_backbone=True, epochs=1, val_fraction=0.0)
    train(data, tmp_path, recipe, transform=transform)
    assert max(sizes) == 32
