"""The forms in which a caller can give a picture, and how each becomes a Pillow image."""

import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from mlic_fast.data import Preprocessing, find_images, load_image
from mlic_fast.data.images import UnreadableImage, decoded, is_image_name, open_image, upright_rgb
from mlic_fast.data.loading import HostTransform

Picture = str | os.PathLike[str] | Image.Image | bytes | np.ndarray | Tensor
"""A file's name or content, a Pillow image, an array [H, W, 3] or a tensor [3, H, W]."""

Pictures = Picture | Iterable[Picture]
"""One picture or several. A folder, or an array with a leading dimension, stands for several."""

_BYTES = bytes | bytearray | memoryview
_CHANNELS = (1, 3, 4)


def list_pictures(images: Pictures | None) -> list[Picture]:
    """Each picture on its own. Nothing is decoded yet."""
    return list(_each(images))


def open_picture(picture: Picture, steps: Preprocessing | None = None) -> Image.Image:
    """An upright 8-bit RGB image, as ``load_image`` makes of a file for a run with ``steps``."""
    min_side, levels = (None, "file") if steps is None else (steps.min_side, steps.levels)
    if isinstance(picture, str | os.PathLike):
        return load_image(picture, min_side=min_side, levels=levels)
    if isinstance(picture, np.ndarray | Tensor):
        return upright_rgb(Image.fromarray(_pixels(picture)))
    if isinstance(picture, Image.Image):
        return upright_rgb(picture, levels)
    try:
        return decoded(open_image(io.BytesIO(picture)), min_side, levels)
    except (MemoryError, UnreadableImage):
        raise
    except UnidentifiedImageError:
        raise ValueError(f"{len(picture):,} bytes are not an image that Pillow can read") from None
    except Exception as error:  # Pillow's decoders raise many types
        raise ValueError(f"{len(picture):,} bytes hold a broken image: {error}") from error


def resized(picture: Picture, steps: Preprocessing) -> Tensor:
    """The pixels [S, S, 3] that the network is to see, of a picture in any form."""
    if not isinstance(picture, str | os.PathLike):
        picture = open_picture(picture, steps)
    return HostTransform(steps, None).picture(picture)[0]


def network_input(picture: Picture, steps: Preprocessing) -> np.ndarray:
    return normalised(resized(picture, steps), steps)


def normalised(pixels: Tensor, steps: Preprocessing) -> np.ndarray:
    """[1, 3, S, S] float32. In NumPy, as torch would start a team of threads in each caller."""
    mean, std = np.array([steps.mean, steps.std], np.float32)[..., None, None]
    planes = pixels.numpy().transpose(2, 0, 1).astype(np.float32, order="C")
    planes *= np.float32(1 / 255)
    planes -= mean
    planes /= std
    return planes[None]


def _each(item: Any) -> Iterator[Any]:
    if isinstance(item, str | os.PathLike):
        yield from find_images(item) if _holds_several(item) else [item]
    elif isinstance(item, Image.Image | _BYTES):
        yield item
    elif hasattr(item, "read"):  # an open file is iterable too, by its lines
        if not isinstance(content := item.read(), bytes):
            raise TypeError('an image file must be opened as bytes, with open(path, "rb")')
        yield content
    elif isinstance(item, np.ndarray | Tensor) and not _holds_objects(item):
        for pixels in item if item.ndim == 4 else [item]:
            _channels_last(pixels)
            yield pixels
    elif isinstance(item, Iterable):
        for inner in item:
            # Asking the disk about each file of a library takes longer than its cached scores.
            is_file = isinstance(inner, Path) and is_image_name(inner.name)
            yield from [inner] if is_file else _each(inner)
    else:
        raise TypeError(
            "images must be paths, folders, bytes, Pillow images, arrays or tensors; "
            f"got {type(item).__name__}"
        )


def _holds_several(path: str | os.PathLike[str]) -> bool:
    return os.path.isdir(path) or os.fspath(path).lower().endswith(".parquet")  # noqa: PTH112


def _holds_objects(array: np.ndarray | Tensor) -> bool:
    """Whether this is a column of paths or images, as pandas gives, and not pixels."""
    return isinstance(array, np.ndarray) and array.dtype.kind in "OU"


def _channels_last(pixels: np.ndarray | Tensor) -> Any:
    """A view as [H, W, channels]. If both ends could be the channels, a tensor's come first."""
    if pixels.ndim == 3 and 0 not in pixels.shape:
        first, last = pixels.shape[0] in _CHANNELS, pixels.shape[2] in _CHANNELS
        if first and (isinstance(pixels, Tensor) or not last):
            return pixels.swapaxes(0, 1).swapaxes(1, 2)
        if last:
            return pixels
    raise ValueError(
        f"an image must be [H, W, 3] or [3, H, W], got {list(pixels.shape)}; "
        "precomputed features go to features="
    )


def _pixels(picture: np.ndarray | Tensor) -> np.ndarray:
    pixels = _channels_last(picture)
    if isinstance(pixels, Tensor):
        pixels = pixels.detach().to("cpu", torch.float32 if pixels.is_floating_point() else None)
        pixels = pixels.numpy()
    if pixels.dtype.kind == "f":
        if not -1e-3 <= pixels.min() <= pixels.max() <= 1 + 1e-3:
            raise ValueError(
                f"an image of floats must lie between 0 and 1, not {pixels.min():.3g} and "
                f"{pixels.max():.3g}; one that is already normalised goes to run.model itself"
            )
        pixels = np.rint(255 * pixels.astype(np.float32)).astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise TypeError(f"an image must be uint8, or floats from 0 to 1; got {pixels.dtype}")
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels
