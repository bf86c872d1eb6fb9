"""The part of a stored run that says how logits become probabilities and decisions.

A label is predicted when its logit is above its cut. A threshold is that cut as a probability,
which float32 rounds near 0 and 1, so it is only what people see and edit.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mlic_fast.data.names import listing, name_key
from mlic_fast.metrics.calibration import read_calibration
from mlic_fast.metrics.decisions import LEAST_PROBABILITY, as_cuts, as_thresholds

EARLIER = {"thresholds": "before", "threshold_logits": "before_logit"}
"""The keys under which a label's stored goal keeps what training left."""
_FAR = 1000.0  # JSON has no infinity. A threshold of 0 or 1 is read without its logit.


class Probabilities(nn.Module):
    """A sigmoid whose result is above a label's threshold just when the logit is above its cut.

    Where rounding leaves a probability on the wrong side, it moves to the nearest on the right one.
    """

    cuts: Tensor
    thresholds: Tensor
    above: Tensor

    def __init__(self, cuts: Tensor) -> None:
        super().__init__()
        thresholds = as_thresholds(cuts)
        above = thresholds.nextafter(torch.ones(())).clamp(min=LEAST_PROBABILITY)
        for name, values in {"cuts": cuts, "thresholds": thresholds, "above": above}.items():
            self.register_buffer(name, values.float())

    def forward(self, logits: Tensor, labels: Tensor | None = None) -> Tensor:
        """For ``logits`` [..., C], or for [n] of them with the index of each one's label."""
        cuts, thresholds, above = (
            each if labels is None else each[labels]
            for each in (self.cuts, self.thresholds, self.above)
        )
        # On a CPU, the last bit of torch's own sigmoid depends on a value's place in the batch.
        plain = (1 + (-logits).exp()).reciprocal()
        return torch.where(logits > cuts, plain.maximum(above), plain.minimum(thresholds))


def wanted_labels(labels: list[str], only: Iterable[str] | None, exclude: Iterable[str]) -> Tensor:
    """[C] bool. A name counts in any spelling, and one that the run lacks is refused."""

    def among(names: Iterable[str], flag: str) -> Tensor:
        given = {name_key(name): name for name in ([names] if isinstance(names, str) else names)}
        own = list(map(name_key, labels)) if given else [""] * len(labels)
        if unknown := [given[key] for key in sorted(given.keys() - own)]:
            raise ValueError(
                f"{flag}: the run has no label {listing(unknown)}, only {listing(labels, 20)}. "
                "For several labels, repeat the flag"
            )
        return torch.tensor([key in given for key in own])

    kept = ~among(exclude, "--exclude")
    return kept if only is None else kept & among(only, "--only")


def stored_cuts(cuts: Tensor) -> dict[str, list[float]]:
    """The keys of a run's description for these cuts [C], in the logits of the model itself."""
    logits = cuts.double().nan_to_num(torch.nan, _FAR, -_FAR)
    return {"thresholds": as_thresholds(cuts).tolist(), "threshold_logits": logits.tolist()}


def read_cuts(description: Mapping[str, Any]) -> Tensor:
    """The reverse of `stored_cuts`. A threshold that was edited, or has no logit, gives its own."""
    own = as_cuts(thresholds := description["thresholds"], len(thresholds))
    if (stored := description.get("threshold_logits")) is None:
        return own
    logits = torch.tensor(stored, dtype=torch.float64)
    if logits.shape != own.shape:
        raise ValueError("its threshold_logits need a number for each threshold")
    written, expected = as_thresholds(own), as_thresholds(logits)
    agree = own.isfinite() & (written.nextafter(expected) == expected)
    return logits.where(agree, own)


def stored_decisions(description: Mapping[str, Any]) -> dict[str, Any]:
    """These fields of a `Run`.

    Cuts are stored for the model's own logits, so calibrating changes no decision.
    """
    cuts, calibration = read_cuts(description), None
    if stored := description.get("calibration"):
        calibration = read_calibration(stored, len(cuts))
        cuts = calibration(cuts)
    goals = dict(description.get("threshold_goals", {}))
    return {
        "thresholds": as_thresholds(cuts),
        "_cuts": cuts,
        "thresholds_tuned": description["thresholds_tuned"] or bool(goals),
        "calibration": calibration,
        "threshold_goals": {
            label: {key: value for key, value in dict(goal).items() if key not in EARLIER.values()}
            for label, goal in goals.items()
        },
    }
