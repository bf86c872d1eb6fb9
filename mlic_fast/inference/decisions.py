"""The part of a stored run that says how logits become probabilities and decisions."""

from collections.abc import Mapping
from typing import Any

import torch

from mlic_fast.metrics.calibration import read_calibration


def stored_decisions(description: Mapping[str, Any]) -> dict[str, Any]:
    """These fields of a `Run`.

    Thresholds are stored for the model's own probabilities, so calibrating changes no decision.
    """
    thresholds, calibration = torch.tensor(description["thresholds"], dtype=torch.float64), None
    if stored := description.get("calibration"):
        calibration = read_calibration(stored, len(thresholds))
        thresholds = calibration(thresholds.logit()).sigmoid()
    goals = dict(description.get("threshold_goals", {}))
    return {
        "thresholds": thresholds.float(),
        "thresholds_tuned": description["thresholds_tuned"] or bool(goals),
        "calibration": calibration,
        "threshold_goals": {
            label: {key: value for key, value in dict(goal).items() if key != "before"}
            for label, goal in goals.items()
        },
    }
