"""The report's charts of training and of precision. None of them holds a user's text."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from torch import Tensor

_STYLE: Any = {
    "svg.fonttype": "none",  # the browser draws the text
    "svg.hashsalt": "mlic-fast",  # the same run gives the same bytes
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8b949e",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "grid.color": "#e8ebee",
    "legend.frameon": False,
}
_COLOURS = "#1f63b5", "#d9730d"
_PANELS = {
    "Loss": {"loss": "training", "val_loss": "validation"},
    "Validation score": {"mAP": "mAP", "OF1": "OF1 at 0.5"},
}


def charts(
    history: Sequence[Mapping[str, Any]], kept_epoch: int | None, precisions: np.ndarray
) -> dict[str, str]:
    """SVG data URIs by title: the curves that ``history`` has, and a histogram of the APs [C]."""
    drawn = {}
    with matplotlib.style.context(["default", _STYLE]):
        for title, series in _PANELS.items():
            logged = {
                name: np.array([row.get(key) for row in history], float)
                for key, name in series.items()
                if any(row.get(key) is not None for row in history)
            }
            if logged:
                axes = _axes(title, "epoch")
                _plot_epochs(axes, [row["epoch"] for row in history], logged, kept_epoch)
                drawn[title] = _data_uri(axes)
        if (scored := precisions[~np.isnan(precisions)]).size:
            title = "Labels by average precision"
            axes = _axes(title, "AP")
            axes.hist(scored, bins=20, range=(0, 1), color=_COLOURS[0], rwidth=0.9)
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            drawn[title] = _data_uri(axes)
    return drawn


def reliability_chart(curves: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """As `charts`, for what ``metrics.calibration.reliability`` gives. It may be empty."""
    if not curves:
        return {}
    title = "Reliability"
    with matplotlib.style.context(["default", _STYLE]):
        axes = _axes(title, "predicted probability")
        axes.set_ylabel("share that is present")
        axes.plot([0, 1], [0, 1], color="#57606a", linestyle=":", linewidth=1, label="ideal")
        for (name, curve), colour in zip(
            curves.items(), _COLOURS[len(curves) - 1 :: -1], strict=True
        ):
            points = curve["probability"], curve["observed"]
            axes.plot(*points, label=name, color=colour, marker="o", markersize=3)
        axes.legend()
        return {title: _data_uri(axes)}


def precision_recall_path(precision: Tensor, recall: Tensor, steps: int) -> str:
    """A label's curve as an SVG path of at most ``steps`` steps, in a box of 100 × 100.

    Each precision holds from the recall before it, so the area under the path is the AP.
    """
    middles = (np.arange(steps) + 0.5) / steps
    depths = np.rint(100 - 100 * precision.numpy()[recall.numpy().searchsorted(middles)])
    turns = np.flatnonzero(depths[1:] != depths[:-1]) + 1
    corners = "".join(f"H{100 * turn // steps}V{depths[turn]:.0f}" for turn in turns)
    return f"M0 {depths[0]:.0f}{corners}H100"


def _axes(title: str, x_label: str) -> Axes:
    return Figure(figsize=(3.2, 2.5)).add_axes((0.17, 0.18, 0.8, 0.71), title=title, xlabel=x_label)


def _plot_epochs(
    axes: Axes, epochs: list[int], series: Mapping[str, np.ndarray], kept_epoch: int | None
) -> None:
    marker = "o" if len(epochs) <= 30 else ""
    for (name, values), colour in zip(series.items(), _COLOURS, strict=False):
        axes.plot(epochs, values, label=name, color=colour, marker=marker, markersize=3)
    if kept_epoch is not None:
        axes.axvline(kept_epoch, label="kept", color="#57606a", linestyle=":", linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.legend()


def _data_uri(axes: Axes) -> str:
    buffer = io.BytesIO()
    axes.figure.canvas.print_figure(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
