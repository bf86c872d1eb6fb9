"""What the fused transformer must know of a timm network, and the layers that its weights give."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast import _torch
from mlic_fast.kernels.transformer import Sizes
from mlic_fast.reference.transformer import GROUP, Layer, Norm, rounded

Weights = Mapping[str, Tensor]
"""A network's state dict, in float32 on the CPU."""

PRODUCTS = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
_PREFIX = ("cls_token", "dist_token", "reg_token")

# The class that each part may have, by its name without a block's number. All others must be idle.
_IDLE = ("Identity", "Dropout", "DropPath", "PatchDropout")
_NORM = ("LayerNorm",)
_PARTS = {
    "": ("VisionTransformer", "VisionTransformerDistilled"),
    "patch_embed": ("PatchEmbed",),
    "patch_embed.proj": ("Conv2d",),
    "blocks": ("Sequential",),
    "norm": (*_NORM, "Identity"),
    "block": ("Block",),
    "block.attn": ("Attention",),
    "block.mlp": ("Mlp",),
    "block.mlp.act": ("GELU", "GELUTanh"),  # the two differ by far less than a byte's step
    **dict.fromkeys(("block.norm1", "block.norm2"), _NORM),
    **dict.fromkeys(("block.ls1", "block.ls2"), ("LayerScale", "Identity")),
    **{f"block.{name}": ("Linear",) for name in PRODUCTS},
}
_AFTER_THE_FEATURES = ("attn_pool", "fc_norm", "head", "head_dist", "head_drop")


@dataclass(frozen=True)
class Form:
    """What a network's weights do not tell.

    Attributes:
        grid: The patches down and across, for which the positions were learned.
        resamples: Whether the positions are fitted to another grid. Otherwise that is refused.
        pads: Whether an image's side need not be a multiple of a patch's.
    """

    heads: int
    epsilon: float
    grid: list[int]
    resamples: bool
    pads: bool


def form_of(network: Any) -> Form:
    """Raises ValueError, which says why, for a network that the kernel does not compute."""
    norms = set()
    for name, part in network.named_modules():
        if name.partition(".")[0] in _AFTER_THE_FEATURES:
            continue
        kind, pieces = type(part), name.split(".")
        key = ".".join(["block", *pieces[2:]]) if pieces[0] == "blocks" and pieces[1:] else name
        what = f"its {name}" if name else "it"
        is_known = kind.__module__.startswith(("timm.", "torch.nn."))
        if not is_known or kind.__name__ not in _PARTS.get(key, _IDLE):
            raise ValueError(f"{what} is a {kind.__name__}")
        if _torch.forward_hooks(part) or any(hasattr(kind, own) for own in _callables(part)):
            raise ValueError(f"{what} has a hook, or a method that was replaced")
        norms |= {part.eps} if isinstance(part, nn.LayerNorm) else set()
    embedding, attentions = network.patch_embed, [block.attn for block in network.blocks]
    heads = {(each.num_heads, round(each.scale**-2, 3) * each.num_heads) for each in attentions}
    if len(norms) != 1 or heads != {(attentions[0].num_heads, network.embed_dim)}:
        raise ValueError("its blocks differ, or scale their attention in another way")
    if len({*embedding.proj.kernel_size, *embedding.proj.stride}) > 1 or network.pos_embed is None:
        raise ValueError("its patches are not squares side by side, with learned positions")
    flags = network.dynamic_img_size, embedding.dynamic_img_pad
    return Form(attentions[0].num_heads, norms.pop(), list(embedding.grid_size), *map(bool, flags))


def _callables(part: nn.Module) -> list[str]:
    return [name for name, value in vars(part).items() if callable(value)]


def sizes_of(weights: Weights, form: Form) -> Sizes:
    width, channels, patch, _ = weights["patch_embed.proj.weight"].shape
    blocks = sum(
        name.endswith(".attn.qkv.weight") for name in weights if name.startswith("blocks.")
    )
    hidden = len(weights["blocks.0.mlp.fc1.weight"])
    sizes = Sizes(
        blocks, width, form.heads, hidden, channels, patch, form.epsilon, "norm.weight" in weights
    )
    sizes.check()
    return sizes


def product_names(sizes: Sizes) -> list[str]:
    """Those that are in bytes unless they are asked to be wide."""
    return [f"blocks.{at}.{name}" for at in range(sizes.blocks) for name in PRODUCTS]


def token_weights(weights: Weights) -> dict[str, Tensor]:
    """A copy of all that `start_of` reads."""
    names = (*_PREFIX, "pos_embed", "patch_embed.proj.bias")
    return {name: weights[name].clone() for name in names if name in weights}


def start_of(weights: Weights, form: Form, grid: tuple[int, int]) -> Tensor:
    """[T, D]: each token before its patch is added, for so many patches down and across."""
    positions, count = weights["pos_embed"][0], math.prod(form.grid)
    leading, patches = positions.split([len(positions) - count, count])
    if list(grid) != form.grid:  # in float64, so that every processor rounds to the same result
        planes = patches.T.unflatten(1, form.grid)[None].double()
        patches = (
            F.interpolate(planes, grid, mode="bicubic", antialias=True)[0].flatten(1).T.float()
        )
    prefix = torch.cat([patches[:0], *(weights[name][0] for name in _PREFIX if name in weights)])
    prefix = prefix + leading if len(leading) else prefix
    return torch.cat([prefix, patches + weights.get("patch_embed.proj.bias", 0)])


def layers_of(weights: Weights, sizes: Sizes, wide: Collection[str]) -> Iterator[Layer]:
    """The layers of ``reference.transformer``, with the products named in ``wide`` in 12 bits."""

    def pair(name: str) -> tuple[Tensor, Tensor]:
        weight = weights[f"{name}.weight"]
        return weight, weights.get(f"{name}.bias", weight.new_zeros(len(weight)))

    def product(name: str, columns: Tensor | float, rows: Tensor | float) -> Layer:
        weight, bias = pair(name)
        layer = rounded(weight * columns, bias * rows, wide=name in wide)
        return layer._replace(steps=layer.steps * rows)

    pixels, width = weights["patch_embed.proj.weight"].flatten(1), sizes.width
    yield rounded(F.pad(pixels, (0, -pixels.shape[1] % GROUP)), pixels.new_zeros(width), wide=True)
    for block in (f"blocks.{at}" for at in range(sizes.blocks)):
        qkv, projection, expanding, contracting = (f"{block}.{name}" for name in PRODUCTS)
        first, second = (Norm(*pair(f"{block}.norm{at}")) for at in (1, 2))
        reach = _reach(first)
        inputs = _balance(reach, pair(qkv)[0])
        values = _balance(_lengths(pair(qkv)[0][2 * width :] * reach, 1), pair(projection)[0])
        scores = torch.full_like(values, math.log2(math.e) / math.sqrt(width / sizes.heads))
        yield Norm(first.gain / inputs, first.shift / inputs)
        yield product(qkv, inputs, torch.cat([scores, torch.ones_like(values), 1 / values]))
        yield product(projection, values, weights.get(f"{block}.ls1.gamma", 1.0))
        inputs = _balance(_reach(second), pair(expanding)[0])
        yield Norm(second.gain / inputs, second.shift / inputs)
        yield product(expanding, inputs, 1.0)
        yield product(contracting, 1.0, weights.get(f"{block}.ls2.gamma", 1.0))
    if sizes.ends_in_norm:
        yield Norm(*pair("norm"))


def _reach(norm: Norm) -> Tensor:
    return _lengths(torch.stack(norm), 0)


def _lengths(matrix: Tensor, dim: int) -> Tensor:
    """In float64, so that the order of the sum does not show in the result."""
    return torch.linalg.vector_norm(matrix, dim=dim, dtype=torch.float64).float()


def _balance(reach: Tensor, weight: Tensor) -> Tensor:
    """What to divide each input by, and to multiply its column of ``weight`` by.

    One step suits neither inputs nor columns that differ widely in size. The square root shares
    the unevenness between the two. The weights alone tell the inputs' ``reach`` well enough.
    """
    columns = _lengths(weight / weight.abs().amax(1, keepdim=True).clamp(min=1e-20), 0)
    reach, columns = (
        x.double() / x.double().mean().clamp(min=1e-20) + 0.1 for x in (reach, columns)
    )
    return (reach / columns).sqrt().float()
