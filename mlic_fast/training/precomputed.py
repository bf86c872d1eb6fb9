"""Pairing precomputed features with the images of each set of a run."""

from dataclasses import dataclass

from mlic_fast.data import LabelSet
from mlic_fast.inference.features import Features, paired_features
from mlic_fast.training.own import Own
from mlic_fast.training.splits import Splits


@dataclass(frozen=True)
class Precomputed:
    """The ``features`` of the whole label file, and any ``others`` for a validation set."""

    features: Features
    others: Features | None = None

    def of(self, splits: Splits) -> dict[LabelSet, Features]:
        """The rows of each set."""
        return {
            part: (self.others if self.others and part is splits.validation else self.features).of(
                part
            )
            for part in splits.named().values()
        }


def with_features(
    data: LabelSet, validation: LabelSet | None, own: Own
) -> tuple[LabelSet, LabelSet | None, Precomputed | None]:
    """The sets, numbered as their features are, and those features if any were given."""
    if own.features is None:
        return data, validation, None
    data, features = paired_features(data, own.features, "features")
    others = None
    if validation is not None and own.validation_features is not None:
        validation, others = paired_features(
            validation, own.validation_features, "validation_features"
        )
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
    return data, validation, Precomputed(features, others)
