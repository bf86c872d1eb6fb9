"""Launch arithmetic past 2³¹ elements, and against the grid's limit.

The tensors are mapped memory that is zero until it is touched, and only the last blocks of each
grid are run. Those write the end of the result, which is compared with the reference.
"""

import math
import mmap
from functools import partial

import pytest
import torch

import mlic_fast as mf
from mlic_fast.graph import Csr
from mlic_fast.kernels import contracts, cuda, native
from mlic_fast.reference.interaction import expanded_width
from tests.ops.common import random_graph, results

PAST = 2**32 + 12345  # so that unsigned 32-bit offsets fail too
MAP_NORESERVE = 0x4000


def lazy(*shape, dtype=torch.float32, end=None):
    """Zeros, but for the last elements, which are `end`."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags)
    flat = torch.frombuffer(memory, dtype=dtype)
    if end is not None:
        flat[-end.numel() :] = end.flatten()
    return flat.view(shape)


@pytest.fixture
def run_end(emulated, monkeypatch):
    """Runs the last blocks of a call. By default the card is so wide that a block has one task."""
    makers = tuple(partial(lazy, dtype=dtype) for dtype in native._DTYPES)
    monkeypatch.setattr(cuda, "link_to", lambda _: (native._DTYPES, makers))
    torch.manual_seed(0)

    def run(call, blocks, multiprocessors=2**24):
        with emulated.card.set(last_blocks=blocks, multiprocessors=multiprocessors):
            emulated.run(call, torch.device("cpu"), 0, 0)

    return run


def assert_ends_with(tensor, expected):
    assert expected.count_nonzero()
    got = tensor.view(-1)[-expected.numel() :]
    torch.testing.assert_close(got, expected.flatten(), rtol=1e-4, atol=1e-5)


def test_loss(run_end):
    x, y, weight = torch.randn(3, 83), (torch.rand(3, 83) < 0.3).to(torch.int8), torch.rand(83)
    rows = PAST // 83
    total, mean_factor, grad = torch.zeros(()), torch.zeros(()), lazy(rows, 83)
    inputs = lazy(rows, 83, end=x), lazy(rows, 83, dtype=torch.int8, end=y), weight
    call = contracts.Loss(*inputs, weight, rows, 83, 0.0, 4.0, 0.05, False, 1.0)
    run_end(call._replace(grad=grad), blocks=2)
    _, expected = results(
        lambda x: mf.reference.asymmetric_loss(
            x, y, weight=weight, pos_weight=weight, reduction="sum"
        ),
        [x],
        torch.tensor(1.0),
    )
    assert_ends_with(grad, expected)

    run_end(contracts.Rescale(grad, torch.tensor(3.0), torch.tensor(0.5), grad.numel()), blocks=2)
    assert_ends_with(grad, 1.5 * expected)

    # On a real card's grid, the last block strides over the whole tensor and counts as it goes.
    call = call._replace(
        weight=None, pos_weight=None, mean=True, total=total, mean_factor=mean_factor
    )
    run_end(call, blocks=1, multiprocessors=132)
    one = mf.reference.asymmetric_loss(torch.zeros(1), torch.zeros(1))
    assert 1 / mean_factor.item() == pytest.approx(rows * 83 / (24 * 132), rel=0.01)
    assert total.item() == pytest.approx(one.item(), rel=1e-3)


def test_aggregate(run_end):
    graph, samples = random_graph(6, 0.7), PAST // (6 * 5)
    x, weight, upstream = torch.randn(6, 5), torch.randn(graph.num_edges), torch.randn(6, 5)
    _, *grads = results(lambda x, w: mf.reference.aggregate(x, graph, w), [x, weight], upstream)
    inputs = (lazy(samples, *each.shape, end=each) for each in (upstream, weight, x))
    outputs = lazy(samples, 6, 5), lazy(samples, graph.num_edges)
    sizes = samples, 6, 5, graph.num_edges, graph.num_edges
    run_end(contracts.Aggregate(*inputs, graph.columns, *sizes, *outputs), blocks=4)
    for got, expected in zip(outputs, grads, strict=True):
        assert_ends_with(got, expected)


def test_expansion(run_end):
    x, width = torch.randn(2, 45), expanded_width(45)
    upstream, rows = torch.randn(2, width), PAST // width
    expected = results(mf.reference.interaction_features, [x], upstream)
    inputs, out, grad_x = (lazy(rows, 45, end=x), rows, 45), lazy(rows, width), lazy(rows, 45)

    backward = contracts.ExpandBackward(*inputs, lazy(rows, width, end=upstream), grad_x)
    for multiprocessors in (132, rows + 1):  # a block takes a row, and then a part of one
        grad_x[-2:] = torch.nan
        run_end(backward, blocks=4, multiprocessors=multiprocessors)
        assert_ends_with(grad_x, expected[1])
    run_end(contracts.ExpandForward(*inputs, out), blocks=8)
    assert_ends_with(out, expected[0])


def test_one_expanded_row(run_end):
    """Here the column itself passes 32 bits, and its square root in float32 is far from exact."""
    x = torch.randn(100_000)
    out = lazy(expanded_width(len(x)))
    run_end(contracts.ExpandForward(x, 1, len(x), out), blocks=8)
    assert_ends_with(out, mf.reference.interaction_features(x[-60:])[60:])


@pytest.mark.parametrize("large", ["rows", "outputs"])
def test_linear(run_end, large):
    features, width = 5, expanded_width(5)
    x, weight, upstream = torch.randn(32, features), torch.randn(32, width), torch.randn(32, 32)
    out, grad_x, grad_weight = results(mf.reference.interaction_linear, [x, weight], upstream)
    rows, outputs = (2**30, 32) if large == "rows" else (32, 2**28)
    layer = contracts.Linear(
        lazy(rows, features, end=x), lazy(outputs, width, end=weight), rows, features, outputs
    )
    got, grad_out = lazy(rows, outputs), lazy(rows, outputs)
    grad_out[-32:, -32:] = upstream
    run_end(contracts.LinearForward(layer, None, got), blocks=1, multiprocessors=132)
    assert_ends_with(got[-32:, -32:].contiguous(), out)

    if large == "rows":
        got, expected = lazy(rows, features), grad_x
        call = contracts.LinearBackward(layer, grad_out, got, None, None)
    else:
        got, expected = lazy(outputs, width), grad_weight
        call = contracts.LinearBackward(layer, grad_out, None, got, None)
    run_end(call, blocks=1, multiprocessors=132)
    assert_ends_with(got, expected)


@pytest.mark.parametrize("large", ["batch", "patches", "labels"])
def test_peak_scores(run_end, large):
    """The last image's last three patches meet the last four labels, and beat the zeros."""
    features, weight, upstream = torch.rand(1, 3, 5), torch.rand(4, 5), torch.randn(1, 4)
    out, grad_features, grad_weight = results(
        mf.reference.peak_scores, [features, weight], upstream
    )
    winners = mf.reference.peak_scores(features, weight, return_indices=True)[1]
    batch, patches, labels = {
        "batch": (2**30 + 1, 3, 4),
        "patches": (1, PAST, 4),
        "labels": (1, 3, 2**32 + 4),
    }[large]
    tensors = lazy(batch, patches, 5, end=features), lazy(labels, 5, end=weight)
    inputs = contracts.Peak(*tensors, batch, patches, 5, labels)
    got, indices = lazy(batch, labels), lazy(batch, labels, dtype=torch.int64)
    # On this card the last block has few of the patches, and there are few enough parts to merge.
    run_end(contracts.PeakForward(inputs, got, indices), blocks=1, multiprocessors=2**18)
    assert_ends_with(got, out)
    assert torch.equal(indices[-1:, -4:], winners + patches - 3)

    # A sum over the large side would take too long.
    call = contracts.PeakBackward(inputs, indices, lazy(batch, labels, end=upstream), None, None)
    if large != "labels":
        run_end(call._replace(grad_features=(got := lazy(batch, patches, 5))), blocks=2)
        assert_ends_with(got, grad_features)
    if large != "batch":
        run_end(call._replace(grad_weight=(got := lazy(labels, 5))), blocks=1)
        assert_ends_with(got, grad_weight)


@pytest.mark.parametrize("batch", [2**28, 2**29 + 2], ids=["within-the-grid", "past-the-grid"])
def test_attention(run_end, batch):
    nodes, heads, features = 4, 2, 3
    graph = random_graph(nodes, 0.9)
    small = [torch.randn(nodes, heads, features), *torch.randn(2, nodes, heads)]
    upstream = torch.randn(nodes, features)
    expected = results(lambda *xs: mf.reference.graph_attention(*xs, graph), small, upstream)
    # The grid's last blocks take the last sample that begins within it.
    sample = min(batch, (2**31 - 1) // nodes) - 1

    def large(like, filled=False):
        tensor = lazy(batch, *like.shape)
        if filled:
            tensor[sample] = like
        return tensor

    inputs = contracts.Attention(
        *(large(x, filled=True) for x in small),
        *(None, None, graph.rows, graph.columns),
        *(batch, nodes, heads, features, graph.num_edges, 0.2, 0, 1.0, False),
    )
    out, peak, inverse_sum = large(upstream), large(small[1]), large(small[1])
    run_end(contracts.AttentionForward(inputs, out, peak, inverse_sum), blocks=2 * nodes)
    assert_ends_with(out[sample], expected[0])

    grads = [large(x) for x in small]
    grad_out = large(upstream, filled=True)
    run_end(
        contracts.AttentionBackward(inputs, peak, inverse_sum, grad_out, *grads, None), 2 * nodes
    )
    for got, want in zip(grads, expected[1:], strict=True):
        torch.testing.assert_close(got[sample], want, rtol=1e-4, atol=1e-5)


def test_edges_past_32_bits(run_end):
    """Only the last four nodes have edges, and theirs are the last of very many."""
    nodes, graph = 1000, random_graph(4, 0.9)
    small = [torch.randn(4, 2, 3), *torch.randn(2, 4, 2), torch.randn(graph.num_edges)]
    expected = mf.reference.graph_attention(*small[:3], graph, edge_bias=small[3])
    before, rows = PAST - graph.num_edges, graph.rows
    csr = Csr(
        lazy(nodes + 1, dtype=torch.int64, end=rows.ptr + before),
        lazy(PAST, dtype=torch.int64, end=rows.index + nodes - 4),
        lazy(PAST, dtype=torch.int64, end=rows.edge + before),
        rows.segments,
    )
    inputs = contracts.Attention(
        *(lazy(nodes, *x.shape[1:], end=x) for x in small[:3]),
        *(lazy(PAST, end=small[3]), None, csr, csr, 1, nodes, 2, 3, PAST, 0.2, 0, 1.0, False),
    )
    out = lazy(nodes, 3)
    run_end(contracts.AttentionForward(inputs, out, lazy(nodes, 2), lazy(nodes, 2)), blocks=4)
    assert_ends_with(out, expected)


def test_dense_counts(run_end):
    labels, corner = 2**16 + 4, torch.tensor([[9, 4, 1, 0], [4, 5, 2, 0], [1, 2, 2, 0], [0] * 4])
    counts = lazy(labels, labels, dtype=torch.int64)
    counts[-4:, -4:] = corner
    inputs = contracts.Reweight(counts, None, None, labels, counts.numel(), 0.4, 0.2, 1)
    degrees = torch.zeros(2, labels, dtype=torch.int64)
    run_end(contracts.CountEdges(inputs, *degrees, torch.zeros(3, dtype=torch.int64)), blocks=1)
    assert degrees[:, -4:].tolist() == [[1, 2, 2, 0], [2, 2, 1, 0]]

    size = degrees[0] + 1
    edges = int(size.sum())
    row, column = torch.zeros(2, edges, dtype=torch.int64)
    weight = torch.zeros(edges)
    call = contracts.WeighEdges(inputs, *degrees, size.cumsum(0) - size, edges, row, column, weight)
    run_end(call, blocks=1)
    expected = mf.reference.reweight_adjacency(corner, scheme="paper").to_dense()
    assert_ends_with(weight, expected[row[-9:] - labels, column[-9:] - labels])
