"""A model for more labels, which starts with all that an earlier one knows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlic_fast.models._readout import Readout
from mlic_fast.models._wrappers import Anchored, Kept
from mlic_fast.models.backbones import copied, evaluating
from mlic_fast.models.base import Head, Model
from mlic_fast.models.registry import assemble_like
from mlic_fast.nn import GraphBuffer

Builder = Callable[[Any, Any], Model]
"""From pair counts and label vectors to an untrained model."""


def grown(
    old: Model,
    labels: list[str],
    learns: Tensor,
    size: int,
    counts: Any,
    vectors: Any,
    bare: Builder | None = None,
) -> Model:
    """``old``'s backbone under a head for ``labels``, which begin with its own.

    Args:
        learns: [C], False for each label that is to stay as it is.
        size: An image size that the model takes.
        counts: The pair counts for the new label graph.
        vectors: The label vectors, if there are any.
        bare: From `bare_like`, if only the head is wanted.
    """
    model = (bare or bare_like(old, None, labels))(counts, vectors)
    if bare is None:
        model.backbone.load_state_dict(old.backbone.state_dict())
    if isinstance(model.head, Readout) and model.head.is_matrix:
        model.head = Anchored(model.head, learns)
    elif model.can_freeze and not learns.all():
        config = {"labels": len(old.labels), "in_features": old.in_features or _widths(old, size)}
        config |= {key: value for key, value in old.config.items() if key == "kept"}
        model.head = Kept(model.head, copied(old.head), learns, config)
    carry_over(old.head, model.head)
    return model


@torch.no_grad()
def carry_over(old: Head, head: Head) -> None:
    """Give the earlier labels their classifiers again, and leave the new ones as they start."""
    if isinstance(head, Anchored) and isinstance(old, Readout):
        head.anchor_at(old)
        return
    old, head = (each.wrapped if isinstance(each, Kept) else each for each in (old, head))
    graphs = tuple(f"{name}." for name, m in old.named_modules() if isinstance(m, GraphBuffer))
    own = head.state_dict()
    for name, tensor in old.state_dict().items():
        if name in own and not name.startswith(graphs):
            shared = tuple(
                slice(min(pair)) for pair in zip(tensor.shape, own[name].shape, strict=True)
            )
            own[name][shared] = tensor[shared]


def bare_like(like: Model, size: int | None, labels: list[str]) -> Builder:
    """For models whose heads take what ``like``'s does, from images of this ``size`` if any.

    They have no backbone if they can do without, as building one takes longer than training a head.
    """
    config, module = like.config, like.backbone if like.own_backbone else None
    if size is None or not like.is_built_in:
        return partial(assemble_like, config, labels, module)
    config |= {"backbone": None, "in_features": _widths(like, size)}
    if "stage" in config["options"]:  # the features are those of that stage already
        config["options"] = config["options"] | {"stage": -1}

    def build(counts: Any, vectors: Any) -> Model:
        model = assemble_like(config, labels, None, counts, vectors)
        model.head._input_widths = None  # it would widen every map of float16
        return model

    return build


def _widths(model: Model, size: int) -> list[int]:
    with evaluating(model):
        maps = model.forward_features(next(model.parameters()).new_zeros(1, 3, size, size))
    return [each.shape[1] for each in ([maps] if isinstance(maps, Tensor) else maps)]
