"""Backbones: timm's networks and the user's own modules, all made to give maps [B, D, h, w]."""

import copy
import difflib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mlic_fast._checks import check_amount
from mlic_fast.models import _siglip, _windows
from mlic_fast.models._precomputed import Precomputed
from mlic_fast.models._published import Published, loading
from mlic_fast.models._transformers import is_transformers, last_features, stated_inputs

Source = str | Published | nn.Module
"""Where a backbone comes from: timm's registry, the Hub or a folder, or the user."""

# What timm's layers raise for an input of the wrong size.
SIZE_ERRORS = (AssertionError, RuntimeError, ValueError)

OWN_MODULE = "module:"
"""In a config, the name of a module that the user must supply starts with this."""

_M = TypeVar("_M", bound=nn.Module)

# Families of timm that are tied to one image size unless they are asked not to be.
_ANY_SIZE: dict[tuple[str, ...], dict[str, bool]] = {
    ("vision_transformer", "deit", "eva"): {"dynamic_img_size": True},
    ("swin_transformer", "swin_transformer_v2"): {"strict_img_size": False},
}


_IMAGENET = {
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "interpolation": "bicubic",
    "input_size": (3, 224, 224),
}


def create_backbone(
    name: Source,
    pretrained: bool,
    stages: Sequence[int] | None = None,
    *,
    spatial: bool = False,
    class_token: float = 0.0,
) -> tuple[nn.Module, list[int]]:
    """Return a network without its classifier, and the channel count of each of its maps.

    Args:
        name: ``spec.backbone``. A module is returned itself.
        pretrained: Whether to load a timm network's weights.
        stages: Picks stage outputs by index. ``None`` gives the map that the classifier read.
        spatial: Refuse a module that gives one vector for each image.
        class_token: This multiple of a timm transformer's class token is added to every patch.
            A network that has no such token, or a module, is left as it is.
    """
    check_amount("class_token", class_token)
    is_own = isinstance(name, nn.Module)
    backbone: Any = (
        name if isinstance(name, nn.Module) else _create_timm_model(name, pretrained, stages)
    )
    for layer in backbone.modules():
        if type(layer) is nn.Conv2d and _is_narrow_and_strided(layer):
            layer.__class__ = _SkippingFirst
    if is_own:
        return backbone, _own_channels(backbone, stages or [-1], spatial)

    if class_token and getattr(backbone, "cls_token", None) is not None:
        backbone.added_class_token = class_token
    if stages is None and type(backbone).__module__ == "timm.models.pit":
        backbone.reads_patches = True
    if stages is None and isinstance(name, Published) and name.windows:
        backbone.pools_windows = True
    size = data_config(backbone)["image_size"]
    if getattr(backbone, "dynamic_img_size", False):  # any size will do, and a small one is quick
        size = min(size, 64)
    try:
        with _TensorsRead() as read:
            maps = trial_maps(backbone, size)
    except SIZE_ERRORS as error:
        raise ValueError(f"backbone {source_name(name)!r} cannot be used: {error}") from error

    # Some layers come after timm's own pooling, such as VGG's two of width 4096. They are never
    # run here and would get no gradient, so they are dropped.
    for child_name, child in list(backbone.named_children()):
        parameters = {id(parameter) for parameter in child.parameters()}
        if parameters and parameters.isdisjoint(read.ids):
            setattr(backbone, child_name, nn.Identity())
    return backbone, [feature_map.shape[1] for feature_map in maps]


def source_name(source: Source) -> str:
    """How a config and a message name the backbone. Precomputed features have no name."""
    if isinstance(source, nn.Module):
        return "" if isinstance(source, Precomputed) else OWN_MODULE + type(source).__name__
    return source if isinstance(source, str) else source.name


def architecture(source: Source) -> str:
    """The name of the network in timm's registry, or "" for a module."""
    if isinstance(source, nn.Module):
        return ""
    return source if isinstance(source, str) else source.architecture


def feature_maps(backbone: Any, images: Tensor) -> list[Tensor]:
    """Run a network from `create_backbone`: [B, 3, H, W] to one [B, D, h, w] per stage."""
    if reads_patches(backbone):
        token, (patches,) = backbone.forward_intermediates(images, indices=1, norm=True)
        patches = backbone.norm(patches.movedim(1, -1))
        return [(patches + added_class_token(backbone) * token[:, :1, None]).movedim(-1, 1)]
    if is_transformers(backbone):
        return [_as_map(backbone, last_features(backbone, images), images)]
    whole = _is_timm(backbone) and hasattr(backbone, "forward_features")
    output = backbone.forward_features(images) if whole else backbone(images)
    outputs = output if isinstance(output, list | tuple) else [output]
    maps = [_as_map(backbone, output, images) for output in outputs]
    if pools_windows(backbone):
        weights = dict(backbone.attn_pool.named_parameters(_windows.POOL.rstrip(".")))
        return [_windows.window_map(maps[0], weights, backbone.attn_pool.num_heads)]
    return maps


def pools_windows(backbone: nn.Module) -> bool:
    """Whether its patches go on through `window_map`."""
    return getattr(backbone, "pools_windows", False)


def reads_patches(backbone: nn.Module) -> bool:
    """Whether the map is taken from within, as PiT's ``forward_features`` gives only its token."""
    return getattr(backbone, "reads_patches", False)


def added_class_token(backbone: nn.Module) -> float:
    """The multiple of the class token that each patch of the map holds."""
    return getattr(backbone, "added_class_token", 0.0)


def covered_share(backbone: nn.Module, size: int) -> float:
    """The side that the map spans, as a share of the image's. Padding makes it more than 1."""
    for layer in backbone.modules():
        if getattr(layer, "dynamic_img_pad", False):
            return share_of_cells(size, cast(Any, layer).patch_size[0], pools_windows(backbone))
    return 1.0


def share_of_cells(size: int, patch: int, windows: bool) -> float:
    """`covered_share`, for a transformer that pads an image to whole patches or windows."""
    cell = patch * (_windows.SIDE if windows else 1)
    return math.ceil(size / cell) * cell / size


def trial_maps(backbone: nn.Module, size: int) -> list[Tensor]:
    """The maps of one blank image, which leaves the backbone's statistics as they were."""
    like = next((p for p in backbone.parameters() if p.is_floating_point()), torch.empty(0))
    with evaluating(backbone):
        images = torch.zeros(1, 3, size, size, dtype=like.dtype, device=like.device)
        return feature_maps(backbone, images)


def tokens_as_map(tokens: Tensor) -> Tensor:
    """[B, P, D] to [B, D, h, w]: a square if P tokens fill one, and otherwise one column."""
    count = tokens.shape[1]
    side = int(count**0.5)
    return tokens.transpose(1, 2).unflatten(2, (side, side) if side**2 == count else (count, 1))


def data_config(backbone: Any) -> dict[str, Any]:
    """How images are prepared for the backbone: as timm or the module says, or as for ImageNet."""
    config = _IMAGENET | getattr(backbone, "pretrained_cfg", {})
    found = {
        "mean": list(config["mean"]),
        "std": list(config["std"]),
        "interpolation": config["interpolation"],
        "image_size": config["input_size"][-1],
    }
    stated = getattr(backbone, "data_config", {})
    if not isinstance(stated, dict) or stated.keys() - found.keys():
        raise ValueError(f"a backbone's data_config must be a dict of some of {', '.join(found)}")
    if is_transformers(backbone) and not stated.keys() >= {"mean", "std"}:
        found |= stated_inputs(backbone)
    return found | stated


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


def copied(module: _M, *shared: nn.Module) -> _M:
    """A deep copy, also of a module that keeps a result of its forward pass as an attribute.

    The ``shared`` parts of it are not copied.
    """
    kept = (value for layer in module.modules() for value in vars(layer).values())
    # torch refuses to copy a tensor that is part of a graph, so the memo supplies its copy.
    memo = {id(t): t.detach().clone() for t in kept if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(module, memo | {id(part): part for part in shared})


def _own_channels(module: nn.Module, stages: Sequence[int], spatial: bool) -> list[int]:
    """The widths of the last stages of the user's module, or of precomputed features."""
    count = len(stages)
    if list(stages) != list(range(-count, 0)):
        raise ValueError("only a backbone that is given by its timm name lets you choose a stage")
    if isinstance(module, Precomputed):
        if len(module.widths) == count:
            return module.widths
        if count == 1:
            raise ValueError(f"this head reads one stage, but in_features is {module.widths}")
        raise ValueError(
            f"this head needs the maps of {count} stages of a backbone, which one array of "
            f"features cannot hold; in create_head, in_features must list {count} widths"
        )

    name, size = type(module).__name__, data_config(module)["image_size"]
    try:
        maps = trial_maps(module, size)
    except (*SIZE_ERRORS, TypeError, IndexError) as error:
        raise ValueError(
            f"backbone {name} cannot be used on images [1, 3, {size}, {size}]: {error}. If it "
            'takes another size, give it an attribute such as data_config = {"image_size": 32}'
        ) from error
    if len(maps) < count:
        raise ValueError(
            f"this head needs the maps of {count} stages, but backbone {name} gives {len(maps)}; "
            "let it return them as a list"
        )
    if spatial and any(each.shape[2:] == (1, 1) for each in maps[-count:]):
        raise ValueError(f"this head needs a map or tokens, but backbone {name} gives a vector")
    return [each.shape[1] for each in maps[-count:]]


def _create_timm_model(
    source: str | Published, pretrained: bool, stages: Sequence[int] | None
) -> nn.Module:
    import timm

    name, known_as = source_name(source), architecture(source)
    if not timm.is_model(known_as):
        close = difflib.get_close_matches(name.split(".")[0], timm.list_models())
        hint = f"did you mean {' or '.join(close)}?" if close else "see timm.list_models()"
        raise ValueError(f"unknown backbone {name!r}; {hint}")

    options: dict[str, Any] = {"num_classes": 0}
    if stages is not None:
        options = {"features_only": True, "out_indices": tuple(stages)}
    for families, any_size in _ANY_SIZE.items():
        if timm.models.is_model_in_modules(known_as, families):
            options |= any_size
    # timm fetches what it has published. For the rest, it is given the description.
    is_fetched = not isinstance(source, Published) or (pretrained and not source.windows)
    hint = " (pretrained=False, or --no-pretrained, needs no download)"
    with loading(name, hint if pretrained and is_fetched else ""):
        if isinstance(source, Published) and not is_fetched:
            weights = {"state_dict": _siglip.image_weights(source.location)} if pretrained else {}
            options = {**source.arguments, **options, "pretrained_cfg": source.inputs | weights}
        try:
            backbone: Any = timm.create_model(
                name if is_fetched else known_as, pretrained, **options
            )
        except (AssertionError, IndexError) as error:
            raise ValueError(f"it does not have the stages {stages}") from error
    for layer in backbone.modules():
        getattr(layer, "pretrained_cfg", {}).pop("state_dict", None)
        if isinstance(layer, timm.layers.PatchEmbed) and not layer.strict_img_size:
            # With padding, an image's side need not be a multiple of the patch size. timm marks
            # the attribute as final, which only TorchScript enforces.
            layer.dynamic_img_pad = True  # type: ignore[misc]
    return backbone


def _is_narrow_and_strided(layer: nn.Conv2d) -> bool:
    pointwise = (layer.kernel_size, layer.padding) == ((1, 1), (0, 0))
    return pointwise and layer.stride != (1, 1) and layer.in_channels < 16


class _SkippingFirst(nn.Conv2d):
    """A strided 1 × 1 convolution that takes its pixels before it multiplies.

    With few channels, in the channels-last layout, torch's own backward pass on a CPU writes past
    the end of a buffer. MobileOne and FastViT begin with such a layer.
    """

    def forward(self, x: Tensor) -> Tensor:
        taken = x[..., :: self.stride[0], :: self.stride[1]]
        return nn.functional.conv2d(taken, self.weight, self.bias, groups=self.groups)


def _is_timm(backbone: nn.Module) -> bool:
    return hasattr(backbone, "pretrained_cfg")


def _as_map(backbone: Any, output: object, images: Tensor) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim not in (2, 3, 4):
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ValueError(
            f"it gives {found}, not a map [B, D, h, w], tokens [B, P, D] or a vector [B, D]"
        )
    if output.ndim == 2:
        return output[:, :, None, None]
    if output.ndim == 4:
        channels_last = getattr(backbone, "output_fmt", "NCHW") == "NHWC"
        return output.permute(0, 3, 1, 2) if channels_last else output

    patches = output[:, getattr(backbone, "num_prefix_tokens", 0) :]
    if share := added_class_token(backbone):
        patches = patches + share * output[:, :1]
    if not _is_timm(backbone):
        return tokens_as_map(patches)
    if getattr(backbone, "dynamic_img_size", False):
        grid = backbone.patch_embed.dynamic_feat_size(images.shape[2:])
    else:
        side = math.isqrt(patches.shape[1])
        # Some networks put a class token before the patches without declaring it, so only the
        # last square number of tokens is kept.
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
