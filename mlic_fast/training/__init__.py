"""Recipes, losses and the training loop. The run that it leaves is named here too."""

import pkgutil
from importlib import import_module

from mlic_fast.inference import Evaluation, ExportResult, Run, export, load
from mlic_fast.training import losses
from mlic_fast.training.choices import load_recipe
from mlic_fast.training.losses import list_losses, loss_options, register_loss
from mlic_fast.training.pipeline import train
from mlic_fast.training.recipe import Recipe
from mlic_fast.training.untrained import from_names

__all__ = [
    "Evaluation",
    "ExportResult",
    "Recipe",
    "Run",
    "export",
    "from_names",
    "list_losses",
    "load",
    "load_recipe",
    "loss_options",
    "register_loss",
    "train",
]

# Importing a file registers its loss, so a new one needs no other edit. This comes last, so that
# the file can use the names above, as it would outside the package.
for _file in pkgutil.iter_modules(losses.__path__):
    import_module(f"{losses.__name__}.{_file.name}")
