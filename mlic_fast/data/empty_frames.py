"""Pictures that show nothing, as a dead or covered camera gives."""

import numpy as np
from PIL import Image

BLANK, NOISE = KINDS = "blank", "noise"

_BLOCKS = 16  # along a side of the picture
_CELLS = 3  # along a side of a block
_FLAT = 4  # levels of 255 between a blank frame's cells, whose means hide a sensor's grain
_SPECK = 10  # times the grain, by which a pixel of a tiny object differs from the rest
_RELATED = 0.25  # noise stays below this correlation of neighbouring blocks, and scenes far above
_STANDS_OUT = 5  # deviations, by which a block with a small object differs from the rest


def emptiness(image: Image.Image) -> str:
    """`BLANK` for one flat colour, `NOISE` if no part is related to the next, and otherwise ""."""
    small = image.resize((_BLOCKS * _CELLS,) * 2, Image.Resampling.BOX)
    cells = np.asarray(small, np.float32).transpose(2, 0, 1).copy()
    if np.ptp(cells, (1, 2)).max() <= _FLAT:
        pixels = np.asarray(image, np.float32)
        gaps = abs(pixels - pixels.mean((0, 1), np.float64))
        has_a_speck = gaps.max() > _FLAT + _SPECK * gaps.mean()
        return "" if has_a_speck else BLANK
    blocks = cells.sum(0).reshape(_BLOCKS, _CELLS, -1).sum(1).reshape(_BLOCKS, -1, _CELLS).sum(2)
    blocks -= blocks.mean()
    spread = np.square(blocks).mean()
    related = max(abs((each[1:] * each[:-1]).mean()) for each in (blocks, blocks.T))
    is_even = np.square(blocks).max() < _STANDS_OUT**2 * spread
    return NOISE if is_even and related < _RELATED * spread else ""
