"""Small runs for the tests of this folder."""

import dataclasses
import signal
import sqlite3
from contextlib import closing

import torch

from mlic_fast.data import LabelSet, read_labels
from mlic_fast.training import load_recipe, train

TINY = {"backbone": "test_resnet", "pretrained": False, "image_size": 32, "augment": "none"}
HOLD_OUT = {"val_fraction": 0.2}
"""With this, a small frozen run has a validation set in place of folds."""


def tiny_recipe(source="default", **settings):
    return load_recipe(source, **{"model": "linear", "epochs": 2, **TINY, **settings})


def train_tiny(labels, folder, *, rows=None, options=None, **settings):
    data = read_labels(labels)
    if rows is not None:
        data = data.subset(list(range(rows)))
    return train(data, folder, tiny_recipe(**settings), **(options or {}))


def long_tail(images=900, labels=240, distinct=1.0):
    """Labels of which most are rare, and features [N, 48]. Each image's labels share a topic.

    The less ``distinct`` they are, the more the labels of a topic look alike.
    """
    generator = torch.Generator().manual_seed(0)
    topic_of = torch.arange(labels) % 10
    shares = 0.9 / (1 + torch.arange(labels) // 10) ** 0.7
    topics = torch.randint(10, (images, 1), generator=generator)
    targets = (topics == topic_of) & (torch.rand(images, labels, generator=generator) < shares)
    vectors = torch.randn(labels + 10, 48, generator=generator)
    features = distinct * targets.float() @ vectors[:labels] + 2 * vectors[labels + topics[:, 0]]
    features += 2 * torch.randn(images, 48, generator=generator)
    names = [f"tag{label:03}" for label in range(labels)]
    return LabelSet.from_targets([f"{i}.jpg" for i in range(images)], targets, names), features


def uncalibrated(run):
    """The run with the logits of its model itself."""
    return dataclasses.replace(run, calibration=None)


def cached(folder):
    """The size of each entry, by its key."""
    with closing(sqlite3.connect(folder / "cache.sqlite")) as database:
        return dict(database.execute("SELECT key, LENGTH(value) FROM entries"))


def stop_in_epoch_2(items, description, total):
    """A progress bar that presses Ctrl-C after the first step of the second epoch."""
    for position, item in enumerate(items):
        if description.startswith("Epoch 2") and position == 1:
            signal.raise_signal(signal.SIGINT)
        yield item


def stop_before_epoch_2(items, description, total):
    """The same before its first step, for a run whose epochs may have only one."""
    if description.startswith("Epoch 2"):
        signal.raise_signal(signal.SIGINT)
    return items


def assert_same_run(run, expected):
    """The same weights, to the bit, and the same history but for its times."""
    torch.testing.assert_close(run.model.state_dict(), expected.model.state_dict(), atol=0, rtol=0)
    assert torch.equal(run.thresholds, expected.thresholds)
    histories = ([r | {"seconds": 0} for r in each.history] for each in (run, expected))
    assert next(histories) == next(histories)
