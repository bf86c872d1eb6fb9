"""A backbone on the fused transformer: its check, and the record of it that a run stores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mlic_fast._checks import check_amount, check_count
from mlic_fast.data import Preprocessing
from mlic_fast.inference.pictures import Picture, network_input
from mlic_fast.kernels import BACKENDS, transformer
from mlic_fast.models import Model
from mlic_fast.models._windows import POOL, window_map
from mlic_fast.models.backbones import added_class_token, pools_windows
from mlic_fast.nn import FusedViT, _timm_vit

CHECKED_PICTURES = 4


@dataclass(eq=False, repr=False)
class Fused:
    """The network is packed from the float weights when it is first used.

    Attributes:
        record: JSON values: the network's form, the products that are ``wide``, and the ``error``
            that the check found on so many ``pictures``. It has ``windows`` for a SigLIP.
        weights: The backbone's state dict.
        is_stored: Whether the record is from a run's folder, whose scores then came from it.
    """

    record: dict[str, Any]
    weights: Mapping[str, Tensor]
    is_stored: bool = False

    @classmethod
    def checked(cls, model: Model, steps: Preprocessing, pictures: Sequence[Picture]) -> Self:
        """Raises ValueError, which says why, for a backbone that it cannot compute faithfully."""
        if why := refusal(model):
            raise ValueError(f"the fused transformer cannot run this network: {why}")
        inputs = [torch.from_numpy(network_input(picture, steps)) for picture in pictures]
        network = FusedViT(model.backbone, torch.cat(inputs) if inputs else None)
        facts = {"patch": network._sizes.patch, "class_token": added_class_token(model.backbone)}
        facts |= {"windows": True} if pools_windows(model.backbone) else {}
        fused = cls(network._record | facts | {"pictures": len(pictures)}, weights_of(model))
        fused.network = network
        return fused

    @classmethod
    def stored(cls, record: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Self:
        """Raises KeyError, TypeError or ValueError for a record that does not fit the weights."""
        sizes = _timm_vit.sizes_of(weights, form := _timm_vit.Form(**record["form"]))
        (down, across), positions = form.grid, weights["pos_embed"].shape[1]
        check_amount("class_token", record["class_token"])
        check_amount("epsilon", form.epsilon, zero_ok=False)
        for side in form.grid:
            check_count("grid", side, 1)
        fits = record["patch"] == sizes.patch and down * across <= positions
        fits &= ("windows" in record) == (f"{POOL}latent" in weights)
        if not (fits and set(record["wide"]) <= set(_timm_vit.product_names(sizes))):
            raise ValueError("its record of the fused backbone does not fit the weights")
        return cls(dict(record), weights, is_stored=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (self.record, self.weights, self.is_stored)

    @cached_property
    def network(self) -> FusedViT:
        return FusedViT._restored(self.weights, self.record)

    def mapper(self, threads: int) -> Callable[[np.ndarray], np.ndarray]:
        """The function from one preprocessed image [1, 3, S, S] to its map [1, h, w, D]."""
        return partial(_map, self.network, self.record["class_token"], threads)

    def finished(self, patches: Tensor) -> Tensor:
        """The backbone's map, from what `mapper` gave as [B, D, h, w]."""
        if "windows" not in self.record:
            return patches
        return window_map(patches, self.weights, self.record["form"]["heads"])


def refusal(model: Model) -> str:
    """Why the model's backbone is not one for the fused transformer, if it is not."""
    if not (status := BACKENDS["cpu"].status())["usable"]:
        return status["detail"]
    if not model.is_built_in:
        return "it is a module of your own"
    if type(model).run_backbone is not Model.run_backbone or model.in_features:
        return f"{model.name} does not read the last map of a backbone"
    try:
        _timm_vit.form_of(model.backbone)
    except ValueError as error:
        return str(error)
    return ""


def runs_under(engine: str) -> bool:
    """Whether an engine of this name takes it here. The portable form is slower than torch."""
    if engine not in ("auto", "fused") or not BACKENDS["cpu"].status()["usable"]:
        return False
    return engine == "fused" or transformer.variant() != "baseline"


def weights_of(model: Model) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in model.backbone.state_dict().items()}


def _map(network: FusedViT, class_token: float, threads: int, image: np.ndarray) -> np.ndarray:
    """In NumPy, as torch would start a team of threads in every caller."""
    down, across = network._grid(images := torch.from_numpy(image))
    tokens = network._tokens(images, threads).numpy()
    patches = tokens[:, -down * across :]
    if class_token:
        patches += np.float32(class_token) * tokens[:, :1]
    return patches.reshape(1, down, across, -1)
