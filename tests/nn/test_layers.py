import pytest
import torch
import torch.nn.functional as F

import mlic_fast as mf
from tests.ops.common import random_graph


@pytest.mark.parametrize("sizes", [(3, 8), (8, 3)])
def test_graph_conv_equals_the_dense_product(sizes):
    matrix, x = torch.rand(6, 6).tril(), torch.randn(2, 6, sizes[0])
    layer = mf.nn.GraphConv(*sizes, bias=True)
    expected = matrix @ x @ layer.weight.T + layer.bias
    torch.testing.assert_close(layer(x, mf.Graph.from_dense(matrix)), expected)


@pytest.mark.parametrize("sizes", [(3, 8), (8, 3)])
def test_graph_conv_learns_the_weights_that_it_is_given(sizes):
    graph, layer, x = random_graph(6), mf.nn.GraphConv(*sizes), torch.randn(6, sizes[0])
    matrix, (source, target) = torch.rand(2, 6, 6, requires_grad=True), graph.edge_index
    outs = (
        layer(x, graph, matrix[:, target, source]),
        (matrix * graph.to_dense()) @ x @ layer.weight.T,
    )
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), matrix)] for y in outs))


@pytest.mark.parametrize("width", [3, 7])
def test_attention_returns_the_shares_of_pyg(width):
    geometric = pytest.importorskip("torch_geometric.nn")
    graph, x, layer = random_graph(9), torch.randn(9, 4), mf.nn.GraphAttention(4, width, heads=2)
    peer = geometric.GATConv(4, width, heads=2, concat=False, add_self_loops=False)
    peer.lin.weight.data = layer.weight
    peer.att_src.data, peer.att_dst.data = (
        layer.source_attention[None],
        layer.target_attention[None],
    )
    out, (_, shares) = peer(x, graph.edge_index, return_attention_weights=True)
    torch.testing.assert_close(layer(x, graph, return_attention=True), (out, shares))


def test_attention_drops_edges_only_in_training():
    graph, x = random_graph(20, 0.8), torch.randn(20, 4)
    layer = mf.nn.GraphAttention(4, 3, heads=2, dropout=0.5)
    assert not torch.equal(layer(x, graph), layer(x, graph))
    assert torch.equal(layer.eval()(x, graph), layer(x, graph))


@pytest.mark.parametrize("shape", [(9, 4), (2, 9, 4)])
def test_attention_that_widens_gives_the_mean_of_its_heads(shape):
    graph, x = random_graph(9), torch.randn(shape, requires_grad=True)
    layer, bias = mf.nn.GraphAttention(4, 7, heads=3, bias=False), torch.randn(graph.num_edges)
    out = layer(x, graph, bias)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(x, graph, bias).float(), out, atol=0.05, rtol=0.05)
    layer.concat = True  # the heads are then projected before they cross the edges
    expected = layer(x, graph, bias).unflatten(-1, (3, 7)).mean(-2)
    found, wanted = (
        [y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])]
        for y in (out, expected)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_interaction_linear_equals_a_linear_layer_over_the_expansion():
    layer, x = mf.nn.InteractionLinear(6, 4), torch.randn(5, 6)
    expected = F.linear(mf.reference.interaction_features(x), layer.weight, layer.bias)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("name", ["GraphConv", "GraphAttention", "InteractionLinear"])
def test_layers_under_autocast_and_the_compiler(name):
    torch.manual_seed(0)
    layer, x = getattr(mf.nn, name)(6, 4), torch.randn(7, 6)
    inputs = (x,) if name == "InteractionLinear" else (x, random_graph(7))
    expected = layer(*inputs)
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        layer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            out = run(*inputs)
        out.sum().backward()
        torch.testing.assert_close(out.float(), expected, rtol=0.05, atol=0.05)
        assert layer.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("name", ["GraphConv", "GraphAttention", "InteractionLinear"])
def test_layers_name_a_wrong_size(name):
    with pytest.raises(ValueError, match="in_features"):
        getattr(mf.nn, name)(0, 4)
    inputs = () if name == "InteractionLinear" else (random_graph(7),)
    with pytest.raises(ValueError, match=r"x must have shape .*6\]"):
        getattr(mf.nn, name)(6, 4)(torch.zeros(7, 5), *inputs)


def test_asymmetric_loss_passes_on_its_options():
    options = {"gamma_pos": 1, "gamma_neg": 2, "clip": 0.1, "weight": torch.rand(5)}
    options["pos_weight"] = torch.rand(5)
    logits, targets = torch.randn(3, 5), torch.rand(3, 5).round()
    expected = mf.reference.asymmetric_loss(logits, targets, reduction="sum", **options)
    loss = mf.AsymmetricLoss(reduction="sum", **options)
    torch.testing.assert_close(loss(logits, targets), expected)


def test_cost_sensitive_loss_weighs_rare_labels_and_hard_cases():
    logits, targets = torch.randn(3, 4), torch.rand(3, 4).round()
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    expected = entropy * torch.tensor([1, 0.5, 0.2, 1]) * (targets - logits.sigmoid()) ** 2
    loss = mf.CostSensitiveLoss([4, 16, 100, 0], reduction="none")
    torch.testing.assert_close(loss(logits, targets), expected)
    with pytest.raises(ValueError, match="label_counts"):
        mf.CostSensitiveLoss([4, -1])
