import math

import pytest
import torch

import mlic_fast as mf
from mlic_fast.graph import SEGMENT
from tests.ops.common import assert_matches, cases, random_graph, wide


def check(backend, graph, shape, samples=(), dtype=torch.float32, weight_dtype=None):
    graph, weight = backend(graph), torch.randn(*samples, graph.num_edges)
    inputs = [backend(torch.randn(shape).to(dtype)), backend(weight.to(weight_dtype or dtype))]
    assert_matches(lambda ops, x, weight: ops.aggregate(x, graph, weight), inputs)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    cases(
        ((9, 21), ()),
        ((3, 6, 16), (3,)),
        ((2, 7, 150), ()),
        more=[((2, 1), ()), ((20, 80), (4,)), ((2, 13, 300), (2,)), ((5, 1100), ())],
    ),
)
def test_sizes_with_shared_weights_and_with_each_samples_own(backend, sizes, dtype):
    check(backend, random_graph(sizes[0][-2], 0.6), *sizes, dtype)


@wide
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_weights_beside_half_features(backend, dtype):
    check(backend, random_graph(8), (2, 8, 16), (), dtype, torch.float32)


@pytest.mark.parametrize(
    ("shape", "samples"),
    [((SEGMENT + 9, 4), ()), pytest.param((2, 2 * SEGMENT + 30, 133), (2,), marks=wide)],
)
def test_hubs_are_split(backend, shape, samples):
    graph = random_graph(shape[-2], 0.01, hubs=2)
    assert len(graph.rows.segments) >= 4 and len(graph.columns.segments) >= 4
    check(backend, graph, shape, samples)


def test_constant_weights_leave_the_gradient_of_x_as_it_is(backend):
    graph = backend(random_graph(9))
    weight = backend(torch.randn(graph.num_edges))
    assert_matches(lambda ops, x: ops.aggregate(x, graph, weight), [backend(torch.randn(9, 5))])


def test_a_nan_reaches_its_neighbours_alone(backend):
    graph = backend(mf.Graph.from_dense(torch.tensor([[1, 1, 0], [0, 1, 1], [0, 0, 1]])))
    x = torch.ones(3, 4)
    x[0] = math.nan
    out = mf.ops.aggregate(backend(x), graph, graph.weight)
    assert out.isnan().all(1).tolist() == [True, False, False]


@pytest.mark.parametrize("shape", [(0, 3), (4, 3), (4, 0), (0, 4, 3)])
def test_empty(backend, shape):
    check(backend, mf.Graph.from_dense(torch.eye(shape[-2]) * (0 in shape)), shape)


def test_it_learns_as_a_dense_adjacency_of_each_image_does():
    graph, matrix = random_graph(7), torch.randn(3, 7, 7, requires_grad=True)
    x, (source, target) = torch.randn(7, 5, requires_grad=True), graph.edge_index
    ours = mf.ops.aggregate(x, graph, matrix[:, target, source])
    dense = (matrix * graph.to_dense()) @ x
    found, wanted = (
        [y, *torch.autograd.grad(y.square().sum(), [x, matrix])] for y in (ours, dense)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "error", "name"),
    [
        ({"x": torch.zeros(5, 3)}, ValueError, "x must"),
        ({"x": torch.zeros(4)}, ValueError, "x must"),
        ({"graph": torch.eye(4)}, TypeError, "graph"),
        ({"edge_weight": torch.zeros(5)}, ValueError, "E = 4"),
        ({"edge_weight": torch.zeros(3, 4)}, ValueError, "B = 2"),
        ({"edge_weight": torch.zeros(4).long()}, TypeError, "edge_weight"),
    ],
)
def test_bad_arguments(change, error, name):
    graph = mf.Graph.from_dense(torch.eye(4))
    arguments = {"x": torch.zeros(2, 4, 3), "graph": graph, "edge_weight": torch.zeros(4)}
    with pytest.raises(error, match=name):
        mf.ops.aggregate(**arguments | change)


def test_a_graph_of_learned_weights_is_refused_with_the_way_to_learn_them():
    with pytest.raises(ValueError, match=r"edge_weight to ops\.aggregate"):
        mf.Graph.from_dense(torch.eye(3, requires_grad=True))
