"""A head's scores, for the pictures that an extractor passes it or for stored features."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mlic_fast._checks import check_count
from mlic_fast.data import Preprocessing
from mlic_fast.inference.batching import Function, OnError, Rows, fetched, on_features
from mlic_fast.inference.engines.extractor import Extractor
from mlic_fast.inference.features import Features
from mlic_fast.inference.pictures import Picture
from mlic_fast.inference.processes import ALONE, Processes
from mlic_fast.inference.spooling import spooled
from mlic_fast.metrics.matrices import LazyMatrix, is_small
from mlic_fast.models import Head, Model
from mlic_fast.models.backbones import copied


def preprocessing_for(model: Model, size: int | None) -> Preprocessing:
    """What the backbone was pretrained with, at ``size`` if one is given."""
    config = model.data_config
    size = size or config["image_size"]
    # This refuses a size past the limit, before the backbone is tried on it.
    steps = Preprocessing(size, config["mean"], config["std"], config["interpolation"])
    model.check_image_size(size)
    return steps


def sightings_function(extractor: Extractor) -> Function:
    """From maps to [B, C, 3]: each label's logit, and the x and y of where it was seen."""
    head, covered = extractor.head.fold(), extractor.covered_share

    def sightings(features: Tensor) -> Tensor:
        places = head.locate(features) * covered
        return torch.cat([head(features)[..., None], places.clamp(max=1)], dim=2)

    return sightings


def image_logits(
    extractor: Extractor, images: Sequence[Picture], labels: int, processes: Processes = ALONE
) -> Tensor | LazyMatrix:
    """The logits [N, C]. Each image passes the network once, in one of the ``processes``."""
    batches = extractor.outputs(extractor.head.fold(), images, processes.share(len(images)))
    return spooled(processes.merged(batches), (len(images), labels))


def feature_logits(
    model: Model, features: Tensor | Features, batch_size: int = 32
) -> Tensor | LazyMatrix:
    """The logits [N, C]. Many are computed each time they are read, by the head as it is now."""
    head, shape = model.head.fold(), (len(features), len(model.labels))
    if is_small(shape):
        return joined(over_features(head, head, features, batch_size))
    head = copied(head)
    if head.is_matrix and features[:1].ndim == 2:
        batch_size = max(batch_size, 512)  # a small batch would wait for the weights to be read

    def read(rows: slice) -> Tensor:
        return joined(over_features(head, head, features, batch_size, range(shape[0])[rows]))

    return LazyMatrix(shape, read)


def over_features(
    head: Head,
    function: Function,
    features: Tensor | Features,
    batch_size: int,
    indices: Sequence[int] | None = None,
    on_error: OnError = None,
) -> Iterator[Rows]:
    """What the head's ``function`` gives for the rows at ``indices``, or for all, batch by batch.

    A precomputed row that is not finite raises, or is passed over if there is an ``on_error``.
    """
    check_count("batch_size", batch_size, 1)
    wanted = range(len(features)) if indices is None else indices

    def outputs() -> Iterator[Rows]:
        for start in range(0, len(wanted), batch_size):
            rows = list(wanted[start : start + batch_size])
            if on_error is not None and isinstance(features, Features):
                rows = features.usable(rows, on_error)
            if rows:
                # A run of rows needs no copy, and on a GPU no index from the host.
                is_run = rows == list(range(rows[0], rows[-1] + 1))
                batch = features[rows[0] : rows[-1] + 1] if is_run else features[rows]
                yield rows, on_features(head, function, batch)

    return fetched(outputs())


def joined(batches: Iterator[Rows]) -> Tensor:
    """One tensor from batches that come in order."""
    return torch.cat([rows for _, rows in batches])


def check_fit(model: Model, features: Features) -> None:
    """Refuse features that the head of ``model`` cannot take."""
    first = torch.zeros(1, *features.row_shape)
    try:
        if model.in_features is not None:
            model.check_features(first)
        feature_logits(model, first)
    except (ValueError, RuntimeError, IndexError) as error:
        given = f"{features.name}, with rows of shape {list(features.row_shape)},"
        why = str(error)
        if model.in_features is None:
            why = "it was built for images, and takes only what its model.frozen_features gives"
        raise ValueError(f"{given} cannot go into {model.name}: {why}") from error
