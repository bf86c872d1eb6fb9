"""Heads and models over features that were computed elsewhere."""

import json
import pickle

import pytest
import torch
from torch.testing import assert_close

import mlic_fast as mf
from mlic_fast.models import create_feature_model, create_head, restore_model
from tests.models.common import LABELS, MODELS, SMALL, TARGETS, make_images, perturbed, small_model

POOLED = ["linear", "ml_gcn", "ml_m_gat", "mlcnn_if", "neighbours"]


def small(create, name, in_features=12, **options):
    counts = mf.ops.cooccurrence(TARGETS)
    return create(name, LABELS, in_features, cooccurrence=counts, **SMALL[name] | options).eval()


@pytest.mark.parametrize("name", MODELS)
def test_a_head_alone_is_the_models_head(name):
    model = perturbed(small_model(name)).eval()
    features = model.forward_features(make_images(name))
    widths = [tap.shape[1] for tap in features] if name == "sk_fusion" else features.shape[1]
    head = small(create_head, name, widths)
    head.load_state_dict(model.head.state_dict())
    assert torch.equal(pickle.loads(pickle.dumps(head))(features), model.forward_head(features))


@pytest.mark.parametrize("name", MODELS)
def test_a_head_restores_without_its_backbone(name):
    model = perturbed(small_model(name)).eval()
    maps = model.forward_features(make_images(name))
    widths = [each.shape[1] for each in (maps if name == "sk_fusion" else [maps])]
    weights = model.head.state_dict(prefix="head.")
    head = restore_model(model.config | {"backbone": None, "in_features": widths}, weights).head
    assert head.signature == model.head.signature
    assert torch.equal(head(maps), model.head(maps))
    assert_close(head(model.head.compact(maps)), model.head(maps))


@pytest.mark.parametrize("name", POOLED)
def test_vectors_tokens_and_maps_of_the_same_values_agree(name):
    head, maps = small(create_head, name), torch.randn(3, 12, 2, 5)
    vectors = maps.amax((2, 3)) if name == "mlcnn_if" else maps.mean((2, 3))
    for features in (vectors, vectors.double(), maps.flatten(2).mT):
        assert_close(head(features), head(maps))


def test_dfa_lays_tokens_out_as_a_square_or_a_column():
    head = small(create_head, "dfa")
    for maps in (torch.randn(2, 12, 3, 3), torch.randn(2, 12, 5, 1)):
        assert_close(head(maps.flatten(2).mT), head(maps))


@pytest.mark.parametrize("name", [*POOLED, "dfa", "csra", "ml_decoder"])
def test_a_feature_model_restores_folds_and_equals_its_twin(name):
    model, maps = perturbed(small(create_feature_model, name)), torch.randn(2, 12, 3, 3)
    restored = restore_model(json.loads(json.dumps(model.config)), model.state_dict())
    assert (restored.in_features, restored.config) == (12, model.config)
    tokens = maps.flatten(2).mT
    for found in (
        restored(tokens),
        model.for_inference()(tokens),
        model.forward_head(model.frozen_features(tokens)),
        mf.reference.twin(model)(maps),
    ):
        assert_close(found, model(maps))
    assert model.embed(tokens).ndim == 2
    with pytest.raises(ValueError, match="takes precomputed features, not images"):
        model.check_image_size(224)


@pytest.mark.parametrize(
    ("name", "in_features", "features", "message"),
    [
        ("sk_fusion", 12, None, "needs the maps of 3 stages"),
        ("sk_fusion", [4, 4, 4], torch.ones(2, 4), "a list of 3 maps"),
        ("sk_fusion", [4, 4, 4], torch.ones(2, 16, 4), "a list of 3 maps"),
        ("sk_fusion", [4, 4, 4], [torch.ones(2, 4, 3, 3)] * 3, "at least 4 × 4"),
        ("dfa", 12, torch.ones(2, 12), "needs a map"),
        ("csra", 12, torch.ones(2, 12), "needs a map"),
        ("ml_decoder", 12, torch.ones(2, 12), "needs a map"),
        ("linear", [4, 4], None, "reads one stage"),
        ("linear", 0, None, "in_features must be at least 1"),
        ("linear", 7.5, None, "in_features must be an integer"),
        ("linear", 12, torch.ones(2, 13), r"must have shape \[B, 12\] or .* got \[2, 13\]"),
        ("linear", 12, torch.ones(12), "must have shape"),
        ("linear", 12, torch.ones(2, 12).numpy(), "must be a tensor, got ndarray"),
        ("linear", 12, torch.ones(2, 12).long(), "must have dtype float32"),
    ],
)
def test_what_a_head_refuses(name, in_features, features, message):
    with pytest.raises((ValueError, TypeError), match=message):
        small(create_head, name, in_features)(features)


def test_a_head_takes_its_features_by_keyword():
    head, features = create_head("linear", 3, 12), torch.randn(2, 12).double()
    assert torch.equal(head(features=features), head(features))
