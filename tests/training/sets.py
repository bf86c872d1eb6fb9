"""Generated sets for the tests of scores, leaks and decisions."""

import signal

import torch

from mlic_fast.data import LabelSet
from mlic_fast.training import load_recipe, train

NAMES = ["a", "b", "c", "d"]


def labelled(targets, first=0, **more):
    paths = [f"{i}.jpg" for i in range(first, first + len(targets))]
    return LabelSet.from_targets(paths, targets, NAMES[: targets.shape[1]], **more)


def noise(images, seed=0, width=256):
    """Labels on 30% of the images, and features that say nothing of them."""
    random = torch.Generator().manual_seed(seed)
    targets = torch.rand(images, 4, generator=random) < 0.3
    return labelled(targets), torch.randn(images, width, generator=random)


def learnable(images, seed=0, rates=(0.4, 0.3, 0.3, 0.2), strength=2.5):
    """Each label moves one of 32 features by ``strength`` standard deviations."""
    random = torch.Generator().manual_seed(seed)
    targets = torch.rand(images, len(rates), generator=random) < torch.tensor(rates)
    features = torch.randn(images, 32, generator=random)
    features[:, : len(rates)] += strength * targets
    return labelled(targets), features


def on_features(data, features, folder, **settings):
    """The default run, in fewer steps."""
    return train(data, folder, load_recipe(**{"epochs": 8, **settings}), features=features)


def stop_at(title):
    """A progress bar that presses Ctrl-C at the second item of that bar."""

    def track(items, description, total):
        for position, item in enumerate(items):
            if description.startswith(title) and position == 1:
                signal.raise_signal(signal.SIGINT)
            yield item

    return track
