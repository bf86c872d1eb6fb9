"""Every op against its float64 reference, on random cases. A failure names the case's seed.

Each back end gets other cases, the same on every run. Set MLIC_FAST_TEST_SEED to draw new ones.
"""

import math
import os
import zlib

import pytest
import torch

import mlic_fast as mf
from mlic_fast.reference.interaction import expanded_width
from mlic_fast.reference.reweight_adjacency import SCHEMES
from tests.hardening.draw import FLOATS, Draw
from tests.ops.common import FLOOR, wide

QUICK, LONG, INTERPRETED = 10, 60, 3  # cases of each op


def check(draw, call, inputs, terms):
    """Compare `call(module, *inputs)`, and its gradients for a random part of the inputs.

    Results may cancel to nothing, so an error is measured against `terms`: for the output and for
    each gradient, the size of what is summed into it when the upstream gradient is near 1.
    """
    wanted = [i for i in range(len(inputs)) if draw.chance(0.8)]
    before = [x.clone() for x in inputs]
    upstream = None

    def run(module, inputs):
        nonlocal upstream
        inputs = [x.detach().requires_grad_(i in wanted) for i, x in enumerate(inputs)]
        with torch.random.fork_rng(devices=[draw.device] if inputs[0].is_cuda else []):
            out = call(module, *inputs)  # every run sees one dropout mask
            if upstream is None:
                upstream = draw.tensor(torch.randint(-8, 9, out.shape) / 8, out.dtype)
        sources = [inputs[i] for i in wanted]
        grads = torch.autograd.grad(out, sources, upstream.to(out)) if wanted else ()
        return [out.detach(), *grads]

    ours, plain = run(mf.ops, inputs), run(mf.reference, inputs)
    exact = run(mf.reference, [x.double() for x in inputs])
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)
    for i, got, peer, want in zip([-1, *wanted], ours, plain, exact, strict=True):
        name = f"gradient {i}" if i >= 0 else "output"
        assert (got.shape, got.dtype, got.device) == (peer.shape, peer.dtype, peer.device), name
        limits = torch.finfo(got.dtype)
        allowed = 2 * FLOOR[got.dtype] * want.abs() + limits.tiny * limits.eps + 1e-37
        allowed = allowed + terms[i + 1]
        same = (got == want.to(got.dtype)) | (got.isnan() & want.isnan())
        error = (got - want).abs()
        if (wrong := ~(same | ((error <= allowed) & want.isfinite()))).any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{name} of {list(got.shape)} {got.dtype} at {at}: {got[at]:.9g}, expected "
                f"{want[at]:.9g} ± {allowed[at]:.3g}; plain PyTorch gives {peer[at]:.9g}"
            )


def asymmetric_loss(draw):
    shape, dtype = [*draw.leading(40), draw.size(2100)], draw.choice(FLOATS)
    largest = min(torch.finfo(dtype).max, 1e30)
    logits = torch.randn(shape) * draw.choice([1e-3, 1, 4, 30])
    if draw.chance(0.5):
        extremes = [0.0, 1e-42, 17, 87.5, 89, 104, 1e4, largest]
        logits = draw.sprinkle(logits, extremes + [-x for x in extremes], 0.2)
    options = {
        "gamma_pos": draw.choice([0, 0, 1, 2, 0.25, 7.5]),
        "gamma_neg": draw.choice([0, 1, 2, 3, 4, 4, 0.5, 2.5, 16]),
        "clip": draw.choice([0, 0.05, 0.05, 1e-4, 0.3, 0.9]),
        "reduction": draw.choice(["none", "sum", "mean", "batchmean"]),
        "detach_focus": draw.chance(0.3),
    }
    # At p = clip the gradient jumps, or is steep, so that rounding p decides it.
    at_clip = (logits.to(dtype).double().sigmoid() - options["clip"]).abs() < 0.02 * options["clip"]
    logits = draw.tensor(torch.where(at_clip, 1, logits), dtype)

    kind = draw.choice([dtype, torch.float32, torch.float64, torch.int64, torch.int8, torch.bool])
    targets = (torch.rand(shape) < draw.choice([0, 0.01, 0.3, 1])).float()
    if kind.is_floating_point and draw.chance(0.5):
        targets = draw.sprinkle(targets, [0.125, 0.5, 1 - 2**-8, 2**-14], draw.choice([0.01, 0.9]))
    if kind != torch.bool:
        targets = draw.sprinkle(targets, [mf.UNKNOWN], draw.choice([0, 0, 0.1, 0.99]))
    targets = draw.tensor(targets, kind)
    for name in ("weight", "pos_weight"):
        if draw.chance(0.4):
            weight = draw.sprinkle(torch.rand(shape[-1]), [0, 1], 0.2)
            options[name] = draw.tensor(weight, draw.choice(FLOATS))

    def call(ops, x):
        return ops.asymmetric_loss(x, targets, **options)

    rows, known = max(math.prod(shape[:-1]), 1), max(int((targets != mf.UNKNOWN).sum()), 1)
    share = 1 / {"mean": known, "batchmean": rows}.get(options["reduction"], 1)
    loss = call(mf.reference, logits.double())
    check(draw, call, [logits], [3e-5 * loss + 1e-7, 1e-5 * share + FLOOR[dtype] * share / 2])


def graph_attention(draw):
    graph, dtype = draw.graph(), draw.choice(FLOATS)
    batch = [draw.size(3)] if draw.chance(0.3) else []
    heads = draw.size(20)
    room = max(2, 200_000 // max(graph.num_edges * heads, 1))
    shape = [*batch, graph.num_nodes, heads, draw.size(min(room, 300))]
    size = draw.choice([1, 1, 2**-10, 64 if dtype == torch.float16 else 2**60])
    options = {
        "negative_slope": draw.choice([0.25, 0.25, 0, 1, -0.5, 2]),
        "dropout": draw.choice([0, 0, 0.1, 0.5, 0.9]),
        "concat": draw.chance(0.5),
    }

    def scores(*shape, removed=0):
        """Sixteenths, so that their sums are exact however large, and some tie or cancel."""
        values = (torch.randn(shape) * draw.choice([0, 1, 1, 30, 3000]) * 16).round() / 16
        values = draw.sprinkle(values, [-math.inf], removed)
        return draw.tensor(values, draw.choice([dtype, torch.float32]))

    inputs = [draw.tensor(torch.randn(shape) * size, dtype), *(scores(*shape[:-1]) for _ in "st")]
    if draw.chance(0.6):
        inputs.append(scores(graph.num_edges, removed=draw.choice([0, 0.1, 0.9])))

    def call(ops, values, source, target, bias=None):
        return ops.graph_attention(values, source, target, graph, edge_bias=bias, **options)

    unit = 4e-6 / (1 - options["dropout"])
    senders = math.sqrt(max(graph.columns.ptr.diff().tolist(), default=0))
    dot = unit * size * math.sqrt(shape[-1])
    edge = dot * math.sqrt(heads * math.prod(batch))
    check(draw, call, inputs, [unit * size, unit * senders, dot * senders, dot, edge])


def aggregate(draw):
    graph, dtype, batch = draw.graph(), draw.choice(FLOATS), draw.size(4)
    features = draw.size(min(max(2, 200_000 // max(graph.num_edges, 1)), 300))
    x = torch.randn(*[batch] * draw.chance(0.5), graph.num_nodes, features)
    weight = torch.randn(*[batch] * draw.chance(0.5), graph.num_edges)
    inputs = [draw.tensor(x, dtype), draw.tensor(weight, draw.choice([dtype, torch.float32]))]
    terms = [4e-6 * math.sqrt(n * (batch + 1)) for n in (*[graph.num_nodes] * 2, features)]
    check(draw, lambda ops, x, weight: ops.aggregate(x, graph, weight), inputs, terms)


def interaction_features(draw):
    dtype, features = draw.choice(FLOATS), draw.size(150)
    shape = [*draw.leading(min(300, 2 + 200_000 // (features**2 + 1))), features]
    size = draw.choice([1, 1, 2**-12, 300 if dtype == torch.float16 else 2**63])  # squares overflow
    x = draw.sprinkle(torch.randn(shape) * size, [0.0, -0.0, 1e-41, 6e-8], draw.choice([0, 0.3]))
    terms = [0, 2e-6 * (1 + size * math.sqrt(features))]
    check(draw, lambda ops, x: ops.interaction_features(x), [draw.tensor(x, dtype)], terms)


def interaction_linear(draw):
    dtype, features = draw.choice(FLOATS), draw.size(70)
    width = expanded_width(features)
    outputs = draw.size(min(300, 2 + 100_000 // (width + 1)))
    leading = draw.leading(min(300, 2 + 100_000 // (width + 1)))
    size = draw.choice([1, 1, 2**-6, 8 if dtype == torch.float16 else 2**40])
    weight = torch.randn(outputs, width) / math.sqrt(width + 1)
    parts = [torch.randn(*leading, features) * size, weight, torch.randn(outputs)]
    inputs = [draw.tensor(part, dtype) for part in parts[: draw.choice([2, 3])]]
    # A kernel may round the products to the inputs' precision, as plain PyTorch does.
    unit, rows = 8 * FLOOR[dtype], math.sqrt(math.prod(leading))
    product = size * (1 + size)
    terms = [1 + product, (1 + size) * math.sqrt(outputs / (features + 1)), product * rows, rows]
    check(draw, lambda ops, *xs: ops.interaction_linear(*xs), inputs, [unit * t for t in terms])


def peak_scores(draw):
    """Eighths, so that every sum is exact and rounding cannot choose another winner."""
    dtype, depth = draw.choice(FLOATS), draw.size(1100)
    patches, labels = max(draw.size(300), 1), draw.size(min(700, 2 + 100_000 // (depth + 1)))
    batch = draw.size(min(300, 2 + 20_000_000 // (patches * (labels + 20) * (depth + 20))))
    most = draw.choice([1, 16])  # the first makes many ties
    size = draw.choice([1, 1, 2**-8, 4 if dtype == torch.float16 else 2**60])
    features = torch.randint(-most, most + 1, (batch, patches, depth)) * (size / 8)
    weight = torch.randint(-most, most + 1, (labels, depth)) / 8
    inputs = [
        draw.tensor(features, dtype),
        draw.tensor(weight, draw.choice([dtype, torch.float32])),
    ]
    check(draw, lambda ops, *xs: ops.peak_scores(*xs), inputs, [0, 0, 0])
    ours, plain = (ops.peak_scores(*inputs, return_indices=True) for ops in (mf.ops, mf.reference))
    assert torch.equal(ours[1], plain[1])


def graph_product(draw):
    graph, dtype = draw.graph(), draw.choice(FLOATS)
    shape = [*draw.leading(4), graph.num_nodes, draw.size(40)]
    x = draw.tensor(torch.randn(shape[-2:-1] if draw.chance(0.2) else shape), dtype)

    def call(ops, x):
        return graph @ x if ops is mf.ops else (graph.to_dense().double() @ x.double()).to(x.dtype)

    check(draw, call, [x], [4e-6 * math.sqrt(graph.num_nodes)] * 2)


def label_graph(draw):
    images, labels = draw.size(200), draw.size(330)
    rates = torch.rand(labels) ** draw.choice([0.3, 3, 20])
    targets = draw.sprinkle((torch.rand(images, labels) < rates).long(), [mf.UNKNOWN], 0.05)
    targets = draw.tensor(targets, draw.choice([torch.int8, torch.int64, torch.bfloat16]))
    forms = ["to_dense", "to_dense", "to_sparse", "to_sparse_csr", "to_sparse_csc"]
    counts = mf.ops.cooccurrence(getattr(targets, draw.choice(forms))()).to_dense()
    assert torch.equal(counts, mf.reference.cooccurrence(targets).to_dense())

    dtype, factor = draw.choice(
        [
            *[(torch.int64, 1), (torch.int64, 2**50), (torch.int32, 2**23), (torch.uint8, 1)],
            *[(torch.float32, 1e35), (torch.float32, 1e-42), (torch.float64, 1e300)],
            *[(torch.float64, 1 / 3), (torch.bfloat16, 1)],
        ]
    )
    if draw.chance(0.3):  # no longer symmetric
        counts = counts.masked_fill(torch.rand_like(counts.float()).fill_diagonal_(1) < 0.3, 0)
    counts = (counts.double() * factor).to(dtype)
    counts = getattr(counts.T.contiguous().T if draw.chance(0.3) else counts, draw.choice(forms))()
    options = {
        "tau": draw.choice([0, 1, 0.4, 0.5, 1 / 3, 1e-300, draw.random()]),
        "p": draw.choice([0, 1, 0.2, 0.2, 1e-20, 1 - 1e-12, draw.random()]),
        "scheme": draw.choice(SCHEMES),
    }
    got, want = (ops.reweight_adjacency(counts, **options) for ops in (mf.ops, mf.reference))
    torch.testing.assert_close(got._tensors(), want._tensors(), rtol=3e-7, atol=0)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "count", [pytest.param(QUICK, marks=wide), pytest.param(LONG, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "case",
    [
        aggregate,
        asymmetric_loss,
        graph_attention,
        interaction_features,
        interaction_linear,
        peak_scores,
        graph_product,
        label_graph,
    ],
)
def test_equals_the_reference(request, backend, set_threads, case, count):
    small = backend.name != "cpu" and backend.device.type == "cpu"
    first = zlib.crc32(f"{request.node.name} {os.environ.get('MLIC_FAST_TEST_SEED', '')}".encode())
    for seed in range(first, first + (INTERPRETED if small else count)):
        set_threads(3 if seed % 4 == 3 else 1)
        try:
            case(Draw(seed, backend.device, small))
        except Exception as error:
            error.add_note(f"Draw({seed}, {str(backend.device)!r}, small={small})")
            raise
