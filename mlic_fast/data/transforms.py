"""From a Pillow image to a model's input, for evaluation and for training."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image

from mlic_fast._checks import check_choice, check_count
from mlic_fast.data.pixels import Levels, checked_levels

Transform = Callable[[Image.Image], torch.Tensor]

AUGMENTATIONS = ("none", "flip", "crop_flip", "randaugment", "affine_noise")
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic")
_MAX_SIZE = 8192

# How strong the augmentations are, here and in their split form in `loading`.
CROP_AREA, CROP_RATIO = (0.25, 1.0), (3 / 4, 4 / 3)
MAX_DEGREES, MAX_SHIFT, JITTER, NOISE = 25, 0.1, 0.2, 0.02


@dataclass(frozen=True)
class Preprocessing:
    """Squash to size x size with Pillow's `resize`, divide by 255, subtract mean, divide by std.

    ``Preprocessing(**fields)`` restores what `dataclasses.asdict` and JSON made of one.
    ``min_side`` and ``levels`` are given to `load_image`.
    """

    size: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bicubic"
    min_side: int | None = None
    levels: Levels = "file"

    def __post_init__(self) -> None:
        if type(self.size) is not int or not 1 <= self.size <= _MAX_SIZE:
            raise ValueError(
                f"size must be a positive integer up to {_MAX_SIZE}, not {self.size!r}"
            )
        if self.min_side is not None:
            check_count("min_side", self.min_side, 1)
        object.__setattr__(self, "levels", checked_levels(self.levels))
        for name in ("mean", "std"):
            values = tuple(map(float, getattr(self, name)))
            if len(values) != 3:
                raise ValueError(f"{name} must have 3 values, one per channel, not {len(values)}")
            if not all(abs(value) <= 1e6 for value in values):
                raise ValueError(f"{name} must be within ±1e6, not {values}")
            object.__setattr__(self, name, values)
        if min(self.std) < 1e-6:
            raise ValueError(f"std must be positive, and at least 1e-6, not {self.std}")
        check_choice("interpolation", self.interpolation, _INTERPOLATIONS)

    def reduced(self) -> "Preprocessing":
        """With the ``min_side`` that hardly moves a score. ``docs/results.md`` has the figures."""
        return replace(self, min_side=self.size * 3 // 2)


def eval_transform(preprocessing: Preprocessing) -> Transform:
    """The function from an RGB Pillow image to float32 [3, size, size]."""
    return train_transform(preprocessing, "none")


def train_transform(preprocessing: Preprocessing, augment: str) -> Transform:
    """As `eval_transform`, with one of `AUGMENTATIONS`, which draw from torch's generator."""
    from torchvision.transforms import v2  # takes seconds, and reading labels does not need it

    check_choice("augment", augment, AUGMENTATIONS)
    size = preprocessing.size
    mode = v2.InterpolationMode(preprocessing.interpolation)

    on_image: list[Any] = [v2.Resize((size, size), mode)]
    on_tensor: list[Any] = []
    if augment == "crop_flip":
        # Squashed first, so that crops have the proportions that evaluation will show.
        larger = size * 8 // 7
        on_image = [
            v2.Resize((larger, larger), mode),
            v2.RandomResizedCrop(size, CROP_AREA, CROP_RATIO, interpolation=mode),
        ]
    elif augment == "randaugment":
        on_image.append(randaugment(preprocessing))
    elif augment == "affine_noise":
        on_image += [
            v2.RandomAffine(MAX_DEGREES, (MAX_SHIFT, MAX_SHIFT), **_filling(preprocessing)),
            v2.ColorJitter(brightness=JITTER, contrast=JITTER),
        ]
        on_tensor.append(v2.GaussianNoise(sigma=NOISE))
    if augment != "none":
        on_image.append(v2.RandomHorizontalFlip())

    steps = v2.Compose(
        [
            *on_image,
            v2.PILToTensor(),
            v2.ToDtype(torch.float32, scale=True),
            *on_tensor,
            v2.Normalize(preprocessing.mean, preprocessing.std),
        ]
    )
    steps.levels = preprocessing.levels  # for `ImageDataset`, which opens the files
    return steps


def randaugment(preprocessing: Preprocessing) -> Callable[[Image.Image], Image.Image]:
    """Two random operations on a Pillow image, drawn from torch's generator."""
    from torchvision.transforms import v2

    return v2.RandAugment(**_filling(preprocessing))


def _filling(preprocessing: Preprocessing) -> dict[str, Any]:
    """How torchvision resamples a moved image, and fills its corners with the mean colour."""
    from torchvision.transforms import v2

    grey = [round(255 * value) for value in preprocessing.mean]
    return {"interpolation": v2.InterpolationMode.BILINEAR, "fill": grey}
