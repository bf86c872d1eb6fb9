import torch
from torch import Tensor
from torch_geometric.nn import SimpleConv

from benchmarks.cases import Setting
from benchmarks.cases.graph_attention import MOST_DENSE_NODES, make_graph
from benchmarks.timing import Case, with_gradients
from mlic_fast import ops


def case(setting: Setting, nodes: int, degree: int, features: int, batch: int = 0) -> Case:
    """With a ``batch``, each of its samples has its own features and weights."""
    graph, samples = make_graph(nodes, degree, False).to(setting.device), [batch] * bool(batch)
    inputs = setting.leaf(*samples, nodes, features), setting.leaf(*samples, graph.num_edges)
    edges, layer = graph.edge_index.clone(), SimpleConv()  # sorted by target
    source, target = edges
    # PyG joins a batch into one graph.
    joined = torch.cat([edges + sample * nodes for sample in range(batch or 1)], 1)

    def pyg(x: Tensor, weight: Tensor) -> Tensor:
        return layer(x.flatten(0, -2), joined, weight.flatten()).view(x.shape)

    def sparse(x: Tensor, weight: Tensor) -> Tensor:
        matrix = torch.sparse_csr_tensor(
            graph.rows.ptr, source, weight, (nodes, nodes), check_invariants=False
        )
        return torch.sparse.mm(matrix, x, "sum") if x.is_cpu else matrix @ x

    def bag(x: Tensor, weight: Tensor) -> Tensor:
        options = {"mode": "sum", "per_sample_weights": weight}
        return torch.nn.functional.embedding_bag(source, x, graph.rows.ptr[:-1], **options)

    def dense(x: Tensor, weight: Tensor) -> Tensor:
        matrix = weight.new_zeros(*samples, nodes * nodes).index_copy(
            -1, target * nodes + source, weight
        )
        return matrix.unflatten(-1, (nodes, nodes)) @ x

    peers = setting.forms("PyG", pyg, *inputs)
    if not batch:
        peers["sparse CSR, as PyG with a sparse matrix"] = with_gradients(sparse, *inputs)
        peers["embedding_bag"] = with_gradients(bag, *inputs)
    if nodes <= MOST_DENSE_NODES:
        peers |= setting.forms("dense", dense, *inputs)
    return Case(
        "weighted aggregation",
        f"{f'{batch} graphs of ' * bool(batch)}{nodes:,} nodes, degree {degree}, F {features}",
        with_gradients(lambda x, weight: ops.aggregate(x, graph, weight), *inputs),
        peers,
        floors=setting.floors(3 * inputs[0].nbytes, 3 * inputs[1].numel() * features),
        tolerance=setting.tolerance,
    )
