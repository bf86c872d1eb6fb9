"""Creating models, and what is refused."""

import json
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from torch.testing import assert_close

import mlic_fast as mf
from mlic_fast.models import model_options, restore_model
from mlic_fast.models.registry import backbone_description
from tests.models.common import LABELS, MODELS, SMALL, TARGETS, small_model

COUNTS = mf.ops.cooccurrence(TARGETS).to_dense()
NO_OWN_COUNTS = COUNTS - COUNTS.diagonal().diag()

REFUSED = [
    ("ml_gnc", {}, "the models are csra, dfa, linear, ml_decoder, ml_gcn, ml_m_gat, mlcnn_if, ne"),
    ("ml_gcn", {"taus": 0.3}, "no option 'taus'; its options are tau, p, scheme"),
    ("linear", {"labels": []}, "at least one label"),
    ("linear", {"labels": -3}, "at least one label"),
    ("linear", {"labels": "cat"}, "labels must be a list"),
    ("linear", {"labels": ["cat", "cat"]}, "'cat' is repeated"),
    ("linear", {"labels": [1, 2]}, "labels must be strings"),
    ("linear", {"pooling": "mean"}, "pooling must be one of avg, max"),
    ("linear", {"pretrained": "no"}, "pretrained"),
    ("linear", {"backbone": torch.nn.Identity}, "timm model name or an nn.Module"),
    ("linear", {"backbone": "resnet5O"}, "unknown backbone 'resnet5O'; did you mean resnet5"),
    ("ml_gcn", {"tau": 1.5}, "tau"),
    ("ml_gcn", {"p": "0.2"}, "p must be a number"),
    ("ml_gcn", {"scheme": "dense"}, "reweighted, paper, binary"),
    ("ml_gcn", {"hidden": [64, 0]}, "hidden must be at least 1"),
    ("ml_gcn", {"hidden": "64"}, "hidden must be an integer"),
    ("ml_gcn", {"cooccurrence": torch.eye(4)}, r"cooccurrence must be \[5, 5\]"),
    ("ml_gcn", {"embeddings": torch.ones(4, 9)}, r"embeddings must be \[5, width\]"),
    ("ml_gcn", {"embeddings": "glove.txt"}, "embeddings must be a tensor or array"),
    ("ml_gcn", {"embeddings": torch.ones(5, 2) / torch.arange(5)[:, None]}, "'cat' are not finite"),
    ("ml_gcn", {"embeddings": torch.ones(5, 2), "one_hot": True}, "not both"),
    ("ml_gcn", {"labels": 10_001, "cooccurrence": None, "one_hot": True}, "at most 10,000"),
    ("ml_m_gat", {"labels": 4097}, "at most 4,096 labels"),
    ("ml_m_gat", {"cooccurrence": -COUNTS}, "not negative"),
    ("ml_m_gat", {"cooccurrence": NO_OWN_COUNTS}, "diagonal"),
    ("ml_m_gat", {"residual": "false"}, "residual"),
    ("ml_m_gat", {"heads": 0}, "heads"),
    ("dfa", {"labels": 10_001}, "at most 10,000 labels"),
    ("dfa", {"dim": 30}, "dim must be a multiple of heads"),
    ("dfa", {"joint_layers": -1}, "joint_layers"),
    ("dfa", {"stage": "conv4"}, "stage must be an integer"),
    ("mlcnn_if", {"backbone": "resnet18"}, "takes no backbone"),
    ("mlcnn_if", {"blocks": 2}, "1, 3, 5"),
    ("sk_fusion", {"reduction_dim": 0}, "reduction_dim"),
    ("sk_fusion", {"dropout": 1}, "dropout"),
    ("csra", {"heads": 3}, "heads must be one of 1, 2, 4, 6, 8; got 3"),
    ("csra", {"heads": True}, "heads must be an integer"),
    ("csra", {"lam": -0.1}, "lam must be in"),
    ("csra", {"affine": "yes"}, "affine must be True or False"),
    ("ml_decoder", {"dim": 100}, "dim must be a multiple of heads"),
    ("ml_decoder", {"queries": 0}, "queries must be at least 1"),
    ("ml_decoder", {"feed_forward": [64]}, "feed_forward must be an integer"),
    ("ml_decoder", {"dropout": 1}, "dropout"),
]


@pytest.mark.parametrize(("name", "arguments", "message"), REFUSED)
def test_refused_before_a_backbone_is_built(name, arguments, message, monkeypatch):
    built = []
    monkeypatch.setattr(timm, "create_model", lambda *names, **_: built.append(names))
    with pytest.raises((ValueError, TypeError), match=message):
        mf.create_model(name, **{"labels": LABELS, "cooccurrence": COUNTS, **arguments})
    assert not built


@pytest.mark.parametrize(
    ("options", "message"),
    [({"stage": 9}, "does not have the stages"), ({"dim": None, "heads": 5}, "set dim")],
)
def test_a_backbone_that_does_not_fit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        small_model("dfa", **options)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", [(3, 128, 128), (1, 128, 128, 3)])
def test_images_of_another_layout_are_named(name, shape):
    with pytest.raises(ValueError, match=r"images must have shape \[B, 3, H, W\]"):
        small_model(name)(torch.zeros(shape))


@pytest.mark.parametrize("name", ["ml_gcn", "ml_m_gat"])
def test_counts_may_be_sparse_dense_or_numpy(name):
    expected = small_model(name).label_graph.to_dense()
    for counts in (COUNTS, COUNTS.to_sparse(), COUNTS.numpy().astype(np.float64)):
        assert_close(small_model(name, cooccurrence=counts).label_graph.to_dense(), expected)


@pytest.mark.parametrize("name", ["ml_gcn", "ml_m_gat"])
def test_without_counts_the_graph_has_only_self_loops(name):
    with pytest.warns(UserWarning, match="no cooccurrence"):
        model = small_model(name, cooccurrence=None)
    assert_close(model.label_graph.to_dense(), torch.eye(5))


def test_a_count_gives_numbered_labels_and_unused_inputs_are_ignored():
    model = small_model("linear", np.int64(3), embeddings=torch.ones(9, 9))
    assert model.labels == ["0", "1", "2"]


def test_options_are_listed_with_their_defaults():
    assert model_options("mlcnn_if") == {
        "interactions": True,
        "blocks": 5,
        "hidden": 1024,
        "normalize": False,
        "first_pool": 2,
        "batch_norm": False,
    }


def test_weights_of_another_model_are_refused():
    with pytest.raises(ValueError, match="does not fit the linear"):
        restore_model(small_model("linear").config, small_model("ml_gcn").state_dict())


def test_only_a_model_has_a_twin():
    with pytest.raises(TypeError, match="create_model"):
        mf.reference.twin(torch.nn.Linear(2, 2))


def described(name, **options):
    return backbone_description(small_model(name, **options).config)


def test_models_that_read_the_last_map_describe_one_backbone():
    found = [described(name) for name in MODELS if name not in ("mlcnn_if", "sk_fusion")]
    found += [described("linear", pooling="peaks", grid=2, class_token=0)]
    assert {json.dumps(each) for each in found} == {json.dumps(found[0])}


def test_whatever_changes_the_features_changes_the_description():
    linear = small_model("linear").config
    found = [
        described("linear"),
        described("linear", backbone="test_vit"),
        described("linear", backbone="test_vit", class_token=0.5),
        described("dfa", stage=-2),
        described("sk_fusion"),
        described("mlcnn_if", blocks=1),
        described("mlcnn_if", blocks=3),
        backbone_description(linear | {"patches": True}),
        backbone_description(linear | {"timm": {"architecture": "test_vit"}}),
    ]
    assert len({json.dumps(each) for each in found}) == len(found)


@pytest.mark.parametrize("name", MODELS)
def test_a_config_without_its_defaults_describes_the_same_backbone(name):
    config = small_model(name).config
    bare = config | {"options": SMALL[name]}
    assert json.dumps(backbone_description(bare)) == json.dumps(backbone_description(config))


def test_a_users_model_is_described_by_its_name_and_options():
    config = {"name": "mine", "backbone": "resnet18", "options": {"width": 3, "grid": 2}}
    found = backbone_description(config)
    assert (found["name"], found["options"]) == ("mine", {"width": 3})


def test_describing_a_backbone_imports_no_timm():
    script = """
import sys
from mlic_fast.models.registry import backbone_description
backbone_description({"name": "sk_fusion", "backbone": "vgg16", "options": {}})
assert "timm" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
