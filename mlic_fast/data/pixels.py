"""From what cameras and scanners store to 8-bit RGB."""

import math
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

Levels = str | tuple[float, float]
"""Which values of an image of more than 8 bits become black and white.

A pair names the two. ``"file"`` takes the range of the bits that the file declares. ``"full"``
takes the range of 16 bits and heeds no TIFF's tags. A stored run that names no levels has it.
"""

_NO_DATA_TAG = 42113  # GDAL's
_OUTLYING = 4  # a lone value that is this many ranges away from all others stands for no data
_STRIP_PIXELS = 1 << 20
_DEEP_COLOUR = re.compile(r"RGB[AXa]?;16[BLN]")


def checked_levels(levels: Any) -> Levels:
    if isinstance(levels, list | tuple) and len(levels) == 2:
        low, high = map(float, levels)
        if -math.inf < low < high < math.inf:
            return low, high
    elif levels in ("file", "full"):
        return levels
    raise ValueError(f"levels must be file, full, or a rising pair of numbers; got {levels!r}")


def as_rgb(image: Image.Image, levels: Levels, name: str) -> Image.Image:
    """The image itself if it needs no change. Transparent parts become white."""
    tags = {} if levels == "full" else dict(getattr(image, "tag_v2", {}))
    if _is_deep_grey(image):  # convert() would clip it at 255
        if isinstance(levels, tuple) and (most := _measured(image, tags)[1]) > 2 * levels[1]:
            problem = f"its values reach {most:g}, and the run sees all over {levels[1]:g} as white"
            warnings.warn(f"{name}: {problem}", stacklevel=1)
        return _by_strips(image, _grey_scaling(image, tags, levels))
    if isinstance(levels, tuple) and (low_bytes := _low_bytes(image)) is not None:
        for top, strip in _strips(low_bytes):  # the result takes the place of the low bytes
            high = image.crop((0, top, image.width, top + strip.height))
            bands = _scaled(_deep_colour(high, strip), *levels).transpose(2, 0, 1)
            merged = Image.merge(image.mode, [*map(Image.fromarray, bands), *high.split()[3:]])
            low_bytes.paste(merged, (0, top))
        image = low_bytes
    # A fourth band that a TIFF does not call alpha is infrared, or some other measurement.
    is_band = image.mode == "RGBA" and tags and Tag.ExtraSamples not in tags
    if image.has_transparency_data and not is_band:
        return _by_strips(image, _on_white)
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def value_range(image: Image.Image) -> tuple[float, float] | None:
    """The least and the greatest value, for an image of more than 8 bits that is not yet loaded."""
    if _is_deep_grey(image):
        return _measured(image, dict(getattr(image, "tag_v2", {})))
    if (low_bytes := _low_bytes(image)) is None:
        return None
    pairs = zip(_strips(image), _strips(low_bytes), strict=True)
    ends = [_extremes(_deep_colour(high, low)) for (_, high), (_, low) in pairs]
    return _without_outliers(np.concatenate(ends))


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _grey_scaling(
    image: Image.Image, tags: dict[int, Any], levels: Levels
) -> Callable[[Image.Image], Image.Image]:
    top = 1 if image.mode == "F" else 2 ** min(tags.get(Tag.BitsPerSample, (16,))[0], 16) - 1
    if isinstance(levels, tuple):
        low, high = levels
    else:
        if levels == "file":
            least, most = _measured(image, tags)
        else:
            ends = np.concatenate([_extremes(_values(strip, 0)) for _, strip in _strips(image)])
            least, most = float(ends.min()), float(ends.max())
        low, high = min(least, 0), max(most, top)
    white_is_zero = tags.get(Tag.PhotometricInterpretation) == 0

    def scale(strip: Image.Image) -> Image.Image:
        grey = _scaled(_values(strip, 0 if levels == "full" else low, tags), low, high)
        return Image.fromarray(255 - grey if white_is_zero else grey)

    return scale


def _values(strip: Image.Image, absent: float, tags: dict[int, Any] | None = None) -> np.ndarray:
    """As float32, with ``absent`` where the file has no data."""
    values = np.array(strip, dtype=np.float32)
    values[~np.isfinite(values)] = absent
    if tags and _NO_DATA_TAG in tags:
        with np.errstate(over="ignore"):
            values[values == np.float32(str(tags[_NO_DATA_TAG]).strip("\0 "))] = absent
    return values


def _measured(image: Image.Image, tags: dict[int, Any]) -> tuple[float, float]:
    ends = (_extremes(_values(strip, math.nan, tags)) for _, strip in _strips(image))
    return _without_outliers(np.concatenate(list(ends)))


def _extremes(values: np.ndarray) -> np.ndarray:
    """The two least and the two greatest distinct values, as far as there are any."""
    ends, values = [], values[~np.isnan(values)]
    for _ in range(2):
        if values.size:
            ends += [least := values.min(), most := values.max()]
            values = values[(least < values) & (values < most)]
    return np.array(ends, np.float64)


def _without_outliers(ends: np.ndarray) -> tuple[float, float]:
    values = np.unique(ends).tolist() or [0.0]
    if len(values) > 3:
        reach = _OUTLYING * (values[-2] - values[1])
        values = [value for value in values if values[1] - reach <= value <= values[-2] + reach]
    return values[0], values[-1]


def _scaled(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.rint((values.clip(low, high) - low) * (255 / (high - low))).astype(np.uint8)


def _low_bytes(image: Any) -> Image.Image | None:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""

    def swapped(tile: Any) -> Any:
        mode, *rest = tile.args if isinstance(tile.args, tuple) else [tile.args]
        if not _DEEP_COLOUR.fullmatch(str(mode)):
            return None
        is_little = mode[-1] == "L" or (mode[-1] == "N" and sys.byteorder == "little")
        return tile._replace(args=(mode[:-1] + "LB"[is_little], *rest))

    tiles = list(map(swapped, getattr(image, "tile", None) or ()))
    if not tiles or None in tiles:
        return None
    other = Image.open(image.fp)
    other.tile = tiles
    other.load()
    return other


def _deep_colour(high_bytes: Image.Image, low_bytes: Image.Image) -> np.ndarray:
    high, low = (np.asarray(image)[..., :3] for image in (high_bytes, low_bytes))
    return high * np.float32(256) + low


def _on_white(strip: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    image.load()
    rows = max(_STRIP_PIXELS // max(image.width, 1), 1)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _by_strips(image: Image.Image, convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
    """So that a very large picture is held twice, and not once for every step."""
    image.load()
    result = Image.new("RGB", image.size)
    for top, strip in _strips(image):
        result.paste(convert(strip).convert("RGB"), (0, top))
    return result
