"""The transforms in two parts, so that the host does little and sends bytes rather than floats.

The host decodes each image, resizes it once, and draws its random choices. The device applies
those choices to the whole batch and normalises it. Its code is the same on a CPU and on a GPU.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from mlic_fast._checks import check_choice, check_tensor
from mlic_fast._system import can_copy_ahead
from mlic_fast.data import transforms
from mlic_fast.data.images import StrPath, decoded, read_image
from mlic_fast.data.transforms import AUGMENTATIONS, Preprocessing

# The columns of `RawBatch.choices`. Only affine_noise has more than the first.
_FLIP, _ANGLE, _SHIFT_X, _SHIFT_Y, _BRIGHTNESS, _CONTRAST, _NOISE = range(7)
_CROP_TRIES = 10
_NOISE_STARTS = 2**20
_LUMA = (0.299, 0.587, 0.114)


class RawBatch(NamedTuple):
    """What travels from the host to the device."""

    pixels: Tensor
    """uint8 [B, S, S, 3]."""
    choices: Tensor
    """float32 [B, K]: each image's random choices, as numbers from 0 to 1."""

    def to(self, device: torch.device | str) -> "RawBatch":
        """A copy on ``device``. The host does not wait for a copy to a GPU from pinned memory."""
        ahead = can_copy_ahead(torch.device(device))
        return RawBatch(*(part.to(device, non_blocking=ahead and part.is_cpu) for part in self))


def split_transform(
    preprocessing: Preprocessing, augment: str | None = None
) -> tuple["HostTransform", "DeviceTransform"]:
    """The pair (host, device), such that ``device(host(images, seeds))`` is a model's input.

    Args:
        preprocessing: The size and the normalisation.
        augment: One of `AUGMENTATIONS`, for training, which decodes a large JPEG at a reduced
            size. None is for evaluation, and gives exactly what `eval_transform` gives
            for `load_image` with the same ``min_side`` and ``levels``.
    """
    if not isinstance(preprocessing, Preprocessing):
        raise TypeError(f"expected a Preprocessing, got {type(preprocessing).__name__}")
    if augment is not None:
        check_choice("augment", augment, AUGMENTATIONS)
    return HostTransform(preprocessing, augment), DeviceTransform(preprocessing, augment)


def _choice_count(augment: str | None) -> int:
    return {None: 0, "none": 0, "affine_noise": _NOISE + 1}.get(augment, _FLIP + 1)


@dataclass(frozen=True)
class HostTransform:
    """From image files or Pillow images to a `RawBatch`. An image's seed decides all its choices.

    ``randaugment`` borrows torch's global generator, so run it in processes rather than threads.
    """

    preprocessing: Preprocessing
    augment: str | None

    def __call__(
        self, images: Sequence[StrPath | Image.Image], seeds: Sequence[int] | None = None
    ) -> RawBatch:
        """The batch of these images. ``seeds`` has one for each, and only augmenting needs it."""
        count, size = _choice_count(self.augment), self.preprocessing.size
        if seeds is None and not count:
            seeds = [0] * len(images)
        if seeds is None or len(seeds) != len(images):
            raise ValueError(f"seeds must hold one integer for each of the {len(images)} images")
        pixels = torch.empty(len(images), size, size, 3, dtype=torch.uint8)
        choices = torch.empty(len(images), count, dtype=torch.float32)
        for row, (image, seed) in enumerate(zip(images, seeds, strict=True)):
            pixels[row], choices[row] = self.picture(image, seed)
        return RawBatch(pixels, choices)

    def picture(self, image: StrPath | Image.Image, seed: int = 0) -> tuple[Tensor, Tensor]:
        """One image's pixels [S, S, 3] and choices [K]."""
        size, mode = self.preprocessing.size, self.preprocessing.interpolation
        random = np.random.default_rng(int(seed))
        choices = torch.from_numpy(random.random(_choice_count(self.augment), dtype=np.float32))
        rgb = self._rgb(image)
        if self.augment is None:  # stored runs were scored with Pillow's own rounding
            return _pixels(rgb.resize((size, size), Image.Resampling[mode.upper()])), choices
        whole = self.augment != "crop_flip"
        pixels = _pixels(rgb if whole else rgb.crop(_crop_box(random, *rgb.size)))

        # On channels-last bytes, torch resizes with vector instructions and Pillow does not.
        exact, planes = mode == "nearest", pixels[None].permute(0, 3, 1, 2)
        planes = F.interpolate(
            planes, size, mode="nearest-exact" if exact else mode, antialias=not exact
        )
        if self.augment == "randaugment":
            return self._randaugment(planes[0].permute(1, 2, 0), seed), choices
        return planes[0].permute(1, 2, 0), choices

    def _rgb(self, image: StrPath | Image.Image) -> Image.Image:
        steps = self.preprocessing
        if isinstance(image, Image.Image):
            return decoded(image, None, steps.levels)
        return read_image(image, steps.size if self.augment else steps.min_side, steps.levels)

    def _randaugment(self, pixels: Tensor, seed: int) -> Tensor:
        """Each image gets other operations, so these cannot be applied to a whole batch."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(seed))
            operations = transforms.randaugment(self.preprocessing)
            return _pixels(operations(Image.fromarray(pixels.numpy())))


def _pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image))


def _crop_box(random: np.random.Generator, width: int, height: int) -> tuple[int, int, int, int]:
    """A box of the shapes that `train_transform` cuts out of the image once it is squashed."""
    for _ in range(_CROP_TRIES):
        area = random.uniform(*transforms.CROP_AREA)
        ratio = math.exp(random.uniform(*np.log(transforms.CROP_RATIO)))
        across, down = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if max(across, down) <= 1:
            columns, rows = max(round(across * width), 1), max(round(down * height), 1)
            left, top = (
                int(random.integers(width - columns + 1)),
                int(random.integers(height - rows + 1)),
            )
            return left, top, left + columns, top + rows
    return 0, 0, width, height


class DeviceTransform(nn.Module):
    """From a `RawBatch` to float32 [B, 3, S, S], channels last. Move it once, with ``to``.

    It never makes the host wait, and it draws no random number.
    """

    mean: Tensor
    std: Tensor
    luma: Tensor
    steps: Tensor
    noise: Tensor

    def __init__(self, preprocessing: Preprocessing, augment: str | None) -> None:
        super().__init__()
        self.size, self.augment = preprocessing.size, augment
        self._constant("mean", preprocessing.mean)
        self._constant("std", preprocessing.std)
        if augment == "affine_noise":
            self._constant("luma", _LUMA)
            # The centres of the pixels along a side, which runs from -1 to 1.
            self._constant("steps", (2 * np.arange(self.size) + 1) / self.size - 1)
            # A generator cannot be seeded for each image of a batch. So each image takes its noise
            # from this fixed table, starting at a place that its seed chose.
            table = np.random.default_rng(0).standard_normal(_NOISE_STARTS + 3 * self.size**2)
            self._constant("noise", transforms.NOISE * table)

    def _constant(self, name: str, values: Sequence[float] | np.ndarray) -> None:
        self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, batch: RawBatch) -> Tensor:
        pixels, choices = batch
        count, device = _choice_count(self.augment), self.mean.device
        check_tensor(
            "pixels", pixels, [torch.uint8], (len(pixels), self.size, self.size, 3), device
        )
        check_tensor("choices", choices, [torch.float32], (len(pixels), count), device)
        if count:
            pixels = torch.where(choices[:, _FLIP, None, None, None] < 0.5, pixels.flip(2), pixels)
        x = pixels.to(torch.float32, memory_format=torch.contiguous_format).mul_(1 / 255)
        if self.augment == "affine_noise":
            x = self._noisy(self._jittered(self._moved(x, choices), choices), choices)
        # With a row's values side by side, a CPU runs these two steps on whole vectors.
        mean, std = self.mean.repeat(self.size), self.std.repeat(self.size)
        return x.flatten(2).sub_(mean).div_(std).view(x.shape).permute(0, 3, 1, 2)

    def _moved(self, x: Tensor, choices: Tensor) -> Tensor:
        """Rotate and shift [B, S, S, 3]. What comes into view has the mean colour."""
        angle = _spread(choices, _ANGLE, math.radians(transforms.MAX_DEGREES))
        across = self.steps - _spread(choices, _SHIFT_X, 2 * transforms.MAX_SHIFT)
        down = self.steps[:, None] - _spread(choices, _SHIFT_Y, 2 * transforms.MAX_SHIFT)
        cos, sin = angle.cos(), angle.sin()
        grid = torch.stack([cos * across + sin * down, cos * down - sin * across], dim=3)
        moved = F.grid_sample((x - self.mean).permute(0, 3, 1, 2), grid, align_corners=False)
        return moved.permute(0, 2, 3, 1).contiguous().add_(self.mean)

    def _jittered(self, x: Tensor, choices: Tensor) -> Tensor:
        """Change the brightness, and then the contrast about the image's mean grey."""
        brightness = 1 + _spread(choices, _BRIGHTNESS, transforms.JITTER)[..., None]
        contrast = 1 + _spread(choices, _CONTRAST, transforms.JITTER)[..., None]
        x = x.mul_(brightness).clamp_(0, 1)
        grey = (x.mean(1, keepdim=True).mean(2, keepdim=True) * self.luma).sum(3, keepdim=True)
        return x.sub_(grey).mul_(contrast).add_(grey).clamp_(0, 1)

    def _noisy(self, x: Tensor, choices: Tensor) -> Tensor:
        starts = (choices[:, _NOISE, None] * _NOISE_STARTS).int()
        places = starts + torch.arange(3 * self.size**2, dtype=torch.int32, device=x.device)
        return x.add_(self.noise.index_select(0, places.flatten()).view(x.shape)).clamp_(0, 1)


def _spread(choices: Tensor, column: int, limit: float) -> Tensor:
    """One column of the choices as [B, 1, 1], between -limit and limit."""
    return (2 * choices[:, column, None, None] - 1) * limit
