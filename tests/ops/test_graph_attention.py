import math

import pytest
import torch

import mlic_fast as mf
from mlic_fast.graph import SEGMENT
from tests.ops.common import assert_matches, cases, random_graph, results, wide


def make_inputs(backend, graph, shape, dtype=torch.float32, score_dtype=None):
    """Values of `shape`, two scores and an edge bias."""
    rest = [torch.randn(shape[:-1]), torch.randn(shape[:-1]), torch.randn(graph.num_edges)]
    return [backend(torch.randn(shape).to(dtype))] + [
        backend(x.to(score_dtype or dtype)) for x in rest
    ]


def attend(graph, **options):
    def call(ops, values, source, target, bias=None):
        return ops.graph_attention(values, source, target, graph, edge_bias=bias, **options)

    return call


@pytest.mark.parametrize(
    ("shape", "dtype"),
    cases(
        (9, 3, 21),
        (2, 6, 2, 8),
        more=[(2, 1, 1), (20, 8, 80), (13, 1, 300), (7, 17, 5), (5, 2, 1100), (3, 11, 5, 33)],
    ),
)
@pytest.mark.parametrize("concat", [False, True])
def test_sizes(backend, shape, dtype, concat):
    graph = backend(random_graph(shape[-3], 0.6))
    assert_matches(attend(graph, concat=concat), make_inputs(backend, graph, shape, dtype))


@wide
@pytest.mark.parametrize(
    ("shape", "density", "dropout"),
    [
        ((41, 7, 50), 0.6, 0.0),
        ((2, 23, 5, 111), 0.9, 0.2),
        ((SEGMENT + 22, 4, 48), 0.82, 0.0),  # some rows split
    ],
)
def test_dense_graphs_whose_rows_go_together(backend, shape, density, dropout):
    graph = backend(random_graph(shape[-3], density))
    assert_matches(attend(graph, dropout=dropout), make_inputs(backend, graph, shape))


@pytest.mark.parametrize(
    "slope", [0.2, pytest.param(0, marks=wide), pytest.param(-1.5, marks=wide)]
)
def test_without_bias(backend, slope):
    graph = backend(random_graph(8))
    assert_matches(attend(graph, negative_slope=slope), make_inputs(backend, graph, (8, 2, 7))[:3])


@wide
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_scores_beside_half_values(backend, dtype):
    graph = backend(random_graph(8))
    assert_matches(attend(graph), make_inputs(backend, graph, (8, 4, 16), dtype, torch.float32))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((SEGMENT + 9, 2, 4), {}),
        pytest.param((2, 2 * SEGMENT + 30, 3, 9), {"concat": True, "dropout": 0.3}, marks=wide),
        pytest.param((2, SEGMENT + 12, 11, 12), {"dropout": 0.2}, marks=wide),
    ],
)
def test_hubs_are_split(backend, shape, options):
    graph = backend(random_graph(shape[-3], 0.01, hubs=2))
    assert len(graph.rows.segments) >= 4 and len(graph.columns.segments) >= 4
    inputs = make_inputs(backend, graph, shape)
    source, target = graph.edge_index
    inputs[3][(target == 0) & (source < SEGMENT + 6)] = -math.inf  # a whole piece is removed
    assert_matches(attend(graph, **options), inputs)


@wide
@pytest.mark.parametrize("degree", [SEGMENT, SEGMENT + 1, 2 * SEGMENT, 33 * SEGMENT + 5])
def test_rows_at_the_length_of_a_piece(backend, degree):
    others = torch.arange(1, degree + 1)
    star = torch.stack([others, torch.zeros_like(others)])
    graph = backend(mf.Graph.from_edges(torch.cat([star, star.flip(0)], 1), degree + 1))
    assert_matches(attend(graph), make_inputs(backend, graph, (degree + 1, 1, 3)))


@pytest.mark.parametrize("shape", [(9, 3, 5), pytest.param((3, 9, 10, 5), marks=wide)])
def test_dropout_has_the_mask_of_the_reference(backend, shape):
    graph = backend(random_graph(9, 0.6))
    assert_matches(attend(graph, dropout=0.4), make_inputs(backend, graph, shape))


@pytest.mark.parametrize("shape", [(9, 3, 5), pytest.param((2, 9, 2, 20), marks=wide)])
@pytest.mark.parametrize("options", [{}, {"concat": True, "dropout": 0.3}])
def test_the_returned_attention_is_that_of_the_output_and_takes_a_gradient(backend, shape, options):
    graph = backend(random_graph(9, 0.6))
    inputs, both = (
        make_inputs(backend, graph, shape),
        attend(graph, return_attention=True, **options),
    )
    assert_matches(lambda *given: torch.cat([part.flatten() for part in both(*given)]), inputs)
    torch.manual_seed(1)
    out, shares = both(mf.ops, *inputs)
    torch.manual_seed(1)
    torch.testing.assert_close(out, attend(graph, **options)(mf.ops, *inputs))
    assert shares.shape == (*shape[:-3], graph.num_edges, shape[-2])
    if not options:
        sums = torch.zeros_like(inputs[1]).index_add(-2, graph.edge_index[1], shares)
        torch.testing.assert_close(sums[..., :-1, :], torch.ones_like(sums[..., :-1, :]))


def test_a_bias_for_each_sample(backend):
    graph = backend(random_graph(9, 0.6))
    inputs = [
        *make_inputs(backend, graph, (3, 9, 2, 5))[:3],
        backend(torch.randn(3, graph.num_edges)),
    ]
    assert_matches(attend(graph), inputs)
    one_by_one = [attend(graph)(mf.ops, *sample) for sample in zip(*inputs, strict=True)]
    torch.testing.assert_close(attend(graph)(mf.ops, *inputs), torch.stack(one_by_one))


def test_dropout_draws_a_new_mask_each_call(backend):
    graph = backend(random_graph(9, 0.6))
    inputs, call = make_inputs(backend, graph, (9, 2, 4)), attend(graph, dropout=0.5)
    assert not torch.equal(call(mf.ops, *inputs), call(mf.ops, *inputs))


def test_removed_edges_and_emptied_rows(backend):
    graph = backend(random_graph(8, 0.7))
    inputs = make_inputs(backend, graph, (8, 2, 5))
    source, target = graph.edge_index
    removed = (target == 0) | (source == 1)
    inputs[3][removed] = -math.inf
    assert_matches(attend(graph), inputs)
    out, _, _, grad_target, grad_bias = results(lambda *xs: attend(graph)(mf.ops, *xs), inputs)
    assert (out[[0, 7]] == 0).all() and (grad_target[[0, 7]] == 0).all()
    assert (grad_bias[removed] == 0).all()


@pytest.mark.parametrize("shift", [-5000.0, 1000.0])
def test_large_scores_do_not_overflow(backend, shift):
    graph = backend(random_graph(8, 0.7))
    values, source, target, _ = make_inputs(backend, graph, (8, 2, 5))
    assert_matches(attend(graph, negative_slope=0.25), [values, source, target + shift])


def test_nan_score_reaches_its_rows_alone(backend):
    graph = backend(mf.Graph.from_dense(torch.tensor([[1, 1, 0], [0, 1, 1], [0, 0, 1]])))
    inputs = make_inputs(backend, graph, (3, 1, 4))
    inputs[1][1] = math.nan
    assert attend(graph)(mf.ops, *inputs).isnan().all(1).tolist() == [True, True, False]


@pytest.mark.parametrize("shape", [(0, 2, 3), (4, 2, 3), (4, 0, 3), (4, 2, 0), (0, 4, 2, 3)])
def test_empty(backend, shape):
    graph = backend(mf.Graph.from_dense(torch.eye(shape[-3]) * (0 in shape)))
    assert_matches(attend(graph), make_inputs(backend, graph, shape))


@pytest.mark.parametrize("side", ["rows", "columns"])
@pytest.mark.parametrize("part", ["ptr", "index", "edge", "segments"])
@pytest.mark.parametrize("value", [-1, 2**40])
def test_a_graph_that_was_written_to_is_refused_on_the_cpu(side, part, value):
    graph = random_graph(SEGMENT + 20, 0.01, hubs=1)
    getattr(getattr(graph, side), part)[1] = value
    inputs = make_inputs(lambda x: x, graph, (SEGMENT + 20, 2, 3))
    with pytest.raises(ValueError, match="graph"):
        results(lambda *xs: attend(graph)(mf.ops, *xs), inputs)


@pytest.mark.parametrize(
    ("change", "error", "name"),
    [
        ({"values": torch.zeros(5, 2, 3)}, ValueError, "values"),
        ({"values": torch.zeros(4, 3)}, ValueError, "values"),
        ({"source_score": torch.zeros(4, 3)}, ValueError, "source_score"),
        ({"target_score": torch.zeros(4, 2).double()}, TypeError, "target_score"),
        ({"graph": torch.eye(4)}, TypeError, "graph"),
        ({"edge_bias": torch.zeros(5)}, ValueError, "edge_bias"),
        ({"edge_bias": torch.zeros(2, 4)}, ValueError, "edge_bias"),
        ({"return_attention": 1}, TypeError, "return_attention"),
        ({"dropout": 1.0}, ValueError, "dropout"),
        ({"negative_slope": math.inf}, ValueError, "negative_slope"),
    ],
)
def test_bad_arguments(change, error, name):
    arguments = {
        "values": torch.zeros(4, 2, 3),
        "source_score": torch.zeros(4, 2),
        "target_score": torch.zeros(4, 2),
        "graph": mf.Graph.from_dense(torch.eye(4)),
    }
    with pytest.raises(error, match=name):
        mf.ops.graph_attention(**arguments | change)
