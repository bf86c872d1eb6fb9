"""Small forms of every model."""

import torch

import mlic_fast as mf
from mlic_fast.models._summary import Standardizer

LABELS = ["cat", "dog", "sofa", "person", "never seen"]
TARGETS = torch.tensor(
    [
        [1, 0, 1, 0, 0],
        [1, 0, 1, 1, 0],
        [0, 1, 0, 1, 0],
        [0, 1, 0, 1, 0],
        [0, 0, 1, 1, 0],
        [0, 0, 0, 1, 0],
        [0, 1, 0, mf.UNKNOWN, 0],
    ]
)
SMALL = {
    "csra": {"heads": 2},
    "dfa": {"dim": 16, "image_layers": 1, "joint_layers": 2},
    "linear": {},
    "ml_decoder": {"dim": 16, "queries": 3, "heads": 2, "feed_forward": 24},
    "ml_gcn": {"hidden": [24]},
    "ml_m_gat": {"hidden": 24, "label_dim": 8, "heads": 2},
    "mlcnn_if": {"hidden": 16, "blocks": 3},
    "neighbours": {"neighbours": 2},
    "sk_fusion": {"width": 8, "reduction_dim": 8, "hidden": [16, 16]},
}
MODELS = list(SMALL)


def small_model(name, labels=LABELS, targets=TARGETS, *, seed=0, **options):
    torch.manual_seed(seed)
    backbone = {} if name == "mlcnn_if" else {"backbone": "test_resnet"}
    counts = mf.ops.cooccurrence(targets)
    options = {"cooccurrence": counts, **backbone, **SMALL[name], **options}
    return mf.create_model(name, labels, pretrained=False, **options)


def perturbed(model):
    """Move every weight off its first value, as zeros and identities would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        for layer in model.modules():
            if isinstance(layer, Standardizer):
                layer.centre.normal_(std=0.1)
                layer.gain.fill_(0.7)
    return model


def image_size(name):
    return {"sk_fusion": 104, "mlcnn_if": 16}.get(name, 40)


def make_images(name, batch=2):
    """Not square, and with sides that no pooling divides evenly."""
    size = image_size(name)
    return torch.randn(batch, 3, size + 33, size + 97, generator=torch.Generator().manual_seed(1))


def gradients(model, images):
    """The logits, and by name the gradient of a fixed mix of them."""
    logits = model(images)
    mix = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)).to(logits)
    names, parameters = zip(*model.named_parameters(), strict=True)
    return logits, dict(zip(names, torch.autograd.grad(logits, parameters, mix), strict=True))


def assert_same_gradients(found, expected, tolerance):
    """Each to within ``tolerance`` of its own largest entry."""
    assert list(found) == list(expected)
    for name, gradient in expected.items():
        bound = tolerance * gradient.abs().max() + tolerance * 1e-3
        assert (found[name] - gradient).abs().max() <= bound, name
