"""Every model learns, and takes the steps that its twin takes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import mlic_fast as mf
from tests.marks import slow_except
from tests.models.common import MODELS, TARGETS, make_images, small_model

WIDER = {
    "dfa": {"dim": 32},
    "mlcnn_if": {"hidden": 64, "blocks": 1},
    "sk_fusion": {"width": 16, "hidden": [64], "dropout": 0.0},
}


def patches(count, size):
    """Noise with a coloured patch for each of three labels, each present in 4 images of 10."""
    targets = torch.rand(count, 3) < 0.4
    cells = torch.zeros(count, 3, 4)
    places = torch.rand(count, 4).argsort(1)[:, :3, None]
    cells.scatter_(2, places, 2.0 * targets[..., None])
    images = F.interpolate(cells.unflatten(2, (2, 2)), size)
    return images + 0.3 * torch.randn_like(images), targets.long()


@pytest.mark.parametrize("name", slow_except(MODELS, *set(MODELS) - {"sk_fusion"}))
def test_held_out_map_is_far_above_chance(name):
    torch.manual_seed(0)
    size = {"sk_fusion": 97, "mlcnn_if": 8}.get(name, 16)
    (images, targets), (held_out, truth) = patches(96, size), patches(64, size)
    model = small_model(name, 3, targets, **WIDER.get(name, {}))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    for _ in range(40):
        batch = torch.randperm(len(images))[:12]
        optimizer.zero_grad()
        mf.AsymmetricLoss()(model(images[batch]), targets[batch]).backward()
        optimizer.step()
    assert mf.metrics.evaluate(model.for_inference()(held_out), truth)["mAP"] > 0.85


def loss_curve(model, loss, images):
    optimizer = torch.optim.SGD(model.head.parameters(), lr=2e-3, momentum=0.9)
    features, curve = model.forward_features(images), []
    features = [tap.detach() for tap in features] if type(features) is list else features.detach()
    for _ in range(8):
        optimizer.zero_grad()
        curve.append(loss(model.forward_head(features), TARGETS))
        curve[-1].backward()
        optimizer.step()
    return torch.stack(curve).detach()


@pytest.mark.parametrize("name", MODELS)
def test_training_follows_the_twins_loss_curve(name):
    model = small_model(name, **({"dropout": 0.0} if name == "dfa" else {}))
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    twin, images = mf.reference.twin(model), make_images(name, len(TARGETS))
    curve = loss_curve(model, mf.ops.asymmetric_loss, images)
    assert_close(curve, loss_curve(twin, mf.reference.asymmetric_loss, images), rtol=1e-3, atol=0)
    assert curve[-1] < 0.98 * curve[0]
