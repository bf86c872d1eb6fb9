"""A checkpoint in the authors' layout, built here from torchvision's ResNet-101."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close

import mlic_fast as mf
from mlic_fast.models import import_ml_gcn, restore_model

LABELS = ["bird", "cat", "person"]
VECTORS = torch.randn(3, 300, generator=torch.Generator().manual_seed(0))
ADJACENCY = torch.tensor([[1, 0.25, 0.125], [0, 1, 0.125], [0, 0, 1]])
HEAD = {"A": ADJACENCY, "gc1.weight": torch.zeros(300, 8), "gc2.weight": torch.zeros(8, 2048)}


def test_the_import_gives_the_checkpoints_logits(tmp_path):
    torch.manual_seed(0)
    resnet = torchvision.models.resnet101(zero_init_residual=True).eval()
    features = nn.Sequential(*list(resnet.children())[:8])
    for layer in features.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.data += 0.1
            layer.running_mean.normal_(std=0.1)
    first, second = 0.05 * torch.randn(300, 1024), 0.02 * torch.randn(1024, 2048)
    state = {k: v for k, v in features.state_dict(prefix="features.").items() if "tracked" not in k}
    state |= {"A": ADJACENCY, "gc1.weight": first, "gc2.weight": second}
    path = tmp_path / "voc_checkpoint.pth.tar"
    content = {"epoch": 9, "arch": None, "state_dict": state, "best_score": torch.tensor(94.0)}
    torch.save(content, path, _use_new_zipfile_serialization=False)

    images, scale = torch.randn(2, 3, 64, 64), ADJACENCY.sum(1).rsqrt().diag()
    graph = scale @ ADJACENCY.T @ scale
    classifiers = graph @ F.leaky_relu(graph @ VECTORS @ first, 0.2) @ second
    model = import_ml_gcn(path, LABELS, VECTORS.numpy())
    with torch.no_grad():
        expected = features(images).amax((2, 3)) @ classifiers.T
        assert_close(model(images), expected, rtol=1e-4, atol=1e-4)
        assert torch.equal(restore_model(model.config, model.state_dict())(images), model(images))
    assert model.labels == LABELS


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


def test_code_in_the_file_is_not_run(tmp_path):
    torch.save({"state_dict": HEAD, "arch": MakesFolder(tmp_path / "ran")}, tmp_path / "model.pth")
    with pytest.raises(ValueError, match="nothing else is loaded"):
        import_ml_gcn(tmp_path / "model.pth", LABELS, VECTORS)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "labels", "vectors", "message"),
    [
        ([1, 2], LABELS, VECTORS, "no state_dict"),
        ({"fc.weight": torch.ones(1)}, LABELS, VECTORS, "no matrix 'A'"),
        (HEAD, LABELS[:2], VECTORS, "trained on 3 labels, but labels gives 2"),
        (HEAD, LABELS, None, "the vectors that .* was trained with; got NoneType"),
        (HEAD, LABELS, VECTORS[:, :50], r"embeddings must be \[3, 300\]"),
        pytest.param(HEAD, 3, VECTORS, "not an ML-GCN on ResNet-101", marks=pytest.mark.slow),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, content, labels, vectors, message):
    torch.save(content, tmp_path / "model.pth")
    with pytest.raises(ValueError, match=message):
        mf.models.import_ml_gcn(tmp_path / "model.pth", labels, vectors)


def test_a_missing_or_cut_off_file_is_named(tmp_path):
    path = tmp_path / "model.pth"
    with pytest.raises(ValueError, match=r"cannot read .*model\.pth: No such file"):
        import_ml_gcn(path, LABELS, VECTORS)
    torch.save(HEAD, path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"model\.pth is damaged"):
        import_ml_gcn(path, LABELS, VECTORS)
