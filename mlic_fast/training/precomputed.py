"""Pairing precomputed features with the images of each set of a run."""

import os

from mlic_fast.data import LabelSet
from mlic_fast.inference.features import Features, FeatureSource, open_features
from mlic_fast.training.own import Own
from mlic_fast.training.splits import Splits, Splitter


def split_with_features(
    split: Splitter, data: LabelSet, validation: LabelSet | None = None, *, own: Own
) -> tuple[Splits, dict[LabelSet, Features]]:
    """The run's sets, and the features of each if any were given."""
    if own.features is None:
        return split(data, validation), {}
    data, features = _paired(data, own.features, "features")
    others = None
    if validation is not None and own.validation_features is not None:
        validation, others = _paired(validation, own.validation_features, "validation_features")
        if others.row_shape != features.row_shape:
            raise ValueError(
                f"{others.name} has rows of shape {list(others.row_shape)}, and {features.name} "
                f"has rows of {list(features.row_shape)}"
            )
    elif validation is not None:
        try:
            features.of(validation, within=data)
        except ValueError as error:
            raise ValueError(
                f"{features.name} has no rows for the validation set, which is not a part of the "
                "same label file: give its own as validation_features= (--val-features)"
            ) from error
    splits = split(data, validation)
    return splits, {
        part: (others if others is not None and part is splits.validation else features).of(part)
        for part in splits.named().values()
    }


def _paired(data: LabelSet, source: FeatureSource, name: str) -> tuple[LabelSet, Features]:
    """A file has a row for each of the whole label file's. An array may have one per image."""
    features = open_features(source, name)
    if not isinstance(source, str | os.PathLike) and len(features) == len(data):
        data = data.renumbered()
    features.of(data)
    return data, features
