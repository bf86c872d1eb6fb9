"""A model as a function that scores: from preprocessed images, or from features."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mlic_fast._checks import check_count
from mlic_fast.data import Preprocessing
from mlic_fast.inference.batching import Function, ImageBatcher, Rows, fetched
from mlic_fast.inference.features import Features
from mlic_fast.inference.hardware import device_of, send
from mlic_fast.inference.pictures import Picture
from mlic_fast.inference.processes import Processes
from mlic_fast.inference.spooling import spooled
from mlic_fast.metrics.matrices import LazyMatrix, is_small
from mlic_fast.models import Head, Model
from mlic_fast.models._affine import LinearHead
from mlic_fast.models.backbones import copied, evaluating


def preprocessing_for(model: Model, size: int | None) -> Preprocessing:
    """What the backbone was pretrained with, at ``size`` if one is given."""
    config = model.data_config
    size = size or config["image_size"]
    # This refuses a size past the limit, before the backbone is tried on it.
    steps = Preprocessing(size, config["mean"], config["std"], config["interpolation"])
    model.check_image_size(size)
    return steps


def logits_function(model: Model) -> Function:
    """From images to logits, through the folded head. Take a new one after more training."""
    head = model.head.fold()
    return lambda images: head(model.forward_features(images))


def sightings_function(batcher: ImageBatcher) -> Function:
    """From images to [B, C, 3]: each label's logit, and the x and y of where it was seen."""
    model, covered = batcher.model, batcher.covered_share
    head = model.head.fold()

    def sightings(images: Tensor) -> Tensor:
        features = model.forward_features(images)
        places = head.locate(features) * covered
        return torch.cat([head(features)[..., None], places.clamp(max=1)], dim=2)

    return sightings


def feature_logits(model: Model, features: Tensor | Features, batch_size: int = 32) -> Tensor:
    """The logits [N, C], on the CPU, for features such as ``model.frozen_features`` gives."""
    head = model.head.fold()
    return torch.cat([rows for _, rows in over_features(head, head, features, batch_size)])


def lazy_feature_logits(
    model: Model, features: Tensor | Features, batch_size: int = 32
) -> Tensor | LazyMatrix:
    """As `feature_logits`. Many are computed each time they are read, by the head as it is now."""
    shape = len(features), len(model.labels)
    if is_small(shape):
        return feature_logits(model, features, batch_size)
    head = copied(model.head.fold())
    if isinstance(head, LinearHead) and features[:1].ndim == 2:
        batch_size = max(batch_size, 512)  # a small batch would wait for the weights to be read

    def read(rows: slice) -> Tensor:
        batches = over_features(head, head, features, batch_size, rows)
        return torch.cat([logits for _, logits in batches])

    return LazyMatrix(shape, read)


def lazy_image_logits(
    batcher: ImageBatcher, images: Sequence[Picture], processes: Processes
) -> Tensor | LazyMatrix:
    """The logits [N, C]. Each image passes the network once, in one of the ``processes``."""
    model, share = batcher.model, processes.share(len(images))
    batches = batcher.batches(logits_function(model), images, share)
    return spooled(processes.merged(batches), (len(images), len(model.labels)))


def over_features(
    head: Head,
    function: Function,
    features: Tensor | Features,
    batch_size: int,
    rows: slice = slice(None),
) -> Iterator[Rows]:
    """What ``function``, which is ``head`` or a method of it, gives for each batch in turn."""
    check_count("batch_size", batch_size, 1)
    first, last, _ = rows.indices(len(features))

    def outputs(start: int) -> Rows:
        batch = send(features[start : min(start + batch_size, last)], device_of(head))
        with evaluating(head):
            return list(range(start, start + len(batch))), function(head.widened(batch))

    return fetched(map(outputs, range(first, last, batch_size)))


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
