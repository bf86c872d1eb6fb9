"""Import paths of earlier releases, and where each leads now."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

MOVED_MODULES = {
    "mlic_fast.report.comparison": "mlic_fast.analysis.comparison",
    "mlic_fast.report.retrieval": "mlic_fast.analysis.retrieval",
    "mlic_fast.training.exporting": "mlic_fast.inference.exporting",
    "mlic_fast.training.features": "mlic_fast.inference.extraction",
    "mlic_fast.training.folder": "mlic_fast.runs.folder",
    "mlic_fast.training.hardware": "mlic_fast.inference.hardware",
    "mlic_fast.training.inference": "mlic_fast.inference.batching",
    "mlic_fast.training.processes": "mlic_fast.inference.processes",
    "mlic_fast.training.run": "mlic_fast.inference.run",
    "mlic_fast.training.writer": "mlic_fast.runs.writer",
}
"""Modules that are gone. Each can still be imported, and gives the names of its successor."""

MOVED = {
    "mlic_fast.data.names.fold": "mlic_fast.data.names.name_key",
    "mlic_fast.models.base.LinearHead": "mlic_fast.models._affine.LinearHead",
    "mlic_fast.models.registry.build_model": "mlic_fast.models.registry.assemble_model",
    "mlic_fast.runs.folder.Evaluation": "mlic_fast.runs.evaluation.Evaluation",
    "mlic_fast.runs.folder.read_evaluation": "mlic_fast.runs.evaluation.read_evaluation",
    "mlic_fast.training.folder.Evaluation": "mlic_fast.runs.evaluation.Evaluation",
    "mlic_fast.training.folder.read_evaluation": "mlic_fast.runs.evaluation.read_evaluation",
    "mlic_fast.training.inference.Picture": "mlic_fast.inference.pictures.Picture",
    "mlic_fast.training.inference.Reader": "mlic_fast.inference.batching.ImageBatcher",
    "mlic_fast.training.inference.device_of": "mlic_fast.inference.hardware.device_of",
    "mlic_fast.training.inference.feature_logits": "mlic_fast.inference.scoring.feature_logits",
    "mlic_fast.training.inference.logits_function": "mlic_fast.inference.scoring.logits_function",
    "mlic_fast.training.inference.preprocessing_for": (
        "mlic_fast.inference.scoring.preprocessing_for"
    ),
    "mlic_fast.training.optimization.make_loss": "mlic_fast.training.objective.make_loss",
    "mlic_fast.training.pipeline.build_model": "mlic_fast.training.network.recipe_model",
    "mlic_fast.training.run.load": "mlic_fast.inference.loading.load",
    "mlic_fast.training.run.read_run": "mlic_fast.inference.loading.read_run",
    "mlic_fast.training.run.restore_run": "mlic_fast.inference.loading.restore_run",
    "mlic_fast.training.splits.readable": "mlic_fast.inference.checking.readable",
}
"""Single names. If the module that lost one still exists, its ``__getattr__`` is `forwarding`."""


def forwarding(module: str) -> Callable[[str], Any]:
    """A ``__getattr__`` for ``module`` that finds what has moved out of it."""

    def find(name: str) -> Any:
        path = f"{module}.{name}"
        if path in MOVED:
            return resolve_name(":".join(MOVED[path].rsplit(".", 1)))
        if path in MOVED_MODULES:
            return import_module(path)
        if module in MOVED_MODULES:
            successor = vars(import_module(MOVED_MODULES[module]))
            if name == "__all__":
                single = [old.rpartition(".")[2] for old in MOVED if old.startswith(f"{module}.")]
                return single + [key for key in successor if not key.startswith("_")]
            if name in successor and not name.startswith("__"):
                return successor[name]
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class _Importer:
    """Python asks this last, so only for a module that has no file."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forwarding(module.__name__)


sys.meta_path.append(_Importer())
