"""Recipes, the training loop, and the run folder that it leaves."""

from mlic_fast.training.pipeline import train
from mlic_fast.training.recipe import Recipe, load_recipe
from mlic_fast.training.run import Evaluation, Run, load

__all__ = ["Evaluation", "Recipe", "Run", "load", "load_recipe", "train"]
