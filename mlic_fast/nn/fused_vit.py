"""A frozen vision transformer on the CPU's integer kernels."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlic_fast._checks import check_tensor
from mlic_fast.kernels import transformer as kernel
from mlic_fast.nn import _timm_vit as vit

MOST_ERROR = 0.1
"""A token's mean distance from float32's, as a share of its length. DINOv2-S has about 0.05."""

# Patches of one flat colour reach this MLP nearly alike, and bytes lose what tells them apart.
# On a white background, they would move DINOv2-S's tokens by a third.
ALWAYS_WIDE = ("blocks.0.mlp.fc1", "blocks.0.mlp.fc2")

_CPU = torch.device("cpu")
_GENERATED_PATCHES = 16  # a side, if the network takes any size


class FusedViT(nn.Module):
    """A frozen copy of a timm vision transformer, which computes in int8 on the CPU.

    It maps normalised images [B, 3, H, W] to the tokens [B, T, D] that ``forward_features`` gives.
    It compares itself with ``model`` as it is built, and takes 12 bits for as many of its products
    as it must to stay within a tenth. An image's tokens have the same bits in any batch.

    Args:
        model: A plain ``VisionTransformer``, such as DINOv2, DeiT or SigLIP. Any other network, or
            one with a hook or a changed layer, raises ValueError.
        examples: A few normalised images to compare it with float32 on. By default two are made up.

    Attributes:
        wide: The names of the products that are in 12 bits.
        error: A token's mean distance from ``model``'s in that comparison, over its length.
    """

    words: Tensor
    constants: Tensor
    is_wide: Tensor
    error: float

    def __init__(self, model: nn.Module, examples: Tensor | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        try:
            form = vit.form_of(model)
            weights = {k: v.to(_CPU, torch.float32) for k, v in model.state_dict().items()}
            self._prepare(weights, form, ALWAYS_WIDE)
        except ValueError as error:
            raise ValueError(f"the fused transformer cannot run this network: {error}") from None
        images = self._generated() if examples is None else self._checked(examples)
        self._keep_precise(weights, images, _in_float32(model, weights, images))

    @classmethod
    def _restored(cls, weights: vit.Weights, record: Mapping[str, Any]) -> Self:
        """From a network's weights and an earlier `_record`, without timm."""
        self = cls.__new__(cls)
        self._prepare(weights, vit.Form(**record["form"]), record["wide"])
        self.error = record.get("error", torch.nan)
        return self

    @property
    def _record(self) -> dict[str, Any]:
        return {"form": vars(self._form), "wide": self.wide, "error": self.error}

    @property
    def wide(self) -> list[str]:
        flags = zip(vit.product_names(self._sizes), self.is_wide[1:].tolist(), strict=True)
        return [name for name, is_wide in flags if is_wide]

    def forward(self, images: Tensor) -> Tensor:
        """float32, with no gradient. An image that holds NaN or infinity gives NaN."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(images)
        images = self._checked(images)
        tokens = self._tokens(images, torch.get_num_threads())
        if (broken := ~images.sum((1, 2, 3)).isfinite()).any():
            tokens[broken] = torch.nan
        return tokens

    def forward_features(self, images: Tensor) -> Tensor:
        """The same, under timm's name."""
        return self(images)

    def extra_repr(self) -> str:
        sizes = self._sizes
        return f"blocks={sizes.blocks}, width={sizes.width}, heads={sizes.heads}, wide={self.wide}"

    def _prepare(self, weights: vit.Weights, form: vit.Form, wide: Collection[str]) -> None:
        super().__init__()
        self._form, self._sizes = form, vit.sizes_of(weights, form)
        self._token_weights = vit.token_weights(weights)
        self._start: tuple[tuple[int, int], Tensor] | None = None
        self._pack(weights, wide)

    def _pack(self, weights: vit.Weights, wide: Collection[str]) -> None:
        """They are no buffers, as ``half()`` or ``cuda()`` on a parent module must leave them."""
        with torch.autocast("cpu", enabled=False):
            layers = kernel.packed(vit.layers_of(weights, self._sizes, wide))
        if not layers.constants.isfinite().all():
            raise ValueError("its weights hold NaN or infinity")
        self.words, self.constants, self.is_wide = layers

    def _checked(self, images: Tensor) -> Tensor:
        check_tensor("images", images)
        channels, patch, form = self._sizes.channels, self._sizes.patch, self._form
        if images.ndim != 4 or images.shape[1] != channels or 0 in images.shape[2:]:
            raise ValueError(f"images must be [B, {channels}, H, W], got {list(images.shape)}")
        if not images.is_cpu:
            raise ValueError(f"the fused transformer runs on the CPU, not on {images.device}")
        height, width = images.shape[2:]
        if not form.resamples and list(self._grid(images)) != form.grid:
            sides = " × ".join(str(patch * count) for count in form.grid)
            raise ValueError(f"this network takes images of {sides}, not {height} × {width}")
        if not form.pads and (height % patch or width % patch):
            raise ValueError(f"{height} × {width} is not a whole number of patches of {patch}")
        return images.detach().float()

    def _grid(self, images: Tensor) -> tuple[int, int]:
        down, across = (-(-side // self._sizes.patch) for side in images.shape[2:])
        return down, across

    def _tokens(self, images: Tensor, threads: int, seconds: Tensor | None = None) -> Tensor:
        """Several threads may call this at once."""
        if (start := self._start) is None or start[0] != self._grid(images):
            tokens = vit.start_of(self._token_weights, self._form, grid := self._grid(images))
            self._start = start = grid, tokens.T.contiguous()
        layers = kernel.Packed(self.words, self.constants, self.is_wide)
        return kernel.transformer(images, start[1], layers, self._sizes, threads, seconds)

    def _generated(self) -> Tensor:
        """Patches of colour at every scale, with hard edges, as a photograph has."""
        form, random = self._form, torch.Generator().manual_seed(0)
        grid = [min(n, _GENERATED_PATCHES) if form.resamples else n for n in form.grid]
        size, shape = [self._sizes.patch * n for n in grid], (2, self._sizes.channels)
        waves = [
            torch.randn(*shape, 2**i, 2**i, generator=random, dtype=torch.float32, device=_CPU)
            for i in range(1, 7)
        ]
        smooth = sum(F.interpolate(w, size, mode="bilinear") / len(w[0, 0]) ** 0.5 for w in waves)
        return 0.7 * smooth + 0.7 * torch.as_tensor(smooth)[:, :1].sign()

    def _keep_precise(self, weights: vit.Weights, images: Tensor, exact: Tensor) -> None:
        """Widen 2, 4, 8 and so on of the products that do the most harm, until that is enough."""

        def error_with(wide: Collection[str] | None, count: int = len(images)) -> float:
            if wide is not None:
                self._pack(weights, wide)
            return relative_error(
                self._tokens(images[:count], torch.get_num_threads()), exact[:count]
            )

        self.error = error_with(None)
        if self.error <= MOST_ERROR:
            return
        names = vit.product_names(self._sizes)
        if not (least := error_with(names)) <= MOST_ERROR:
            raise ValueError(
                f"the fused transformer cannot run this network: it moves its tokens by {least:.0%}"
            )
        rest = [name for name in names if name not in ALWAYS_WIDE]
        order = _most_harmful(rest, lambda narrow: error_with(set(names) - set(narrow), 1))
        for count in (2**power for power in range(1, len(names).bit_length() + 1)):
            self.error = error_with([*ALWAYS_WIDE, *order[:count]])
            if self.error <= MOST_ERROR:
                return


def relative_error(tokens: Tensor, exact: Tensor) -> float:
    return float(((tokens - exact).norm(dim=2) / exact.norm(dim=2).clamp(min=1e-30)).mean())


def _most_harmful(names: list[str], error_in_bytes: Callable[[list[str]], float]) -> list[str]:
    """Each product is judged by its block and by its kind, which takes a third of the trials."""
    blocks, kinds = defaultdict(list), defaultdict(list)
    for name in names:
        _, block, kind = name.split(".", 2)
        blocks[block].append(name)
        kinds[kind].append(name)
    harm = dict.fromkeys(names, 1.0)
    for group in [*blocks.values(), *kinds.values()]:
        error = error_in_bytes(group)
        harm |= {name: harm[name] * error for name in group}
    return sorted(names, key=lambda name: -harm[name])


def _in_float32(model: nn.Module, weights: vit.Weights, images: Tensor) -> Tensor:
    """``forward_features`` on the CPU and in eval mode, which leaves ``model`` as it is."""
    if not len(images) or not images.isfinite().all():
        raise ValueError("examples must be one image or more, with no NaN or infinity")
    memo: dict[int, Any] = {
        id(tensor): nn.Parameter(weights[name], requires_grad=False)
        for name, tensor in model.named_parameters()
    }
    twin: Any = copy.deepcopy(model, memo).eval()
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return twin.forward_features(images)
