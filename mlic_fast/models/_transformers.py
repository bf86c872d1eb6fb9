"""Vision models of the library ``transformers``, as a user's own backbone."""

from functools import cache
from typing import Any

from torch import Tensor, nn

_RESAMPLING = {0: "nearest", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


def is_transformers(module: nn.Module) -> bool:
    """This does not import the library."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def last_features(module: Any, images: Tensor) -> Tensor:
    """Its last map, or its tokens without those that stand before the patches."""
    tower = _tower(module)
    output = tower(pixel_values=images, return_dict=True).last_hidden_state
    patch = getattr(tower.config, "patch_size", None)
    if output.ndim != 3 or not isinstance(patch, int):
        return output
    grid = images.shape[2] // patch, images.shape[3] // patch
    if output.shape[1] < grid[0] * grid[1]:  # it has merged patches, as Swin does
        return output
    return output[:, -grid[0] * grid[1] :].transpose(1, 2).unflatten(2, grid)


def stated_inputs(module: Any) -> dict[str, Any]:
    """How its image processor prepares a picture. A model that was never saved has none."""
    size = getattr(_tower(module).config, "image_size", None)
    found = {"image_size": size} if isinstance(size, int) else {}
    return found | (_processor_inputs(module.name_or_path) if module.name_or_path else {})


def _tower(module: Any) -> Any:
    """Without a classifier, and without the text tower of CLIP and its kin."""
    return getattr(module.base_model, "vision_model", module.base_model)


@cache
def _processor_inputs(name: str) -> dict[str, Any]:
    from transformers import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
    except Exception as error:  # a failed download raises the HTTP client's own exceptions
        raise ValueError(
            f"cannot read how {name} normalises images ({str(error).splitlines()[0]}); give the "
            'module an attribute such as data_config = {"mean": [0.5] * 3, "std": [0.5] * 3}'
        ) from error
    found: dict[str, Any] = {"mean": [0.0] * 3, "std": [1.0] * 3}
    if processor.get("do_normalize", True):
        found = {key: list(processor[f"image_{key}"]) for key in found}
    found["interpolation"] = _RESAMPLING.get(processor.get("resample"), "bicubic")
    size = (processor.get("do_center_crop") and processor.get("crop_size")) or processor.get("size")
    side = size.get("height") or size.get("shortest_edge") if isinstance(size, dict) else size
    return found | ({"image_size": side} if side else {})
