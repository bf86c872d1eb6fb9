"""Configs and state dicts in the forms that earlier releases wrote."""

import pytest
import torch
from torch import nn

import mlic_fast as mf
from mlic_fast._upgrade import model_config
from mlic_fast.models import restore_model
from tests.models.common import perturbed
from tests.models.test_growing import feature_model, features, with_a_label_more

GRAPH = ["adjacency.edge_index", "adjacency.weight", "adjacency.row_ptr"]
CENTRING = ["standardizer.centre", "standardizer.gain"]
ANCHOR = ["anchor.weight", "anchor.bias", "anchor.learns"]
KEPT = ["kept.learns", "weight"]


@pytest.mark.parametrize(
    ("name", "options", "new_name", "new_options"),
    [
        ("ml_gcn", {"neighbours": 0, "p": 0.3}, "ml_gcn", {"p": 0.3}),
        ("ml_m_gat", {"neighbours": 0, "p": 0.2, "heads": 2}, "ml_m_gat", {"heads": 2}),
        (
            "ml_gcn",
            {"neighbours": 4, "tau": 0.4, "residual": True, "pooling": "max", "p": 0.1},
            "neighbours",
            {"neighbours": 4, "pooling": "max", "p": 0.1},
        ),
        ("ml_m_gat", {"neighbours": 4}, "neighbours", {"neighbours": 4, "_heads": 8}),
        ("ml_m_gat", {"neighbours": 4, "heads": 2}, "neighbours", {"neighbours": 4, "_heads": 2}),
        ("mine", {"neighbours": 4}, "mine", {"neighbours": 4}),
    ],
)
def test_a_config(name, options, new_name, new_options):
    old = {"name": name, "options": dict(options), "anchored": True}
    new = model_config(old)
    assert new == {"name": new_name, "options": new_options, "anchored": True} == model_config(new)
    assert old == {"name": name, "options": options, "anchored": True}


@pytest.mark.parametrize(
    ("name", "options", "generations", "keys"),
    [
        ("linear", {}, 0, ["weight", "bias"]),
        ("linear", {"standardize": True}, 1, [*ANCHOR, "weight", "bias", *CENTRING]),
        ("neighbours", {"_heads": 2}, 0, ["weight", "bias", "attention", *GRAPH]),
        (
            "ml_gcn",
            {"residual": True},
            0,
            ["weight", "bias", "embeddings", *GRAPH, "layers.0.weight", "layers.1.weight"],
        ),
        (
            "csra",
            {},
            2,
            [*KEPT, *(f"kept.head.{key}" for key in KEPT), "kept.head.kept.head.weight"],
        ),
    ],
)
def test_a_flat_state_dict_loads(name, options, generations, keys):
    def build():
        model = feature_model(name, **options)
        for _ in range(generations):
            model = with_a_label_more(model)
        return model.eval()

    model, x = perturbed(build()), features(name)
    tensors = model.head.state_dict().values()
    old = dict(zip(keys, tensors, strict=True))
    outer = nn.ModuleDict({"my_wrapped": build().head})
    outer.load_state_dict({f"my_wrapped.{key}": value for key, value in old.items()})
    head = build().head
    assert head.load_state_dict(old | {"stray": x}, strict=False) == ([], ["stray"])
    assert list(old) == keys
    restored = restore_model(model.config, {f"head.{key}": value for key, value in old.items()})
    for found in (outer["my_wrapped"], head, restored):
        assert torch.equal(found(x), model(x))


def test_a_part_of_a_flat_state_dict_loads_and_wins_over_todays_keys():
    head = mf.create_head("linear", 2, 3)
    assert head.load_state_dict({"bias": torch.ones(2)}, strict=False) == (["wrapped.weight"], [])
    head.load_state_dict(head.state_dict() | {"weight": torch.ones(2, 3)})
    assert head(torch.ones(1, 3)).tolist() == [[4, 4]]


def test_the_parameters_keep_the_order_that_checkpoints_count_on():
    def names(name, **options):
        head = feature_model(name, **options).head
        return [key.replace("wrapped.", "") for key, _ in head.named_parameters()]

    layers = ["layers.0.weight", "layers.1.weight"]
    assert names("ml_gcn", residual=True) == ["weight", "bias", *layers]
    assert names("dfa", shortcut=True)[:4] == ["shortcut", "label_tokens", "weight", "bias"]
    assert names("sk_fusion", shortcut=True)[:3] == ["shortcut", "scales", "projections.0.weight"]
