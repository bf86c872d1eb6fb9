"""Vision models of the library ``transformers``, as a user's own backbone."""

from functools import cache
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

_RESAMPLING = {0: "nearest", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


def is_transformers(module: nn.Module) -> bool:
    """This does not import the library."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def last_features(module: Any, images: Tensor) -> Tensor:
    """Its last map, or its tokens without those that stand before the patches."""
    tower = _tower(module)
    if hasattr(getattr(tower, "embeddings", None), "random_masking"):
        raise ValueError("it masks and shuffles its patches; load its weights as a ViTModel")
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
    return found | (processor_inputs(module.name_or_path) if module.name_or_path else {})


def _tower(module: Any) -> Any:
    """Without a classifier, and without the text tower of CLIP and its kin."""
    return getattr(module.base_model, "vision_model", module.base_model)


@cache
def processor_inputs(name: str) -> dict[str, Any]:
    from transformers import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # a failed download raises the HTTP client's own exceptions
        raise ValueError(
            f"cannot read how {name} normalises images ({str(error).splitlines()[0]}); give the "
            'module an attribute such as data_config = {"mean": [0.5] * 3, "std": [0.5] * 3}'
        ) from error
    probes = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    pixels = processor(probes, return_tensors="pt")["pixel_values"].double()
    black, white, red = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2]
    std = 1 / (white - black)
    if not torch.allclose((red - black) * std, torch.eye(3).double()[0], atol=1e-3):
        raise ValueError(f"{name} takes its colours in another order than red, green and blue")
    return {
        "mean": (-black * std).round(decimals=5).tolist(),
        "std": std.round(decimals=5).tolist(),
        "interpolation": _RESAMPLING.get(getattr(processor, "resample", 3), "bicubic"),
        "image_size": pixels.shape[3],
    }
