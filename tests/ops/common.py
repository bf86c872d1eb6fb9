"""Comparing an op with its reference, and inputs for every op."""

import pytest
import torch

import mlic_fast as mf

wide = pytest.mark.wide
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Of the largest expected value. In float32 it allows for another order of summation.
FLOOR = {torch.float32: 1e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}


def cases(*quick, more=()):
    """(case, dtype) pairs: the first case in each dtype, the rest in float32, all else as wide."""
    return [
        pytest.param(
            case,
            dtype,
            id=f"{case}-{dtype}".replace("torch.", "").replace(" ", ""),
            marks=[] if i == 0 or (i < len(quick) and dtype == torch.float32) else [wide],
        )
        for i, case in enumerate([*quick, *more])
        for dtype in DTYPES
    ]


def results(function, inputs, upstream=None):
    """The output, then the gradient of each input. Dropout sees the same seed on each call."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    out = function(*inputs)
    if upstream is None:  # eighths, which every dtype holds exactly
        upstream = torch.randint(2, 14, out.shape, generator=torch.Generator().manual_seed(2))
        upstream = (upstream - 7.5) / 4
    return [out.detach(), *torch.autograd.grad(out, inputs, upstream.to(out))]


def assert_matches(call, inputs, upstream=None):
    """`call(module, *inputs)` errs at most twice as much with the ops as with plain PyTorch."""
    ours = results(lambda *xs: call(mf.ops, *xs), inputs, upstream)
    plain = results(lambda *xs: call(mf.reference, *xs), inputs, upstream)
    exact = results(lambda *xs: call(mf.reference, *xs), [x.double() for x in inputs], upstream)
    for i, (got, peer, want) in enumerate(zip(ours, plain, exact, strict=True)):
        name = f"gradient {i - 1}" if i else "output"
        assert (got.shape, got.dtype, got.device) == (peer.shape, peer.dtype, peer.device), name
        if got.numel():
            dtype = inputs[0].dtype if i else got.dtype
            floor = FLOOR[dtype] * max(want.abs().max().item(), 1e-2)
            allowed = 2 * (peer - want).abs().max().item() + floor
            error = (got - want).abs().max().item()
            assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def random_graph(nodes, density=0.3, hubs=0):
    """Edges in shuffled order. The first `hubs` nodes touch nearly all; the last touches none."""
    present = torch.rand(nodes, nodes) < density
    present[:hubs] = torch.rand(hubs, nodes) < 0.97
    present[:, :hubs] = torch.rand(nodes, hubs) < 0.97
    present[0, 0] = True
    if nodes > 2:
        present[-1] = present[:, -1] = False
    edges = present.nonzero().T
    return mf.Graph.from_edges(edges[:, torch.randperm(edges.shape[1])], nodes)


def example(op, device, dtype=torch.float32, rows=5):
    """`call(module, *inputs)` and its differentiable inputs, for a small case of each op."""

    def normal(*shape):
        return torch.randn(shape).to(device, dtype)

    if op == "aggregate":
        graph = random_graph(rows, 0.6).to(device)
        inputs = [normal(2, rows, 10), normal(graph.num_edges)]
        return (lambda ops, x, weight: ops.aggregate(x, graph, weight)), inputs
    if op == "asymmetric_loss":
        targets = (torch.rand(rows, 19) < 0.3).float().to(device)
        return (lambda ops, x: ops.asymmetric_loss(x, targets)), [normal(rows, 19)]
    if op == "graph_attention":
        graph = random_graph(rows, 0.6).to(device)
        return (
            lambda ops, v, s, t, bias: ops.graph_attention(v, s, t, graph, edge_bias=bias),
            [normal(rows, 3, 10), normal(rows, 3), normal(rows, 3), normal(graph.num_edges)],
        )
    if op == "interaction_features":
        return (lambda ops, x: ops.interaction_features(x)), [normal(rows, 11)]
    if op == "peak_scores":
        return (lambda ops, *inputs: ops.peak_scores(*inputs)), [normal(rows, 6, 11), normal(7, 11)]
    assert op == "interaction_linear"
    return (
        lambda ops, *inputs: ops.interaction_linear(*inputs),
        [normal(rows, 11), normal(7, 77), normal(7)],
    )


OPS = [
    "aggregate",
    "asymmetric_loss",
    "graph_attention",
    "interaction_features",
    "interaction_linear",
    "peak_scores",
]
