"""The checkpoints that ML-GCN's authors released, as models of this package."""

import os
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlic_fast.graph import Graph
from mlic_fast.models.base import Model
from mlic_fast.models.ml_gcn import MLGCN
from mlic_fast.models.registry import assemble_model, label_names
from mlic_fast.nn import GraphBuffer

# The authors keep the ResNet's parts in one nn.Sequential, whose parts 2 and 3 have no weights.
_PARTS = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}


def import_ml_gcn(
    path: str | os.PathLike[str], labels: int | Iterable[str], embeddings: Any
) -> Model:
    """Load one of the authors' checkpoints, in eval mode. It was trained at 448 px.

    Only tensors and plain values are read from the file, so no code in it can run.

    Args:
        path: The checkpoint.
        labels: The label names, in the order of training: alphabetical for VOC and COCO.
        embeddings: The vectors [C, 300] that it was trained with, which the file does not hold.
    """
    state = _read_state(path)
    for key in ("A", "gc1.weight", "gc2.weight"):
        if not isinstance(state.get(key), Tensor) or state[key].ndim != 2:
            raise ValueError(f"{path} is not an ML-GCN checkpoint: it has no matrix {key!r}")
    names = label_names(labels, MLGCN)
    count, (width, hidden) = len(state["A"]), state["gc1.weight"].shape
    if len(names) != count:
        raise ValueError(f"{path} was trained on {count} labels, but labels gives {len(names)}")
    if (shape := list(np.shape(embeddings))) != [count, width]:
        raise ValueError(
            f"embeddings must be [{count}, {width}], the vectors that {path} was trained with; "
            f"got {shape or type(embeddings).__name__}"
        )

    options = {"pooling": "max", "hidden": [hidden]}
    model = assemble_model("ml_gcn", names, "resnet101.tv_in1k", False, None, embeddings, options)
    vectors = "head.wrapped.embeddings"
    try:
        model.load_state_dict(_renamed(state) | {vectors: model.get_buffer(vectors)})
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path} is not an ML-GCN on ResNet-101: {error}") from error
    return model.eval()


def _read_state(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except pickle.UnpicklingError:  # torch's message would suggest running the file's code
        raise ValueError(
            f"{path} is not a checkpoint of tensors and plain values, and nothing else is loaded"
        ) from None
    except Exception as error:  # a cut-off file fails in many ways
        raise ValueError(f"{path} is damaged, or not a checkpoint: {error}") from error
    state = content.get("state_dict", content) if isinstance(content, Mapping) else content
    if not isinstance(state, Mapping):
        raise ValueError(f"{path} is not an ML-GCN checkpoint: it has no state_dict")
    return {str(key).removeprefix("module."): value for key, value in state.items()}


def _renamed(state: Mapping[str, Any]) -> dict[str, Any]:
    renamed = GraphBuffer(_normalised(state["A"])).state_dict(prefix="head.wrapped.adjacency.")
    renamed["head.wrapped.layers.0.weight"] = state["gc1.weight"].T
    renamed["head.wrapped.layers.1.weight"] = state["gc2.weight"].T
    for key, value in state.items():
        if key.startswith("features."):
            index, _, rest = key.removeprefix("features.").partition(".")
            renamed[f"backbone.{_PARTS.get(index, index)}.{rest}"] = value
    return dict(renamed)


def _normalised(adjacency: Tensor) -> Graph:
    """D^-½·Aᵀ·D^-½. The authors' A is a multiple of ours, and this normalisation removes that."""
    adjacency = adjacency.detach().double()
    degree = adjacency.sum(1)
    scale = torch.where(degree > 0, degree.rsqrt(), 0)
    return Graph.from_dense(scale[:, None] * adjacency.T * scale)
