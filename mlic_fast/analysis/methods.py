"""Which runs are seeds of one method, and each method's mean and deviation."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlic_fast.inference import Run
from mlic_fast.runs import training_images
from mlic_fast.runs.folder import read_description

_PARTS = ("train", "validation", "test")


class Method(NamedTuple):
    """``runs`` are places in the list that was compared."""

    name: str
    runs: list[int]

    def summary(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Of the figures in each run's row. The deviation is the sample's, and NaN for one run."""
        own = [rows[run] for run in self.runs]
        keys = [key for key in own[0] if key not in ("run", "model", "thresholds")]
        values = np.array([[row[key] for key in keys] for row in own], float)
        spreads = values.std(0, ddof=1).tolist() if len(own) > 1 else [math.nan] * len(keys)
        return {
            "method": self.name,
            "model": own[0]["model"],
            "runs": [row["run"] for row in own],
            "mean": dict(zip(keys, values.mean(0).tolist(), strict=True)),
            "deviation": dict(zip(keys, spreads, strict=True)),
        }


def methods_of(runs: Sequence[Run]) -> list[Method]:
    """Runs belong together if they have the same settings and data, and each its own seed."""
    groups: list[list[int]] = []

    def fits(run: Run, group: list[int]) -> bool:
        is_new = all(run.recipe["seed"] != runs[place].recipe["seed"] for place in group)
        return is_new and _without_seed(run) == _without_seed(runs[group[0]])

    for place, run in enumerate(runs):
        if (found := next((group for group in groups if fits(run, group)), None)) is None:
            groups.append(found := [])
        found.append(place)
    folders = [str(run.folder) for run in runs]
    return [Method(_name(folders, group), group) for group in groups]


def check_same_features(runs: Sequence[Run]) -> None:
    """Refuse runs that seem to have learned one set from features of two kinds.

    Those have the same labels and as many images, and yet no row of features in common.
    """
    first: dict[Any, Run] = {}
    for run in runs:
        images = sum(run.summary.get(f"{part}_images", 0) for part in _PARTS)
        other = first.setdefault((images, *run.labels), run)
        if training_images.share_no_row(other.folder, run.folder):
            raise ValueError(
                f"{other.folder} and {run.folder} were trained on different features. Give "
                "--features once for each run, in their order, even if one file fits several"
            )


def _without_seed(run: Run) -> Any:
    stored, recipe = read_description(run.folder), run.recipe | {"seed": None}
    digests, inputs = dict(stored.get("digests", {})), run.summary.get("inputs")
    if inputs:  # it stands for the sets, which the seed may have cut
        digests = {k: v for k, v in digests.items() if not k.endswith((" set", " features"))}
        recipe["epochs"] = stored["choices"].get("epochs")  # a smaller part may get more
    return recipe, digests, inputs, run.labels, stored.get("own")


def _name(folders: list[str], own: list[int]) -> str:
    """The folders' shared beginning and end around a star, if only they fit. Else a list."""
    names = [folders[place] for place in own]
    start = os.path.commonprefix(names)  # noqa: RUF071 (a part of a name is wanted)
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
    fitting = sum(folder.startswith(start) and folder.endswith(end) for folder in folders)
    return f"{start}*{end}" if fitting == len(names) > 1 and start + end else ", ".join(names)
