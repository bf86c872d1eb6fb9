"""Collecting what the user chose, from a recipe file and from keywords."""

import os
import tomllib
from pathlib import Path
from typing import Any

from mlic_fast.training.recipe import Choices, Recipe
from mlic_fast.training.resolving import BUILT_IN, Facts, resolve


def load_recipe(source: str | os.PathLike[str] = "default", /, **settings: Any) -> Recipe:
    """The recipe ``"default"``, ``"paper"`` or that of a TOML file, with ``settings`` on top.

    A key is a field of ``Recipe`` or an option of the model or the loss. A file builds on the
    default recipe, or on the one that its ``base`` names. ``train`` keeps all that you chose here,
    and suits the other values to the data.
    """
    name = os.fspath(source)
    own = {"base": name} if name in BUILT_IN else _read_file(Path(name))
    if (base := own.pop("base", "default")) not in BUILT_IN:
        raise ValueError(f"{name}: base must be one of {', '.join(BUILT_IN)}, not {base!r}")
    values: dict[str, Any] = {}
    for layer in (own, settings):
        if "epochs" in layer:  # a number of epochs that was asked for is exact
            values["min_steps"] = 0
        if layer.keys() & {"batch_size", "lr"}:  # so are a batch size and a rate
            values["max_batch_size"] = 0
        values |= layer
    recipe = resolve(choices := Choices(name, base, values), Facts())
    object.__setattr__(recipe, "_choices", choices)
    return recipe


def choices_of(recipe: Recipe | None) -> Choices:
    """Every value of a recipe that the user built or changed is a choice, but an unset network."""
    if recipe is None:
        return Choices("default", "default", {})
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must come from load_recipe, not be a {type(recipe).__name__}")
    if recipe._choices is not None and recipe == resolve(recipe._choices, Facts()):
        return recipe._choices
    values = recipe.as_dict()
    for key in ("model", "backbone", "image_size"):
        if values[key] == getattr(Recipe, key):
            del values[key]
    return Choices(values.pop("name"), None, values)


def _read_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"unknown recipe {str(path)!r}: give {', '.join(BUILT_IN)} or a TOML file")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not a TOML recipe: {error}") from error
