"""ML-GCN: graph convolutions turn label vectors into the classifier.

Chen, Wei, Wang, Guo: Multi-Label Image Recognition with Graph Convolutional Networks, CVPR 2019.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast._autocast import without_autocast
from mlic_fast._checks import check_count, check_flag
from mlic_fast.graph import Graph
from mlic_fast.models._affine import AS_THEY_ARE, AffineHead, Reading
from mlic_fast.models._label_inputs import node_vectors, pair_counts
from mlic_fast.models._neighbours import ConvolvedHead, checked_link
from mlic_fast.models._pooling import PEAK_SHARE
from mlic_fast.models.backbones import create_backbone
from mlic_fast.models.base import Model, Spec, hidden_widths
from mlic_fast.models.registry import model_options, register
from mlic_fast.nn import GraphBuffer, GraphConv
from mlic_fast.ops import reweight_adjacency

NEGATIVE_SLOPE = 0.2
# The graph's layers learn far faster than one matrix. These gains let the paper's form and the
# residual one train at the same rate. Stored runs depend on them.
_OWN_GAIN, _GRAPH_GAIN = 30.0, 0.3


class GCNHead(AffineHead):
    """logits = x·Wᵀ, where W = Â·H·W_lastᵀ and H is the label vectors after the other layers.

    Args:
        graph: The normalised adjacency Â.
        embeddings: The label vectors E, [C, E].
        widths: Each layer's output width. The last is the width D of the image features.
        residual: Each label has a classifier and a bias of its own, to which the graph's adds.
    """

    form = "ml_gcn"
    embeddings: Tensor
    propagated: Tensor

    def __init__(
        self,
        graph: Graph,
        embeddings: Tensor,
        widths: Sequence[int],
        pooling: str,
        *,
        residual: bool = False,
        reading: Reading = AS_THEY_ARE,
    ) -> None:
        super().__init__(pooling, widths[-1], reading)
        labels = len(embeddings)
        self.weight = nn.Parameter(torch.zeros(labels, widths[-1])) if residual else None
        # Without a bias, centred features would leave every label's mean logit at 0.
        self.bias = nn.Parameter(torch.zeros(labels)) if residual or reading.standardize else None
        self.adjacency = GraphBuffer(graph)
        self.register_buffer("embeddings", embeddings)
        # Â·E is constant. It is derived again after a load or a cast, and never saved.
        self.register_buffer("propagated", graph @ embeddings, persistent=False)
        self.register_load_state_dict_post_hook(_propagate)
        sizes = pairwise([embeddings.shape[1], *widths])
        self.layers: Any = nn.ModuleList(GraphConv(*size) for size in sizes)

    def score(self, x: Tensor) -> Tensor:
        if not self._images_first(x.shape[0]):
            return F.linear(x, *self._affine())
        scores = self._graph_scores(x)
        if self.weight is not None:
            scores = _OWN_GAIN * F.linear(x, self.weight) + _GRAPH_GAIN * scores
        return scores if self.bias is None else scores + _OWN_GAIN * self.bias

    def _affine(self) -> tuple[Tensor, Tensor | None]:
        weight = self._graph_classifiers()
        if self.weight is not None:
            weight = _OWN_GAIN * self.weight + _GRAPH_GAIN * weight
        return weight, None if self.bias is None else _OWN_GAIN * self.bias

    def _set_biases(self, values: Tensor) -> None:
        if self.bias is not None:
            self.bias.copy_(values / _OWN_GAIN)

    def _set_classifiers(self, weights: Tensor) -> None:
        if self.weight is not None:
            self.weight.copy_(weights / _OWN_GAIN)

    def _graph_scores(self, x: Tensor) -> Tensor:
        # The order ((x·W_last)·Hᵀ)·Âᵀ never forms the [C, D] classifier, and Â mixes only B
        # columns rather than D. Storing x by columns makes BLAS compute its gradient faster.
        projected = x.T.contiguous().T @ self.layers[-1].weight
        if len(self.layers) == 1:
            return F.linear(projected, self.propagated)
        return (self.adjacency.graph @ F.linear(self._hidden(), projected)).T.contiguous()

    def _graph_classifiers(self) -> Tensor:
        if len(self.layers) == 1:
            return F.linear(self.propagated, self.layers[0].weight)
        return self.layers[-1](self._hidden(), self.adjacency.graph)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtype = self.embeddings.dtype
        super()._apply(fn, recurse)
        if self.embeddings.dtype != dtype:
            _propagate(self)
        return self

    def _hidden(self) -> Tensor:
        """H, [C, hidden]. The activations are in place: at many labels H outgrows the cache."""
        hidden = F.leaky_relu_(F.linear(self.propagated, self.layers[0].weight), NEGATIVE_SLOPE)
        for index in range(1, len(self.layers) - 1):
            hidden = F.leaky_relu(self.layers[index](hidden, self.adjacency.graph), NEGATIVE_SLOPE)
        return hidden

    def _images_first(self, batch: int) -> bool:
        """Whether taking the images through the last layer needs fewer multiplications."""
        if torch.compiler.is_exporting():  # comparing the batch size would fix it in the export
            return False
        labels, (width, hidden) = len(self.embeddings), self.layers[-1].weight.shape
        return batch * hidden * (width + labels) < labels * width * (hidden + batch)


def _propagate(head: GCNHead, _incompatible_keys: object = None) -> None:
    with without_autocast(head.embeddings):
        head.propagated = head.adjacency.graph @ head.embeddings


@register
class MLGCN(Model):
    name = "ml_gcn"
    uses_graph = True
    head: GCNHead | ConvolvedHead

    def __init__(
        self,
        spec: Spec,
        *,
        tau: float = 0.4,
        p: float = 0.2,
        scheme: str = "reweighted",
        hidden: int | Sequence[int] = (1024,),
        pooling: str = "avg",
        one_hot: bool = False,
        residual: bool = False,
        standardize: bool = False,
        grid: int | None = None,
        peak_share: float = PEAK_SHARE,
        class_token: float = 0.0,
        neighbours: int = 0,
    ) -> None:
        super().__init__(spec)
        reading = Reading(standardize, grid, peak_share).checked(pooling)
        check_flag("residual", residual)
        check_count("neighbours", neighbours)
        if neighbours:
            link, counts = (
                checked_link(spec, model_options(self.name), neighbours, p),
                pair_counts(spec),
            )
            self.backbone, (width,) = create_backbone(
                spec.backbone, spec.pretrained, class_token=class_token
            )
            self.head = ConvolvedHead(link, counts, width, pooling, reading)
            return
        widths = hidden_widths(hidden)
        # The vectors' length acts as a learning rate: short ones stall SGD, and long ones overfit.
        embeddings = node_vectors(spec, one_hot, width=300, length=3.0)
        graph = reweight_adjacency(pair_counts(spec), tau=tau, p=p, scheme=scheme)
        self.backbone, channels = create_backbone(
            spec.backbone, spec.pretrained, class_token=class_token
        )
        self.head = GCNHead(
            graph,
            embeddings,
            widths + channels,
            pooling,
            residual=residual,
            reading=reading,
        )

    @property
    def label_graph(self) -> Graph | None:
        return self.head.adjacency.graph
