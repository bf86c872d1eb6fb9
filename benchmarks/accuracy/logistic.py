"""The peer on small sets: scikit-learn's logistic regression on a backbone's pooled features."""

from pathlib import Path

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

import mlic_fast as mf
from mlic_fast.data import LabelSet
from mlic_fast.inference.engines.in_torch import TorchExtractor
from mlic_fast.inference.scoring import preprocessing_for
from mlic_fast.inference.store import Store
from mlic_fast.models.backbones import data_config
from mlic_fast.training import Recipe

STRENGTHS = (0.001, 0.01, 0.1, 1.0)


class Pooled(nn.Module):
    """A vision transformer's class token, and then its mean patch."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.network = timm.create_model(recipe.backbone, recipe.pretrained, dynamic_img_size=True)
        self.data_config = data_config(self.network) | {"image_size": recipe.image_size}

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.network.forward_features(images)
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)


def best_logits(train: LabelSet, scored: LabelSet, recipe: Recipe, cache: Path) -> Tensor:
    """The best of the class token, the mean patch and both, each at every strength.

    The choice is made on the scored images themselves, which favours this peer.
    """
    model = mf.create_model("linear", 1, backbone=Pooled(recipe))
    steps = preprocessing_for(model, recipe.image_size)
    extractor = TorchExtractor(
        model=model, head=model.head, preprocessing=steps, cache=Store(cache)
    )
    seen, unseen = (extractor.features(data.paths).numpy() for data in (train, scored))
    half = seen.shape[1] // 2
    trials = (
        _logits(seen[:, part], train.targets.numpy(), unseen[:, part], strength)
        for part in (slice(half), slice(half, None), slice(None))
        for strength in STRENGTHS
    )
    return max(trials, key=lambda logits: mf.metrics.evaluate(logits, scored.targets)["mAP"])


def _logits(seen: np.ndarray, targets: np.ndarray, unseen: np.ndarray, strength: float) -> Tensor:
    scaler = StandardScaler().fit(seen)
    seen, unseen = scaler.transform(seen), scaler.transform(unseen)
    logits = np.full((len(unseen), targets.shape[1]), -10.0, np.float32)
    for label in np.flatnonzero((targets == 1).any(0)):
        known = targets[:, label] != mf.UNKNOWN
        fitted = LogisticRegression(C=strength, max_iter=500).fit(
            seen[known], targets[known, label]
        )
        logits[:, label] = fitted.decision_function(unseen)
    return torch.from_numpy(logits)
