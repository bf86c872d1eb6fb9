"""Recipes, the training loop, the run folder that it leaves, and export."""

from mlic_fast.training.exporting import ExportResult, export
from mlic_fast.training.pipeline import train
from mlic_fast.training.recipe import Recipe, load_recipe
from mlic_fast.training.run import Evaluation, Run, load

__all__ = ["Evaluation", "ExportResult", "Recipe", "Run", "export", "load", "load_recipe", "train"]
