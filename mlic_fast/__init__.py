"""Fused kernels and paper models for multi-label image classification."""

from mlic_fast._labels import UNKNOWN

__version__ = "0.1.0"
__all__ = ["UNKNOWN"]
