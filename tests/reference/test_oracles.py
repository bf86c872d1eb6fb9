"""The references against independent implementations."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.preprocessing import PolynomialFeatures
from timm.loss import AsymmetricLossMultiLabel

import mlic_fast as mf
from tests.ops.common import random_graph, results


@pytest.mark.parametrize(
    "options", [(0, 4, 0.05), (1, 4, 0.05), (2, 2, 0), (0, 0, 0), (0, 0, 0.2)], ids=str
)
@pytest.mark.parametrize("detach", [False, True])
def test_loss_equals_timm(options, detach):
    torch.manual_seed(0)
    options = dict(zip(("gamma_pos", "gamma_neg", "clip"), options, strict=True))
    logits, targets = 2 * torch.randn(6, 30).double(), (torch.rand(6, 30) < 0.3).double()
    peer = AsymmetricLossMultiLabel(**options, disable_torch_grad_focal_loss=detach)
    ours = results(
        lambda x: mf.reference.asymmetric_loss(x, targets, detach_focus=detach, **options), [logits]
    )
    expected = results(lambda x: peer(x, targets), [logits])  # timm works in float32
    torch.testing.assert_close(ours, expected, check_dtype=False, rtol=1e-4, atol=1e-5)


def test_loss_without_focus_is_cross_entropy_for_soft_targets_too():
    logits, targets = 30 * torch.randn(6, 30).double(), torch.rand(6, 30).double()
    ours = mf.reference.asymmetric_loss(logits, targets, gamma_neg=0, clip=0, reduction="mean")
    torch.testing.assert_close(ours, F.binary_cross_entropy_with_logits(logits, targets))


@pytest.mark.parametrize("concat", [False, True])
@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_attention_layer_equals_pyg(concat, name):
    from torch_geometric.nn import GATConv

    torch.manual_seed(0)
    graph, x = random_graph(12), torch.randn(12, 7)
    ours = mf.nn.GraphAttention(7, 5, heads=3, concat=concat)
    peer = GATConv(7, 5, heads=3, concat=concat, add_self_loops=False)
    pairs = [
        (ours.weight, peer.lin.weight),
        (ours.source_attention, peer.att_src),
        (ours.target_attention, peer.att_dst),
        (ours.bias, peer.bias),
    ]
    for mine, theirs in pairs:
        theirs.data.copy_(mine.data.normal_())
    with mf.use_backend(name):
        out = ours(x, graph)
    expected = peer(x, graph.edge_index)
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)
    out.sin().sum().backward()
    expected.sin().sum().backward()
    for mine, theirs in pairs:
        torch.testing.assert_close(mine.grad, theirs.grad.view_as(mine), rtol=1e-4, atol=1e-4)


def test_dropout_drops_its_share_independently():
    from mlic_fast.reference.graph_attention import keep_mask

    keep = keep_mask(torch.tensor(7), 2, 20_000, 2, 0.3).movedim(1, -1).flatten(0, 1).double()
    assert keep.mean(1).tolist() == pytest.approx([0.7] * 4, abs=0.015)
    streams = torch.cat([keep[:, 1:], keep[:1, :-1]])
    assert (streams.corrcoef() - torch.eye(5)).abs().max() < 0.03


@pytest.mark.parametrize("features", [1, 2, 9])
def test_features_equal_scikit_learn(features):
    x = torch.randn(4, features).double()
    expected = PolynomialFeatures(2, include_bias=False).fit_transform(x.numpy())
    torch.testing.assert_close(mf.reference.interaction_features(x), torch.from_numpy(expected))


@pytest.mark.parametrize(
    ("scheme", "adjacency"),
    [
        ("reweighted", [[0.8, 0.1, 0], [0.2, 0.8, 0.2], [0, 0.1, 0.8]]),
        ("paper", [[0.8, 0.2, 0], [0.1, 0.8, 0.1], [0, 0.2, 0.8]]),
        ("binary", [[1, 1, 0], [1, 1, 1], [0, 1, 1.0]]),
    ],
)
def test_reweighting_worked_by_hand(scheme, adjacency):
    counts = torch.tensor([[5, 2, 1], [2, 4, 3], [1, 3, 3]])  # 2/5 passes 0.4, and 1/3 does not
    adjacency = torch.tensor(adjacency)
    root = adjacency.sum(1).rsqrt().diag()
    expected = root @ (adjacency.T if scheme == "reweighted" else adjacency) @ root
    graph = mf.reference.reweight_adjacency(counts, scheme=scheme)
    torch.testing.assert_close(graph.to_dense(), expected)
