import pickle

import pytest
import torch

import mlic_fast as mf
from mlic_fast.graph import SEGMENT


def sparse_matrix(nodes):
    return torch.randn(nodes, nodes) * (torch.rand(nodes, nodes) < 0.4)


class Product(torch.nn.Module):
    def __init__(self, graph):
        super().__init__()
        self.held = mf.nn.GraphBuffer(graph)

    def forward(self, x):
        return self.held.graph @ x


@pytest.mark.parametrize("nodes", [0, 1, 9])
def test_dense_round_trip(nodes):
    matrix = sparse_matrix(nodes)
    graph = mf.Graph.from_dense(matrix)
    assert graph.num_edges == matrix.count_nonzero()
    assert torch.equal(pickle.loads(pickle.dumps(graph)).to_dense(), matrix)


def test_edges_keep_their_order_and_their_zero_weights():
    edges = torch.tensor([[2, 0, 1], [0, 1, 0]], dtype=torch.int32)
    graph = mf.Graph.from_edges(edges, 3, torch.tensor([5.0, 0.0, 7.0]))
    edges[0, 0] = 99
    assert graph.edge_index.tolist() == [[2, 0, 1], [0, 1, 0]]
    assert graph.to_dense().tolist() == [[0, 7, 5], [0, 0, 0], [0, 0, 0]]


def test_only_long_rows_are_cut_into_pieces():
    matrix = torch.zeros(2 * SEGMENT + 1, 2 * SEGMENT + 1)
    matrix[0, :SEGMENT] = matrix[3] = 1
    starts = [[3, SEGMENT], [3, 2 * SEGMENT], [3, 3 * SEGMENT]]
    assert mf.Graph.from_dense(matrix).rows.segments.tolist() == starts


@pytest.mark.parametrize(
    ("edges", "weight", "message"),
    [
        ([[0, 0], [1, 1]], None, "0 -> 1 more than once"),
        ([[0], [3]], None, "node 3"),
        ([[-1], [0]], None, "node -1"),
        ([[0, 1, 2]], None, r"\[2, E\]"),
        ([[0], [1]], torch.ones(2), "weight must have shape"),
        ([[0], [1]], torch.tensor([torch.nan]), "finite"),
        ([[0], [1]], torch.ones(1, requires_grad=True), "gradient"),
    ],
)
def test_bad_edges(edges, weight, message):
    with pytest.raises(ValueError, match=message):
        mf.Graph.from_edges(torch.tensor(edges), 3, weight)


@pytest.mark.parametrize("shape", [(9,), (9, 4), (2, 9, 3), (9, 0)])
def test_product_and_its_derivatives(shape):
    matrix, x = sparse_matrix(9), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    graph = mf.Graph.from_dense(matrix)
    torch.testing.assert_close(graph @ x, matrix.double() @ x)
    assert torch.autograd.gradcheck(lambda x: graph @ x, x)
    assert torch.autograd.gradgradcheck(lambda x: (graph @ x) ** 2, x)


def test_product_under_autocast():
    matrix, x = sparse_matrix(9), torch.randn(9, 4).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        out = mf.Graph.from_dense(matrix) @ x
    torch.testing.assert_close(out, (matrix @ x.float()).bfloat16())


def test_product_compiles_whole():
    matrix, x = sparse_matrix(9), torch.randn(9, 4, requires_grad=True)
    graph = mf.Graph.from_dense(matrix)
    for function in (Product(graph), lambda x: graph @ x):
        out = torch.compile(function, fullgraph=True, backend="aot_eager")(x)
        torch.testing.assert_close(out, matrix @ x)
        torch.testing.assert_close(
            torch.autograd.grad(out.sum(), x)[0], matrix.T @ torch.ones(9, 4)
        )


@pytest.mark.parametrize("strict", [False, True])
def test_product_exports(strict):
    matrix, x = sparse_matrix(9), torch.randn(9, 4)
    program = torch.export.export(Product(mf.Graph.from_dense(matrix)), (x,), strict=strict)
    torch.testing.assert_close(program.module()(x), matrix @ x)


def test_a_module_carries_its_graph():
    matrix = sparse_matrix(9)
    loaded = Product(None).half()
    loaded.load_state_dict(Product(mf.Graph.from_dense(matrix)).state_dict())
    assert torch.equal(loaded.half().held.graph.to_dense(), matrix)
    assert loaded.to("meta").held.graph.device.type == "meta"


def test_a_stored_graph_is_checked_when_it_is_loaded():
    state = Product(mf.Graph.from_dense(torch.eye(3))).state_dict()
    state["held.edge_index"][0, 0] = 7
    with pytest.raises(ValueError, match="node 7"):
        Product(None).load_state_dict(state)


def test_weights_that_were_given_a_gradient_afterwards_are_refused():
    graph = mf.Graph.from_dense(torch.eye(2))
    graph.weight.requires_grad_()
    with pytest.raises(ValueError, match="edge_weight"):
        graph @ torch.ones(2, 3)
