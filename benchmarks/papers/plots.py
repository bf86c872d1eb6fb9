"""Each paper's curves."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.papers.claims import Curve
from benchmarks.papers.tables import Results

_AXES = {"tau": "τ", "hidden": "GCN layers", "reduction_dim": "d"}


def plot(results: Results, paper: str, file: Path) -> None:
    """A panel for each curve that has all its runs. Without one, nothing is written."""
    done, by_epoch = results.curves(paper), results.by_epoch(paper)
    if not (count := len(done) + len(by_epoch)):
        return
    lines = 1 + (count > 3)
    figure = Figure((3.1 * -(-count // lines), 2.6 * lines), dpi=110, layout="constrained")
    panels = iter(figure.subplots(lines, -(-count // lines), squeeze=False).T.flat)
    for curve, axes in zip(done, panels, strict=False):
        _draw_curve(axes, results, curve)
    for (title, arms), axes in zip(by_epoch.items(), panels, strict=False):
        for arm in arms:
            means = 100 * np.mean([row["mAP by epoch"] for row in results.of(arm)], 0)
            axes.plot(1 + np.arange(len(means)), means, label=arm.name)
        axes.set(title=title, xlabel="Epoch", ylabel="mAP")
        axes.legend(frameon=False, fontsize=7)
    for axes in panels:
        axes.remove()
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file)


def _draw_curve(axes: Any, results: Results, curve: Curve) -> None:
    scores = [results.scores(arm, curve.metric) for arm in curve.at(*curve.values)]
    places = [len(value) + 1 if isinstance(value, list) else value for value in curve.values]
    means, spreads = ([*map(f, scores)] for f in (statistics.mean, statistics.stdev))
    axes.errorbar(places, means, spreads, fmt="o-", markersize=4, capsize=2)
    for place, mean in zip(places, means, strict=True):
        axes.annotate(
            f"{mean:.1f}", (place, mean), (0, 6), textcoords="offset points", size=7, ha="center"
        )
    name = _AXES.get(curve.option, curve.option.replace("_", " "))
    axes.set(title=curve.arm.data, xlabel=name, ylabel=curve.metric, xticks=places)
    axes.margins(0.1, 0.2)
