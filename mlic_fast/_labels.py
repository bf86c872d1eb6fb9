"""How targets are encoded, for every layer of the package."""

from typing import Final

UNKNOWN: Final = -100
"""A target that losses, metrics and counts skip. It equals PyTorch's ``ignore_index``."""
