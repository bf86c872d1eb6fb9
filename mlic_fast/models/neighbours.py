"""Our model for thousands of labels: each label's classifier borrows from its nearest others'."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast import ops
from mlic_fast._checks import check_count, check_number
from mlic_fast.graph import Graph
from mlic_fast.models._label_inputs import GraphModel, given_vectors, pair_counts
from mlic_fast.models._neighbour_graph import neighbour_graph
from mlic_fast.models._readout import AVERAGED, Affine, Classifier, Reading, Readout
from mlic_fast.models.base import Spec
from mlic_fast.models.registry import register
from mlic_fast.nn import GraphBuffer

Link = Callable[[Tensor], Graph]

_GAIN = 10.0  # lets this model train at the rate of the papers'; stored runs depend on it


class Neighbours(Classifier):
    """logits = x·Wᵀ + b, where W = A·V for the graph A and a classifier V[c] of each label.

    ``link`` makes such a graph of any pair counts, and A is that of ``counts``.

    With ``heads``, attention takes the place of A, and the graph's weights are its prior. The
    values are the classifiers themselves, of which each head takes an equal slice. So their width
    does not grow with the number of labels.
    """

    form = "neighbours"

    def __init__(self, link: Link, counts: Tensor, width: int, heads: int) -> None:
        super().__init__()
        self.link, graph = link, link(counts)
        self.weight = nn.Parameter(torch.zeros(graph.num_nodes, width))
        self.bias = nn.Parameter(torch.zeros(graph.num_nodes))
        self.adjacency = GraphBuffer(graph)
        count = math.gcd(heads, width)
        # The source's and the target's vector of each head. At zero, attention gives A itself.
        self.attention = nn.Parameter(torch.zeros(2, count, width // count)) if heads else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(_GAIN * x, self._mixed(), _GAIN * self.bias)

    def _mixed(self) -> Tensor:
        graph = self.adjacency.graph
        if self.attention is None:
            return graph @ self.weight
        values = self.weight.unflatten(1, self.attention.shape[1:])
        scores = _GAIN**2 * torch.einsum("chf,shf->sch", values, self.attention)
        source, target = scores.to(values)
        prior = graph.weight.log()
        return ops.graph_attention(values, source, target, graph, edge_bias=prior, concat=True)

    def matrix(self) -> Affine:
        return _GAIN * self._mixed(), _GAIN * self.bias

    def loosen(self, factor: float) -> None:
        """Multiply the weights of the edges between labels, and let each row add up to 1 again."""
        (source, target), weight = self.adjacency.graph.edge_index, self.adjacency.weight
        weight *= torch.where(source == target, 1.0, factor)
        weight /= torch.bincount(target, weight)[target]

    def start_biases(self, values: Tensor) -> None:
        self.bias.copy_(values / _GAIN)

    def start_classifiers(self, weights: Tensor) -> None:
        self.weight.copy_(weights / _GAIN)


@register
class NeighboursModel(GraphModel):
    name = "neighbours"

    def __init__(
        self,
        spec: Spec,
        *,
        neighbours: int = 32,
        p: float = 0.2,
        heads: int = 0,
        reading: Reading = AVERAGED,
    ) -> None:
        super().__init__(spec)
        check_count("neighbours", neighbours, 1)
        check_number("p", p, 0.0, 1.0, high_included=True)
        check_count("heads", heads)
        link = partial(neighbour_graph, vectors=given_vectors(spec), neighbours=neighbours, p=p)
        counts = pair_counts(spec)
        self.backbone, (width,) = reading.backbone(spec)
        self.head = Readout(Neighbours(link, counts, width, heads), width, reading)
