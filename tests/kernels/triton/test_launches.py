"""Launch arithmetic: how many launches, and offsets far past 32 bits."""

import sys

import pytest
import torch
from triton.runtime.errors import InterpreterError

from mlic_fast.graph import Csr
from mlic_fast.kernels import BACKENDS, contracts
from mlic_fast.kernels.triton import launch
from mlic_fast.reference.interaction import expanded_width
from tests.kernels.triton import sweep
from tests.kernels.triton.checker import checked
from tests.kernels.triton.faults import planted

pytestmark = pytest.mark.usefixtures("interpreted")


def meta(*shape, dtype=torch.float32, contents=None):
    tensor = torch.empty(shape, dtype=dtype, device="meta")
    if contents:
        tensor.contents = contents
    return tensor


def indices(size, contents=None):
    return meta(size, dtype=torch.int64, contents=contents)


def loss(rows, labels):
    logits, grad = meta(rows, labels), meta(rows, labels)
    options = (rows, labels, 0.0, 4.0, 0.05, False, 1.0)
    inputs = (logits, meta(rows, labels, dtype=torch.int8), meta(labels), meta(labels), *options)
    return [
        contracts.Loss(*inputs, total=meta(), mean_factor=meta(), grad=grad),
        contracts.Loss(*inputs, upstream=meta(rows, labels), upstream_step=1, grad=grad),
        contracts.Loss(*inputs, elements=meta(rows, labels)),
        contracts.Rescale(grad, meta(contents=lambda at: at + 2), meta(), rows * labels),
    ]


def attention(batch, nodes, heads, features, degree):
    """Every row lists the last `degree` nodes, in pieces if that is more than 128."""
    edges, per_row = nodes * degree, degree // 128 if degree > 128 else 0

    def segment(at):  # (row, first position)
        return (at // 2 // per_row) * (1 - at % 2) + (at // 2 * 128) * (at % 2)

    csr = Csr(
        indices(nodes + 1, lambda at: at * degree),
        indices(edges, lambda at: nodes - degree + at % degree),
        indices(edges, lambda at: at),
        meta(nodes * per_row, 2, dtype=torch.int64, contents=segment),
    )
    vectors = [meta(batch, nodes, heads, features) for _ in range(3)]
    scalars = [meta(batch, nodes, heads) for _ in range(6)]
    inputs = contracts.Attention(
        *(vectors[0], *scalars[:2], meta(edges), indices(1), csr, csr),
        *(batch, nodes, heads, features, edges, 0.2, 2**23, 2.0, False),
    )
    out, statistics = meta(batch, nodes, features), scalars[2:4]
    return [
        contracts.AttentionForward(inputs, out, *statistics),
        contracts.AttentionBackward(
            inputs, *statistics, out, vectors[1], *scalars[4:], meta(edges)
        ),
    ]


def weighted_sum(batch, nodes, features, degree):
    csr, edges = attention(1, nodes, 1, 1, degree)[0].inputs.rows, nodes * degree
    x, own, out = (meta(batch, nodes, features) for _ in range(3))
    sizes = batch, nodes, features, edges, edges
    return [contracts.Aggregate(x, meta(batch, edges), own, csr, *sizes, out, meta(batch, edges))]


def expansion(rows, features):
    x, wide = meta(rows, features), meta(rows, expanded_width(features))
    return [
        contracts.ExpandForward(x, rows, features, wide),
        contracts.ExpandBackward(x, rows, features, wide, meta(rows, features)),
    ]


def linear(rows, features, outputs):
    x, weight = meta(rows, features), meta(outputs, expanded_width(features))
    inputs, out = contracts.Linear(x, weight, rows, features, outputs), meta(rows, outputs)
    grads = (torch.empty_like(x), torch.empty_like(weight), meta(outputs))
    return [
        contracts.LinearForward(inputs, meta(outputs), out),
        contracts.LinearBackward(inputs, out, *grads),
        contracts.LinearBackward(inputs, out, None, grads[1], None),
    ]


def peaks(batch, patches, depth, labels):
    """The last patch wins every label."""
    features, weight, out = meta(batch, patches, depth), meta(labels, depth), meta(batch, labels)
    winners = meta(batch, labels, dtype=torch.int64, contents=lambda at: at * 0 + patches - 1)
    inputs = contracts.Peak(features, weight, batch, patches, depth, labels)
    grads = torch.empty_like(features), torch.empty_like(weight)
    return [
        contracts.PeakForward(inputs, out, winners),
        contracts.PeakBackward(inputs, winners, out, *grads),
    ]


def reweighting(labels):
    edges, degrees = labels**2, (indices(labels), indices(labels))
    inputs = contracts.Reweight(meta(labels, labels), None, None, labels, edges, 0.4, 0.2, 0)
    start = indices(labels, lambda at: at * labels)
    listed = (indices(edges), indices(edges), meta(edges))
    return [
        contracts.CountEdges(inputs, *degrees, indices(3)),
        contracts.WeighEdges(inputs, *degrees, start, edges, *listed),
    ]


def first_and_last(*bounds):
    steps = range(*bounds)
    return [*steps[:1], *steps[1:][-1:]]


def run_ends(calls, monkeypatch):
    """Run the programs at both ends of each launch, and the first and last turn of their loops.

    Returns, for each argument of more than 2³² elements, whether its last element was reached.
    """
    for launcher in BACKENDS["triton"]._launchers.values():
        monkeypatch.setitem(launcher.__globals__, "range", first_and_last)
    for file in ("pieces", "reduction"):
        module = sys.modules[f"mlic_fast.kernels.triton.{file}"]
        monkeypatch.setitem(vars(module), "range", first_and_last)
    # With 256 long rows, the last piece is 256 programs from the end, and its row's merge 2.
    with checked(only=(0, -257, -3, -1)) as launches:
        for call in calls:
            BACKENDS["triton"].launch(call, torch.device("meta"))
    reached = {}
    for region in (region for one in launches for region in one.regions if region.size > 2**32):
        reached[region.name] = reached.get(region.name) or region.reach == region.size - 1
    return reached


@pytest.mark.parametrize(
    ("make", "sizes", "names"),
    [
        (loss, (2**19 + 1, 9605), "logits targets upstream_each elements grad"),
        (loss, (1, 2**32 + 5), "logits weight grad"),
        (attention, (2**17, 600, 8, 64, 3), "values per_head out grad_out grad_values"),
        (attention, (1, 2**27, 8, 9, 64), "values index edge_ids edge_bias grad_shares parts"),
        (
            attention,
            (2**17, 256, 8, 64, 256),
            "piece_sums per_head piece_values vectors grad_scores",
        ),
        (weighted_sum, (2**20, 600, 72, 8), "x weight own out dots"),
        (expansion, (2**16 + 1, 513), "out grad_out"),
        (expansion, (2, 100_000), "out grad_out"),
        (linear, (2**27 + 1, 33, 40), "x out grad_out parts"),
        (linear, (3, 513, 2**16 + 1), "weight grad_weight"),
        (linear, (3, 100_000, 2), "weight grad_weight"),
        (peaks, (2**27 + 1, 3, 11, 40), "features out indices grad_out order grad_features"),
        (peaks, (1, 2**32 + 5, 2, 3), "features starts counts grad_features"),
        # The sort fills `order` turn by turn, so two turns cannot reach its end here.
        (peaks, (1, 2, 3, 2**32 + 5), "weight out indices grad_weight"),
        (reweighting, (70_001,), "counts row column weight"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value).replace(" ", "")[:24]),
)
def test_sizes_past_32_bits(make, sizes, names, monkeypatch):
    reached = run_ends(make(*sizes), monkeypatch)
    assert [name for name in names.split() if not reached[name]] == []


def test_a_32_bit_offset_is_caught(monkeypatch):
    right, wrong = "out + first * width", "out + first.to(tl.int32) * width.to(tl.int32)"
    with planted("interaction", right, wrong), pytest.raises(InterpreterError, match="overflow"):
        run_ends(expansion(2**16, 513), monkeypatch)


def test_what_a_grid_cannot_hold_is_refused(monkeypatch):
    assert run_ends(expansion(2**31 - 1, 2), monkeypatch)["grad_out"]  # a program for each row
    with pytest.raises(ValueError, match="more than a GPU can launch"):
        run_ends(expansion(2**31, 2), monkeypatch)
    with pytest.raises(ValueError, match="values per node"):
        run_ends(attention(1, 2, 8, 2**28, 1), monkeypatch)


@pytest.mark.parametrize(
    ("call", "forward", "backward"),
    [
        (lambda: sweep.loss((32, 80), torch.float32), 1, 1),
        (lambda: sweep.loss((128, 300), torch.float32), 2, 1),
        (lambda: sweep.attention((80, 8, 80), torch.float32, bias=True, dropout=0.1), 2, 3),
        (lambda: sweep.weighted_sum((80, 256), torch.float32), 1, 2),
        (lambda: sweep.expansion((32, 128), torch.float32), 1, 1),
        (lambda: sweep.linear((32, 128, 1024), torch.float32), 2, 3),
        (lambda: sweep.peaks((32, 256, 384, 20), torch.float32), 2, 3),
        (lambda: sweep.peaks((32, 256, 384, 2964), torch.float32), 1, 3),
    ],
)
def test_launches_at_the_sizes_of_the_papers(call, forward, backward, monkeypatch):
    in_backward = []
    monkeypatch.setattr(
        launch.Kernel, "run", lambda *_: in_backward.append(torch._C._current_graph_task_id() >= 0)
    )
    call()
    assert in_backward == [False] * forward + [True] * backward
