"""Training a head again on parts of a data set, so that it can score the other parts."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from mlic_fast import ops
from mlic_fast._progress import Track
from mlic_fast.data import LabelSet
from mlic_fast.inference import hardware
from mlic_fast.inference.batching import on_features
from mlic_fast.inference.features import Features
from mlic_fast.metrics.matrices import LazyMatrix, Rows, held_if_small
from mlic_fast.models import Head, Model
from mlic_fast.models._growing import Builder, bare_like
from mlic_fast.training.fit import Fit
from mlic_fast.training.job import Job
from mlic_fast.training.losses import Loss
from mlic_fast.training.objective import make_loss
from mlic_fast.training.phases import Phase
from mlic_fast.training.recipe import Recipe
from mlic_fast.training.splits import Splits
from mlic_fast.training.warm_start import WarmStart

TITLE = "Scoring folds"
_BATCH = 64


@dataclass(frozen=True)
class Again:
    """How to train heads ``like`` that of a model.

    Attributes:
        size: That of its images, or None if it has no backbone.
        epochs: Those of the recipe's to train for, or None for all.
        vectors: The labels' own.
        loss: The user's own.
        earlier: A run to start from, which must have seen none of the images.
    """

    like: Model
    size: int | None
    recipe: Recipe
    epochs: int | None = None
    vectors: Tensor | None = None
    loss: Loss | None = None
    earlier: WarmStart | None = None

    def heads(
        self, data: LabelSet, features: Features, folds: np.ndarray, count: int, track: Track
    ) -> list[Head]:
        """Head k, of ``count``, learns from the other folds. ``folds`` is [N], with -1 for none."""
        heads = []
        with torch.random.fork_rng():
            for fold in track(range(count), TITLE, count):
                rows = np.flatnonzero((folds >= 0) & (folds != fold))
                heads.append(self._trained(data.subset(rows), features.take(rows)))
        return heads

    def _trained(self, data: LabelSet, features: Features) -> Head:
        model, earlier = self._untrained(data), self.earlier.model if self.earlier else None
        own = copy.deepcopy(self.loss) if isinstance(self.loss, nn.Module) else self.loss
        loss = make_loss(self.recipe, data.counts, own)
        phase = Phase(
            model, self.recipe, Splits(data), lambda _: features, loss=loss, earlier=earlier
        )
        Fit(phase, Job()).run(epochs=self.epochs)
        return model.head.fold().requires_grad_(False)

    def _untrained(self, data: LabelSet) -> Model:
        """Its label graph knows nothing of the images that it is to score."""
        build = self._build
        if self.earlier is not None:
            return self.earlier.model_for(data, self.recipe, self.vectors, build)
        torch.manual_seed(self.recipe.seed)
        model = build(ops.cooccurrence(data.positives), self.vectors)
        hardware.place(model, hardware.device_of(self.like))
        return model

    @cached_property
    def _build(self) -> Builder:
        return bare_like(self.like, self.size, self.like.labels)


def fold_logits(heads: Sequence[Head], folds: np.ndarray, features: Features, labels: int) -> Rows:
    """[N, C]: each row by the head of its fold. The last head scores fold -1."""

    def read(rows: slice) -> Tensor:
        block = torch.empty(rows.stop - rows.start, labels)
        for number in np.unique(folds[rows]).tolist():
            own, head = np.flatnonzero(folds[rows] == number), heads[number]
            for part in np.split(own, range(_BATCH, len(own), _BATCH)):
                block[part] = on_features(head, head, features[rows.start + part]).float().cpu()
        return block

    return held_if_small(LazyMatrix((len(folds), labels), read))
