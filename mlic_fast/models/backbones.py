"""timm networks as backbones: every family is made to give [B, D, h, w] feature maps."""

import difflib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# What timm's layers raise for an input of the wrong size.
SIZE_ERRORS = (AssertionError, RuntimeError, ValueError)

# Families of timm that are tied to one image size unless they are asked not to be.
_ANY_SIZE: dict[tuple[str, ...], dict[str, bool]] = {
    ("vision_transformer", "deit", "eva"): {"dynamic_img_size": True},
    ("swin_transformer", "swin_transformer_v2"): {"strict_img_size": False},
}


def create_backbone(
    name: str, pretrained: bool, stages: Sequence[int] | None = None
) -> tuple[nn.Module, list[int]]:
    """Return a timm network without its classifier, and the channel count of each of its maps.

    ``stages`` picks stage outputs by index; ``None`` gives the map that the classifier read.
    """
    backbone = _create_timm_model(name, pretrained, stages)
    size = data_config(backbone)["image_size"]
    try:
        with evaluating(backbone), _TensorsRead() as read:
            maps = feature_maps(backbone, torch.zeros(1, 3, size, size))
    except SIZE_ERRORS as error:
        raise ValueError(f"backbone {name!r} cannot be used: {error}") from error

    # Layers behind timm's own pooling (VGG's two of 4096, MobileNet's last) would get no gradient.
    for child_name, child in list(backbone.named_children()):
        parameters = {id(parameter) for parameter in child.parameters()}
        if parameters and parameters.isdisjoint(read.ids):
            setattr(backbone, child_name, nn.Identity())
    return backbone, [feature_map.shape[1] for feature_map in maps]


def feature_maps(backbone: Any, images: Tensor) -> list[Tensor]:
    """Run a network from `create_backbone`: [B, 3, H, W] to one [B, D, h, w] per stage."""
    whole = hasattr(backbone, "forward_features")
    outputs = [backbone.forward_features(images)] if whole else backbone(images)
    return [_as_map(backbone, output, images) for output in outputs]


def data_config(backbone: Any) -> dict[str, Any]:
    """How the images were prepared when the backbone was pretrained."""
    config = backbone.pretrained_cfg
    return {
        "mean": list(config["mean"]),
        "std": list(config["std"]),
        "interpolation": config["interpolation"],
        "image_size": config["input_size"][-1],
    }


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Run without gradients, dropout or batch statistics, then put every layer's mode back."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes:  # parents first, so a child's own mode wins
            layer.train(training)


def _create_timm_model(name: str, pretrained: bool, stages: Sequence[int] | None) -> nn.Module:
    import timm

    if not timm.is_model(name):
        close = difflib.get_close_matches(name.split(".")[0], timm.list_models())
        hint = f"did you mean {' or '.join(close)}?" if close else "see timm.list_models()"
        raise ValueError(f"unknown backbone {name!r}; {hint}")

    options: dict[str, Any] = {"num_classes": 0}
    if stages is not None:
        options = {"features_only": True, "out_indices": tuple(stages)}
    for families, any_size in _ANY_SIZE.items():
        if timm.models.is_model_in_modules(name, families):
            options |= any_size
    try:
        backbone = timm.create_model(name, pretrained=pretrained, **options)
    except (AssertionError, IndexError) as error:
        raise ValueError(f"backbone {name!r} does not have the stages {stages}") from error
    except Exception as error:  # a failed download raises the HTTP client's own exceptions
        hint = " (pretrained=False, or --no-pretrained, needs no download)" if pretrained else ""
        raise ValueError(f"cannot load backbone {name!r}{hint}: {error}") from error
    for layer in backbone.modules():
        if isinstance(layer, timm.layers.PatchEmbed) and not layer.strict_img_size:
            # So that a side need not be a multiple of the patch. Final only to TorchScript.
            layer.dynamic_img_pad = True  # type: ignore[misc]
    return backbone


def _as_map(backbone: Any, output: object, images: Tensor) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim not in (3, 4):
        raise ValueError("its output is neither a feature map nor a grid of tokens")
    if output.ndim == 4:
        channels_last = getattr(backbone, "output_fmt", "NCHW") == "NHWC"
        return output.permute(0, 3, 1, 2) if channels_last else output

    patches = output[:, getattr(backbone, "num_prefix_tokens", 0) :]
    if getattr(backbone, "dynamic_img_size", False):
        grid = backbone.patch_embed.dynamic_feat_size(images.shape[2:])
    else:
        side = math.isqrt(patches.shape[1])
        # A class token that the network does not declare stands in front of the square.
        patches, grid = patches[:, -side * side :], (side, side)
    return patches.transpose(1, 2).unflatten(2, grid)


class _TensorsRead(TorchFunctionMode):
    """Records the identity of every argument that is passed to a torch function."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.ids.update(map(id, (*args, *kwargs.values())))
        return func(*args, **kwargs)
