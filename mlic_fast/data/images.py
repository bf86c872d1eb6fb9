"""Opening, checking and finding image files."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from mlic_fast._checks import check_count
from mlic_fast._progress import Track, untracked

# If an image is named without its suffix, the first of these that exists is taken.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".tif", ".tiff"),
    *(".bmp", ".gif", ".jp2", ".ppm", ".pgm", ".pbm", ".heic"),
)
NOT_FOUND = "file not found"
CHECK_BATCH = 256

# The bytes with which a file ends, unless it has been cut short or has something appended.
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}

StrPath = str | os.PathLike[str]


class UnreadableImage(ValueError):
    """An image file is missing or broken."""


def load_image(path: StrPath, *, min_side: int | None = None) -> Image.Image:
    """Open an image as upright 8-bit RGB, with transparent parts white.

    With ``min_side``, a JPEG is decoded at a half, a quarter or an eighth of its size, which is
    faster, if both its sides then keep that many pixels.

    Raises:
        ValueError: The file is missing, broken or past Pillow's pixel limit.
    """
    with opened_image(path, min_side) as image:
        return image.copy()


@contextmanager
def opened_image(path: StrPath, min_side: int | None) -> Iterator[Image.Image]:
    """As `load_image`, but without its copy, so the image may only be used inside the block."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file name, not {type(path).__name__}")
    if min_side is not None:
        check_count("min_side", min_side, 1)
    with ExitStack() as stack:
        try:
            with _without_size_warning():
                image = decoded(stack.enter_context(Image.open(path)), min_side)
        except Exception as error:  # Pillow's decoders raise many types
            raise UnreadableImage(f"{os.fspath(path)}: {_reason(error)}") from error
        yield image


def check_images(
    paths: Sequence[StrPath], *, track: Track = untracked, quick: bool = False
) -> dict[int, str]:
    """Decode every image, and return the reason for each that fails, by its index.

    With ``quick``, a JPEG or PNG file that begins and ends as it should passes without decoding.
    """
    problems, starts = {}, range(0, len(paths), CHECK_BATCH)
    with _without_size_warning(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in track(starts, "Checking images", len(starts)):
            reasons = pool.map(partial(_problem, quick=quick), paths[start : start + CHECK_BATCH])
            problems.update({index: why for index, why in enumerate(reasons, start) if why})
    return problems


def find_images(sources: StrPath | Iterable[StrPath]) -> list[Path]:
    """Replace each folder by the images at any depth in it, sorted, and without hidden ones.

    Anything that is not a folder is kept, so that loading it can say what is wrong with it.
    """
    found = []
    for source in map(Path, [sources] if isinstance(sources, str | os.PathLike) else sources):
        if not source.is_dir():
            found.append(source)
            continue
        inside = []
        for folder, children, files in os.walk(source):
            children[:] = [name for name in children if not name.startswith(".")]
            inside += [
                Path(folder, name)
                for name in files
                if name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith(".")
            ]
        if not inside:
            raise ValueError(f"{source}: no images in this folder")
        found += sorted(inside)
    return found


def upright_rgb(image: Image.Image) -> Image.Image:
    """A copy of an open image, turned upright and made RGB as `load_image` does for a file."""
    return _rgb(ImageOps.exif_transpose(image))


def decoded(image: Image.Image, min_side: int | None) -> Image.Image:
    """A file that has just been opened, as `load_image` gives it."""
    if min_side is not None:
        image.draft(None, (min_side, min_side))
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return _rgb(image)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # convert() would clip these at 255
        pixels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
        low = min(float(pixels.min()), 0)
        high = max(float(pixels.max()), 1 if image.mode == "F" else 65535)
        image = Image.fromarray(np.rint((pixels - low) * (255 / (high - low))).astype(np.uint8))
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _problem(path: StrPath, *, quick: bool) -> str | None:
    try:
        with Image.open(path) as image:
            if quick and (ending := _ENDINGS.get(image.format or "")):
                with Path(path).open("rb") as file:
                    file.seek(-len(ending), os.SEEK_END)
                    if file.read() == ending:
                        return None
            decoded(image, min_side=1)  # at an eighth of its size, a JPEG is still read to its end
    except Exception as error:
        return _reason(error)
    return None


def _reason(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return NOT_FOUND
    if isinstance(error, UnidentifiedImageError):
        return "not an image that Pillow can read"
    if isinstance(error, Image.DecompressionBombError):
        return f"more than the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return f"broken image: {error}"


def _without_size_warning() -> warnings.catch_warnings:
    # Pillow warns from half its limit on, which a 108-megapixel phone passes.
    return warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
