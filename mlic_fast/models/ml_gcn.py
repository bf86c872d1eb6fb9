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
from mlic_fast.graph import Graph
from mlic_fast.models._label_inputs import GraphModel, node_vectors, pair_counts
from mlic_fast.models._readout import AVERAGED, Affine, Classifier, Reading, Readout
from mlic_fast.models._wrappers import Residual
from mlic_fast.models.base import Flag, Spec, hidden_widths
from mlic_fast.models.registry import register
from mlic_fast.nn import GraphBuffer, GraphConv
from mlic_fast.ops import reweight_adjacency

NEGATIVE_SLOPE = 0.2


class GCN(Classifier):
    """logits = x·Wᵀ, where W = Â·LeakyReLU(Â·E·W₁)·W₂, or the like with more layers or fewer.

    Args:
        graph: The normalised adjacency Â.
        embeddings: The label vectors E, [C, E].
        widths: Each layer's output width. The last is the width D of the image features.
    """

    form = "ml_gcn"
    embeddings: Tensor
    propagated: Tensor

    def __init__(self, graph: Graph, embeddings: Tensor, widths: Sequence[int]) -> None:
        super().__init__()
        self.adjacency = GraphBuffer(graph)
        self.register_buffer("embeddings", embeddings)
        # Â·E is constant. It is derived again after a load or a cast, and never saved.
        self.register_buffer("propagated", graph @ embeddings, persistent=False)
        self.register_load_state_dict_post_hook(_propagate)
        sizes = pairwise([embeddings.shape[1], *widths])
        self.layers: Any = nn.ModuleList(GraphConv(*size) for size in sizes)

    def forward(self, x: Tensor | None = None) -> Tensor:
        """The logits [B, C] of images x [B, D]. Without images, the classifiers W [C, D]."""
        graph, (*inner, last) = self.adjacency.graph, self.layers
        h = self.propagated  # Â·E
        if inner:  # H = LeakyReLU(Â·E·W₁), in place, as at many labels H outgrows the cache
            h = F.leaky_relu_(F.linear(h, inner[0].weight), NEGATIVE_SLOPE)
        for layer in inner[1:]:  # H ← LeakyReLU(Â·H·Wₗ)
            h = F.leaky_relu(layer(h, graph), NEGATIVE_SLOPE)

        if x is None or not self.images_first(x.shape[0]):
            w = last(h, graph) if inner else F.linear(h, last.weight)  # W = Â·H·W_last
            return w if x is None else F.linear(x, w)  # logits = x·Wᵀ

        # The same as ((x·W_lastᵀ)·Hᵀ)·Âᵀ, which never forms W, and where Â mixes only B columns
        # rather than D. Storing x by columns makes BLAS compute its gradient faster.
        x = x.T.contiguous().T @ last.weight
        return (graph @ F.linear(h, x)).T.contiguous() if inner else F.linear(x, h)

    def matrix(self) -> Affine:
        return self(), None

    def images_first(self, batch: int) -> bool:
        """Whether taking the images through the last layer needs fewer multiplications."""
        if torch.compiler.is_exporting():  # comparing the batch size would fix it in the export
            return False
        labels, (width, hidden) = len(self.embeddings), self.layers[-1].weight.shape
        return batch * hidden * (width + labels) < labels * width * (hidden + batch)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtype = self.embeddings.dtype
        super()._apply(fn, recurse)
        if self.embeddings.dtype != dtype:
            _propagate(self)
        return self


def _propagate(gcn: GCN, _incompatible_keys: object = None) -> None:
    with without_autocast(gcn.embeddings):
        gcn.propagated = gcn.adjacency.graph @ gcn.embeddings


@register
class MLGCN(GraphModel):
    """Graph convolutions over the label vectors give the classifiers.

    Args:
        tau: The least P(j | i) that makes an edge.
        p: The share of a label's weight that goes to its neighbours.
        scheme: ``reweighted``, ``paper`` or ``binary``, as in ``ops.reweight_adjacency``.
        hidden: The widths before the last layer. ``[1024, 1024]`` is the paper's three layers.
        one_hot: Take the identity for the label vectors, for up to 10,000 labels.
        residual: Give each label a classifier and a bias of its own, to which the graph adds. This
            is ours, and the default recipe sets it.

    Departures:
        Pooling: The paper takes the maximum. The average scores higher behind a frozen backbone.
        The graph: It is normalised as in the authors' code, which their checkpoints need.
            ``scheme="paper"`` gives the printed form.
        Label vectors: Unless given, they are random, 300 wide and of length 3, which trains as well
            as GloVe. Their length acts like a learning rate.
    """

    name = "ml_gcn"

    def __init__(
        self,
        spec: Spec,
        *,
        tau: float = 0.4,
        p: float = 0.2,
        scheme: str = "reweighted",
        hidden: int | Sequence[int] = (1024,),
        one_hot: Flag = False,
        residual: Flag = False,
        reading: Reading = AVERAGED,
    ) -> None:
        super().__init__(spec)
        widths = hidden_widths(hidden)
        # The vectors' length acts as a learning rate: short ones stall SGD, and long ones overfit.
        embeddings = node_vectors(spec, one_hot, width=300, length=3.0)
        graph = reweight_adjacency(pair_counts(spec), tau=tau, p=p, scheme=scheme)
        self.backbone, (width,) = reading.backbone(spec)
        classifier: Classifier = GCN(graph, embeddings, [*widths, width])
        # Without a bias, centred features would leave every label's mean logit at 0.
        if residual or reading.standardize:
            classifier = Residual(classifier, len(spec.labels), width, own=residual)
        self.head = Readout(classifier, width, reading)
