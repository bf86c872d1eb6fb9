"""From pictures to features and scores: a loaded run, its int8 form, and its export."""

from mlic_fast.inference.exporting import ExportResult, export
from mlic_fast.inference.loading import load
from mlic_fast.inference.quantizing import Quantization, quantize
from mlic_fast.inference.run import Run, Sighting, Tags
from mlic_fast.runs.evaluation import Evaluation

__all__ = [
    "Evaluation",
    "ExportResult",
    "Quantization",
    "Run",
    "Sighting",
    "Tags",
    "export",
    "load",
    "quantize",
]
