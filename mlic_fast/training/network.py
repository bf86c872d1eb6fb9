"""The model that a run trains: the recipe's, or one that the user has built."""

from typing import Any

import torch
from torch import Tensor, nn

from mlic_fast import ops
from mlic_fast._progress import Note
from mlic_fast.data import LabelSet
from mlic_fast.data.names import listing
from mlic_fast.inference import devices, hardware
from mlic_fast.inference.features import Features
from mlic_fast.inference.whole_network import WholeNetwork
from mlic_fast.models import Model, create_feature_model, create_model
from mlic_fast.models.backbones import copied
from mlic_fast.training.recipe import Recipe


def recipe_model(
    data: LabelSet,
    recipe: Recipe,
    vectors: Tensor | None,
    note: Note,
    features: Features | None = None,
) -> Model:
    """The recipe's seeded model for this data, on the device. ``features`` replace its backbone."""
    torch.manual_seed(recipe.seed)
    counts = ops.cooccurrence(data.positives)
    given: dict[str, Any] = {"cooccurrence": counts, "embeddings": vectors, **recipe.options}
    if features is None:
        given |= {"backbone": recipe.backbone or None, "pretrained": recipe.pretrained}
        model = create_model(recipe.model, data.names, **given)
    else:
        shape = features.row_shape
        width = shape[0] if len(shape) == 3 else shape[-1]  # a map is [D, h, w]
        model = create_feature_model(recipe.model, data.names, width, **given)
    if vectors is not None and not model.uses_graph:
        note(f"{model.name} has no use for label vectors; --model neighbours or ml_gcn reads them.")
    hardware.place(model, devices.default_device())
    return model


def settings_of(model: Model) -> dict[str, Any]:
    """The settings of a recipe that a built model dictates."""
    config = model.config
    return {"model": model.name, "backbone": config["backbone"] or "", "options": config["options"]}


def own_model(module: nn.Module, data: LabelSet) -> tuple[Model, LabelSet]:
    """``module`` as a model on the device, and ``data`` with its labels in the model's order."""
    _check_module(module)
    model = module if isinstance(module, Model) else WholeNetwork(module, data.names)
    if sorted(model.labels) == sorted(data.names):
        data = data if model.labels == data.names else data.aligned(model.labels)
    elif model.labels == [str(index) for index in range(len(data.names))]:
        model.labels = list(data.names)  # it was built with a count, and no names
    else:
        raise ValueError(
            f"the model's {len(model.labels):,} labels ({listing(model.labels)}) are not the "
            f"data's {len(data.names):,} ({listing(data.names)}): build it with data.names"
        )
    hardware.place(model, devices.default_device())
    return model, data


def _check_module(module: nn.Module) -> None:
    """Refuse now what would fail in the first step, or only when the run is saved or reopened."""
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise ValueError("the model has no parameter that can be trained")
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise ValueError(
                f"the model's {name} is {parameter.dtype}: call model.float(). Weights are "
                "trained in float32, and mixed_precision computes in 16 bits where that pays"
            )
    for name, value in module.state_dict().items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise ValueError(
                f"a run stores only dense tensors, and the model's {name} is not one: keep it "
                "out of the state dict, as register_buffer(..., persistent=False) does"
            )
    try:
        copied(module)
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"a run holds a copy of the model, but copying it fails: {error}"
        ) from error
