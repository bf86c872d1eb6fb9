"""The defaults that follow from a data set: its size, its number of labels and its inputs."""

import dataclasses
from typing import Any

from mlic_fast.models import list_models
from mlic_fast.models._neighbours import LAYER_OPTIONS
from mlic_fast.training.recipe import Recipe, default_values, is_default

MANY_LABELS = 200
"""From this many labels on, the default recipe's ``many_labels`` tables apply."""

# A step reads and writes every label's classifier, whatever the batch. So a frozen head's batch
# doubles while an epoch keeps this many steps, and its logits stay within this many numbers.
_STEPS, _LOGITS, _LARGEST_BATCH = 48, 1 << 25, 1024
_SCHEDULE = ["lr", "epochs", "min_steps", "batch_size"]


def for_data(recipe: Recipe, images: int, labels: int, *, vectors: bool = False) -> Recipe:
    """``recipe``, with the defaults for such a data set. What the user chose stays.

    ``vectors`` says that each image is one vector of precomputed features.
    """
    cases = ["vectors"] * vectors + ["many_labels"] * (labels >= MANY_LABELS)
    if not cases or not recipe.defaulted or recipe.model not in list_models():
        return recipe
    way = {key: getattr(recipe, key) for key in ("freeze_backbone", "pretrained", "backbone")}
    usual, suited = (default_values(recipe.model, way, each) for each in ([], cases))
    for key in _unsuitable(recipe, "neighbours" in _differences(usual, suited)):
        suited[key] = usual.get(key)
    if suited["batch_size"] != usual["batch_size"]:
        while 2 * suited["batch_size"] <= min(images / _STEPS, _LOGITS / labels, _LARGEST_BATCH):
            suited["batch_size"] *= 2

    changed = {k: v for k, v in _differences(usual, suited).items() if k in recipe.defaulted}
    options = {k: v for k, v in changed.items() if recipe.options.get(k) == recipe.defaulted[k]}
    settings = {
        k: v for k, v in changed.items() if k not in recipe.options and is_default(recipe, k)
    }
    return dataclasses.replace(
        recipe,
        options={**recipe.options, **options},
        defaulted={**recipe.defaulted, **options, **settings},
        **settings,
    )


def _differences(usual: dict[str, Any], suited: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in suited.items() if value != usual.get(key)}


def _unsuitable(recipe: Recipe, with_neighbours: bool) -> list[str]:
    """The values for the data that would not go with what the user chose."""
    chosen = {key: value for key, value in recipe.options.items() if key not in recipe.defaulted}
    keys = ["pooling"] if chosen.keys() & {"grid", "peak_share"} else []
    layers = chosen.keys() & LAYER_OPTIONS or chosen.get("neighbours") == 0
    if chosen.get("residual") is False or (with_neighbours and layers):
        return [*keys, "neighbours", *_SCHEDULE]
    # The short schedule and its rate count on the start in closed form.
    return keys if recipe.closed_form or is_default(recipe, "closed_form") else keys + _SCHEDULE
