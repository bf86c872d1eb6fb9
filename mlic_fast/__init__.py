"""Fused kernels and paper models for multi-label image classification."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlic_fast import (
        analysis,
        data,
        inference,
        metrics,
        models,
        nn,
        ops,
        reference,
        report,
        training,
    )
    from mlic_fast._labels import UNKNOWN
    from mlic_fast.data import LabelSet, load_image, read_labels
    from mlic_fast.graph import Graph
    from mlic_fast.inference import load
    from mlic_fast.kernels import use_backend
    from mlic_fast.models import create_head, create_model, list_models
    from mlic_fast.nn import AsymmetricLoss, CostSensitiveLoss
    from mlic_fast.training import from_names

__version__ = "0.2.0"
__all__ = [
    "UNKNOWN",
    "AsymmetricLoss",
    "CostSensitiveLoss",
    "Graph",
    "LabelSet",
    "analysis",
    "create_head",
    "create_model",
    "data",
    "from_names",
    "inference",
    "list_models",
    "load",
    "load_image",
    "metrics",
    "models",
    "nn",
    "ops",
    "read_labels",
    "reference",
    "report",
    "training",
    "use_backend",
]

# Each name is imported when first used: the ops then need only torch and numpy, and
# `mlic-fast --help` not even those. A name that is not listed here is a subpackage.
_HOMES = {
    "UNKNOWN": "_labels",
    "AsymmetricLoss": "nn",
    "CostSensitiveLoss": "nn",
    "Graph": "graph",
    "LabelSet": "data",
    "create_head": "models",
    "create_model": "models",
    "from_names": "training",
    "list_models": "models",
    "load": "inference",
    "load_image": "data",
    "read_labels": "data",
    "use_backend": "kernels",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
