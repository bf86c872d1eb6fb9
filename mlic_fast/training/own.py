"""The parts that a user hands to ``train`` in place of what a recipe names."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from mlic_fast._progress import Note
from mlic_fast.data import LabelSet, label_vectors
from mlic_fast.data.images import StrPath
from mlic_fast.data.names import counted
from mlic_fast.inference.features import FeatureSource
from mlic_fast.inference.whole_network import WholeNetwork
from mlic_fast.models import Model
from mlic_fast.runs import folder as files
from mlic_fast.training.losses import Loss
from mlic_fast.training.network import own_model, settings_of
from mlic_fast.training.recipe import Choices
from mlic_fast.training.resolving import Facts
from mlic_fast.training.warm_start import WarmStart

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@dataclass(frozen=True)
class Own:
    """``train`` describes each. Their types, and whether they go together, are checked here."""

    model: nn.Module | None
    loss: Loss | None
    transform: Callable[[Image.Image], Any] | None
    features: FeatureSource | None
    validation_features: FeatureSource | None
    embeddings: StrPath | Tensor | np.ndarray | None
    earlier: WarmStart | None = None

    def __post_init__(self) -> None:
        if self.model is not None and not isinstance(self.model, nn.Module):
            raise TypeError(
                f"model must be a built torch.nn.Module, got {type(self.model).__name__}; "
                "a name goes to load_recipe(model=...)"
            )
        for name, key in {"loss": "loss", "transform": "augment"}.items():
            value = getattr(self, name)
            if isinstance(value, type):
                raise TypeError(f"{name} is the class {value.__name__}: give {value.__name__}()")
            if value is not None and not callable(value):
                raise TypeError(
                    f"{name} must be callable, got {type(value).__name__}; "
                    f"a name goes to load_recipe({key}=...)"
                )
        if not isinstance(self.embeddings, str | os.PathLike | Tensor | np.ndarray | None):
            kind = type(self.embeddings).__name__
            raise TypeError(f"embeddings must be a tensor, an array or a file, got {kind}")
        if self.model is not None and self.embeddings is not None:
            raise ValueError("a built model has its label vectors: give embeddings to create_model")
        if self.earlier is not None:
            if self.model is not None:
                raise ValueError("give either a model or a run to start from")
            self.earlier.check_inputs(self.features is not None)
        if self.features is not None and self.transform is not None:
            raise ValueError("give either features or a transform, which needs images")
        if self.features is not None and not isinstance(self.model, Model | None):
            raise TypeError("with features, model must come from models.create_feature_model")
        headless = isinstance(self.model, Model) and self.model.in_features is not None
        if headless and self.features is None:
            raise ValueError("the model has no backbone, so it needs features")

    @property
    def earlier_folder(self) -> Path | None:
        return None if self.earlier is None else self.earlier.folder

    def facts(self, choices: Choices, begun: Mapping[str, Any] | None) -> Facts:
        """What these parts say of the recipe."""
        fixed: dict[str, Any] = {}
        if self.earlier is not None:
            fixed = self.earlier.fixed_settings(choices)
        elif isinstance(self.model, Model):
            fixed = settings_of(self.model)
        elif self.model is not None:
            fixed = {"model": WholeNetwork.name, "backbone": "", "options": {}}
        fixed |= {} if self.features is None else {"freeze_backbone": True}
        return Facts(
            begun,
            self.earlier.inherited_settings() if self.earlier else {},
            fixed,
            built=self.model is not None,
            label_vectors=self.embeddings is not None,
            transform=self.transform is not None,
            learned=self.earlier is not None and self.earlier.has_learned_backbone,
        )

    def labelled(
        self, data: LabelSet, min_count: int, note: Note
    ) -> tuple[LabelSet, Tensor | None, Model | None]:
        """``data`` over the run's labels, their vectors, and the model if it is built."""
        if self.earlier is not None:  # a label of the earlier run stays, however rare it is now
            data = self.earlier.over_all_labels(data, min_count, note)
            return data, self._vectors(data, note), None
        vectors = self._vectors(data, note)
        if (common := data.without_rare(min_count)) is not data:
            note(common.notes[-1])
            if vectors is not None:  # an array of them has a row for each label of the file
                vectors = vectors[data.counts >= min_count]
            if isinstance(self.model, Model) and len(self.model.labels) != len(common.names):
                raise ValueError(
                    f"min_count leaves {counted(len(common.names), 'label')}, and the model has "
                    f"{len(self.model.labels):,}: build it with data.without_rare(min_count).names"
                )
        model, common = (None, common) if self.model is None else own_model(self.model, common)
        return common, vectors, model

    def described(self) -> dict[str, str]:
        """The loss and the transform as text, by which another process can recognise them."""
        given = {"loss": self.loss, "transform": self.transform}
        texts = {name: repr(value) for name, value in given.items() if value is not None}
        return {name: " ".join(_ADDRESS.sub("", text).split()) for name, text in texts.items()}

    def summary(self) -> dict[str, Any]:
        """What the run's summary says of these parts."""
        source = self.embeddings
        if isinstance(source, Tensor | np.ndarray):
            source = f"an array {list(source.shape)}"
        facts: dict[str, Any] = {"embeddings": source}
        if self.earlier and self.earlier_folder:
            facts["init"] = self.earlier.run.folder
            facts["init_tuned"] = self.earlier.has_learned_backbone
        elif self.earlier and (self.earlier.run.folder / files.WEIGHTS).is_file():
            facts["names_from"] = self.earlier.run.folder.absolute()
        facts |= {} if self.model is None else {"built": True}
        return facts | ({"own": own} if (own := self.described()) else {})

    def _vectors(self, data: LabelSet, note: Note) -> Tensor | None:
        if (source := self.embeddings) is None:
            return None
        if isinstance(source, Tensor | np.ndarray):
            if source.ndim != 2 or len(source) != len(data.names):
                raise ValueError(
                    f"embeddings must be [{len(data.names)}, width], a row for each label in the "
                    f"order of data.names; got {list(source.shape)}"
                )
            dense = source.to_dense() if isinstance(source, Tensor) else source.astype(np.float32)
            return torch.as_tensor(dense).detach().to("cpu", torch.float32)
        vectors, notes = label_vectors(source, data.names)
        for text in notes:
            note(text)
        return vectors
