"""From pictures to features and scores: a loaded run, and its export."""

from mlic_fast.inference.exporting import ExportResult, export
from mlic_fast.inference.loading import load
from mlic_fast.inference.run import Run, Sighting
from mlic_fast.runs.evaluation import Evaluation

__all__ = ["Evaluation", "ExportResult", "Run", "Sighting", "export", "load"]
