"""One arm and seed through the package's own trainer, scored on the test set."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from filelock import FileLock
from torch import Tensor, nn

import mlic_fast as mf
from benchmarks.papers import features
from benchmarks.papers.arms import FIRST_STAGE, Arm
from benchmarks.papers.sets import Sets
from mlic_fast._files import staged
from mlic_fast.training import Recipe, load_recipe
from mlic_fast.training.loop import Diverged

_TOP = {"CP": "P@5 by label", "CR": "R@5 by label", "CF1": "F1@5", "OF1": "OF1@5", "N+": "N+"}
_NEIGHBOURS = 5


def recipe_of(arm: Arm, seed: int, *, full: bool) -> Recipe:
    """A baseline takes the training settings of the paper's model, and its pooling."""
    paper = load_recipe("paper", model=arm.paper)
    model = arm.model if arm.model in mf.list_models() else "linear"
    options = {**paper.options, **({} if full else arm.budget.options)}
    settings = paper.as_dict() | {"model": model, "seed": seed, "test_fraction": 0.0}
    settings["options"] = {k: v for k, v in options.items() if k in mf.models.model_options(model)}
    if arm.paper != "mlcnn_if":  # that paper alone holds images out
        settings["val_fraction"] = 0.0
    settings |= {} if full else arm.budget.settings
    for key, value in arm.changes.items():
        if key != "vectors":
            (settings if key in settings else settings["options"])[key] = value
    return Recipe(**settings)


def rival(name: str, labels: int) -> nn.Module:
    """AlexNet or VGG16 for 96 px, untrained. AlexNet's size then fits the paper's ratio."""
    network = torchvision.models.get_model(name, num_classes=labels)
    network.avgpool = nn.Identity()
    width = network.features(torch.zeros(1, 3, 96, 96)).numel()
    first = next(i for i, layer in enumerate(network.classifier) if isinstance(layer, nn.Linear))
    network.classifier[first] = nn.Linear(width, 4096)
    return network


@dataclass(frozen=True)
class Runner:
    """With ``full``, runs take the papers' own settings."""

    sets: Sets
    full: bool = False

    def measure(self, arm: Arm, seed: int) -> dict[str, Any]:
        """The row of results, which is of the model's own logits at a threshold of 0.5."""
        test, given = self.sets.pair(arm.data)[1], self._features(arm, seed)
        try:
            run = self._trained(arm, seed, given)
        except Diverged:  # that is a result: it is scored as guessing is
            figures = _figures(torch.zeros(test.targets.shape), test.targets)
            return arm.key(self.full) | {"seed": seed} | figures | {"seconds": 0, "stalled": True}
        run.calibration = None
        row: dict[str, Any] = {"seconds": run.summary["seconds"]}
        row["stalled"] = any("has stalled" in note for note in run.summary["notes"])
        if arm.paper == "ml_m_gat":  # the last epoch, as the test set must not choose one
            figures = {key: run.history[-1][key] for key in ("mAP", "CF1", "OF1")}
            row["mAP by epoch"] = [round(record["mAP"], 3) for record in run.history]
        elif arm.paper == "ml_gcn" and given is None:
            vectors = run.embed(test.paths)
            figures = _figures(run.logits(features=vectors), test.targets)
            figures["retrieval"] = retrieval(vectors, test.targets)
        else:
            paths, rows = (test.paths, None) if given is None else (None, given[1])
            logits = run.logits(paths, features=rows, feature_cache=self._cache(arm, seed, given))
            figures = _figures(logits, test.targets)
        if arm != FIRST_STAGE:
            shutil.rmtree(run.folder)
        rounded = {key: round(value, 5) for key, value in figures.items()}
        return arm.key(self.full) | {"seed": seed} | rounded | row

    def files(self, arm: Arm) -> list[Path]:
        """Those of the data folder that it reads."""
        return [file for file in (self.sets.source(arm.data), self._vectors(arm)) if file]

    def _trained(self, arm: Arm, seed: int, given: Any) -> mf.inference.Run:
        """A run that was stopped goes on from its checkpoint, and a finished one is opened."""
        (train, test), more = self.sets.pair(arm.data), {}
        name = re.sub(r"[^\w.=]+", "-", f"{arm.title(self.full)} {seed}")
        if arm.model not in mf.list_models():
            torch.manual_seed(seed)
            more["model"] = rival(arm.model, len(train.names))
        if arm.paper == "ml_m_gat":
            more |= {"validation": test, "validation_features": given and given[1]}
        with FileLock(self.sets.work / f"{name}.lock"):
            return mf.training.train(
                train,
                self.sets.work / "runs" / name,
                recipe_of(arm, seed, full=self.full),
                features=given and given[0],
                feature_cache=self._cache(arm, seed, given),
                embeddings=self._vectors(arm),
                resume=True,
                **more,
            )

    def _cache(self, arm: Arm, seed: int, given: Any) -> Path | None:
        frozen = recipe_of(arm, seed, full=self.full).freeze_backbone
        return self.sets.work / "cache" if frozen and given is None else None

    def _vectors(self, arm: Arm) -> Path | None:
        kind = arm.changes.get("vectors", "glove")
        reads = arm.model in ("ml_gcn", "ml_m_gat") and not arm.changes.get("one_hot")
        return self.sets.vectors(arm.data, kind) if reads and kind != "random" else None

    def _features(self, arm: Arm, seed: int) -> tuple[np.ndarray, np.ndarray] | None:
        if self.full or not arm.budget.features:
            return None
        if arm.budget.features in features.KINDS:
            return features.frozen(self.sets, arm.data, arm.budget.features)
        file, pair = self.sets.work / f"first stage {seed}.npz", self.sets.pair(arm.data)
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                run = self._trained(FIRST_STAGE, seed, None)
                with staged(file.parent) as staging:
                    np.savez(staging / file.name, *(run.embed(part.paths).numpy() for part in pair))
        train, test = np.load(file).values()
        return train, test


def _figures(logits: Tensor, targets: Tensor) -> dict[str, float]:
    plain = mf.metrics.evaluate(logits, targets, probabilities=False)
    top = mf.metrics.evaluate(logits, targets, threshold=None, top_k=5, probabilities=False)
    figures = {key: plain[key] for key in ("mAP", "CF1", "OF1", "accuracy")}
    return figures | {name: top[key] for key, name in _TOP.items()}


def retrieval(vectors: Tensor, targets: Tensor) -> float:
    """The labels that an image shares with each of its nearest others, as a share of all theirs."""
    unit, labels, shares = F.normalize(vectors), targets == 1, []
    for rows in torch.arange(len(unit)).split(1024):
        cosines = (unit[rows] @ unit.T).scatter(1, rows[:, None], -2)
        own, others = labels[rows, None], labels[cosines.topk(_NEIGHBOURS).indices]
        shares.append((own & others).sum(2) / (own | others).sum(2).clamp(min=1))
    return torch.cat(shares).mean().item()
