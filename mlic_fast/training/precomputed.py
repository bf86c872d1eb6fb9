"""Pairing precomputed features with the images of each set of a run."""

import os
from collections.abc import Callable

from mlic_fast._progress import Note
from mlic_fast.data import LabelSet
from mlic_fast.inference.features import Features, FeatureSource, open_features
from mlic_fast.training.recipe import Recipe
from mlic_fast.training.splits import Past, Splits, make_splits


def split_with_features(
    data: LabelSet,
    source: FeatureSource,
    validation: LabelSet | None,
    validation_source: FeatureSource | None,
    recipe: Recipe,
    note: Note,
    past: Callable[[LabelSet], Past] | None = None,
) -> tuple[Splits, dict[LabelSet, Features]]:
    """As `make_splits`, and also the features of each set."""
    data, features = _paired(data, source, "features")
    own = None
    if validation is not None and validation_source is not None:
        validation, own = _paired(validation, validation_source, "validation_features")
        if own.row_shape != features.row_shape:
            raise ValueError(
                f"{own.name} has rows of shape {list(own.row_shape)}, and {features.name} has "
                f"rows of {list(features.row_shape)}"
            )
    elif validation is not None:
        try:
            features.of(validation, within=data)
        except ValueError as error:
            raise ValueError(
                f"{features.name} has no rows for the validation set, which is not a part of the "
                "same label file: give its own as validation_features= (--val-features)"
            ) from error
    splits = make_splits(data, validation, recipe, note, past)
    return splits, {
        part: (own if own is not None and part is splits.validation else features).of(part)
        for part in splits.named().values()
    }


def _paired(data: LabelSet, source: FeatureSource, name: str) -> tuple[LabelSet, Features]:
    """A file has a row for each of the whole label file's. An array may have one per image."""
    features = open_features(source, name)
    if not isinstance(source, str | os.PathLike) and len(features) == len(data):
        data = data.renumbered()
    features.of(data)
    return data, features
