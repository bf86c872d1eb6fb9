"""The graph models' form for thousands of labels: each label's classifier borrows from others'."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast import ops
from mlic_fast._checks import check_number
from mlic_fast._json import plain
from mlic_fast.graph import Graph
from mlic_fast.models._affine import AffineHead, Reading
from mlic_fast.models._label_inputs import given_vectors
from mlic_fast.models._neighbour_graph import neighbour_graph
from mlic_fast.models.base import Spec
from mlic_fast.nn import GraphBuffer

LAYER_OPTIONS = ("tau", "scheme", "hidden", "one_hot", "edge_prior", "label_dim")
"""The options that describe the papers' layers, which this form does not have."""

Link = Callable[[Tensor], Graph]

_GAIN = 10.0  # lets this form train at the rate of the papers' forms; stored runs depend on it


class ConvolvedHead(AffineHead):
    """logits = x·Wᵀ + b, where W = A·V for the graph A and a classifier V[c] of each label.

    ``link`` makes such a graph of any pair counts, and A is that of ``counts``.
    """

    form = "convolved"

    def __init__(
        self, link: Link, counts: Tensor, channels: int, pooling: str, reading: Reading
    ) -> None:
        super().__init__(pooling, channels, reading)
        self.link, graph = link, link(counts)
        self.weight = nn.Parameter(torch.zeros(graph.num_nodes, channels))
        self.bias = nn.Parameter(torch.zeros(graph.num_nodes))
        self.adjacency = GraphBuffer(graph)

    def score(self, x: Tensor) -> Tensor:
        return F.linear(_GAIN * x, self._mixed(), _GAIN * self.bias)

    def loosen(self, factor: float) -> None:
        """Multiply the weights of the edges between labels, and let each row add up to 1 again."""
        (source, target), weight = self.adjacency.graph.edge_index, self.adjacency.weight
        weight *= torch.where(source == target, 1.0, factor)
        weight /= torch.bincount(target, weight)[target]

    def _affine(self) -> tuple[Tensor, Tensor]:
        return _GAIN * self._mixed(), _GAIN * self.bias

    def _mixed(self) -> Tensor:
        return self.adjacency.graph @ self.weight

    def _set_biases(self, values: Tensor) -> None:
        self.bias.copy_(values / _GAIN)

    def _set_classifiers(self, weights: Tensor) -> None:
        self.weight.copy_(weights / _GAIN)


class AttendedHead(ConvolvedHead):
    """The same with attention in the place of A. The graph's weights are its prior.

    The values are the classifiers themselves, of which each head takes an equal slice. So their
    width does not grow with the number of labels.
    """

    form = "attended"

    def __init__(
        self, link: Link, counts: Tensor, channels: int, pooling: str, reading: Reading, heads: int
    ) -> None:
        super().__init__(link, counts, channels, pooling, reading)
        heads = math.gcd(heads, channels)
        # The source's and the target's vector of each head. At zero, attention gives A itself.
        self.attention = nn.Parameter(torch.zeros(2, heads, channels // heads))

    def _mixed(self) -> Tensor:
        graph, values = self.adjacency.graph, self.weight.unflatten(1, self.attention.shape[1:])
        source, target = (_GAIN**2 * torch.einsum("chf,shf->sch", values, self.attention)).to(
            values
        )
        return ops.graph_attention(
            values, source, target, graph, edge_bias=graph.weight.log(), concat=True
        )


def checked_link(spec: Spec, defaults: Mapping[str, Any], neighbours: int, p: float) -> Link:
    """The function that makes the model's graph. ``defaults`` are those of its options."""
    check_number("p", p, 0.0, 1.0, high_included=True)
    for key in LAYER_OPTIONS:
        if key in defaults and spec.options[key] != plain(defaults[key]):
            raise ValueError(f"{key} belongs to the paper's layers, and so needs neighbours=0")
    return partial(neighbour_graph, vectors=given_vectors(spec), neighbours=neighbours, p=p)
