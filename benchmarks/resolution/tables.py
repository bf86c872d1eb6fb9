"""Its tables in docs/results.md, from the recorded runs."""

from pathlib import Path
from typing import Any

from benchmarks.accuracy.tables import read_rows
from benchmarks.publish import ROOT, table, write

RESULTS = Path(__file__).with_name("results.jsonl")
PLOT = ROOT / "docs/resolution.png"


def settings() -> list[dict[str, Any]]:
    """Each with both its accuracy and its speed."""
    found: dict[tuple[str, int], dict[str, Any]] = {}
    for row in read_rows(RESULTS):
        found.setdefault((row["backbone"], row["size"]), {}).update(row)
    whole = (row for row in found.values() if row.keys() >= {"mAP", "rate"})
    return sorted(whole, key=lambda row: (row["backbone"] != "DINOv2-S", row["size"]))


def blocks() -> dict[str, str]:
    header = ["Backbone", "`--image-size`", "mAP shown", "mAP on `test`", "Images a second"]
    cells = [
        [r["backbone"], str(r["size"]), f"{r['held_out']:.1f}", f"{r['mAP']:.2f}", str(r["rate"])]
        for r in settings()
    ]
    return {"resolution": table(header, cells)}


def plot() -> None:
    from matplotlib.figure import Figure

    figure, rows = Figure((6, 3.4), dpi=130, layout="constrained"), settings()
    axes = figure.subplots()
    for name in dict.fromkeys(row["backbone"] for row in rows):
        own = [row for row in rows if row["backbone"] == name]
        axes.plot([r["rate"] for r in own], [r["mAP"] for r in own], "o-", label=name)
        for row in own:
            place = row["rate"], row["mAP"]
            axes.annotate(f"{row['size']} px", place, (5, 5), textcoords="offset points", size=9)
    axes.set(xscale="log", xlabel="Images a second, on two cores", ylabel="mAP on VOC 2007 test")
    axes.set_xticks(ticks := [5, 10, 20, 50, 100], map(str, ticks))
    axes.minorticks_off()
    axes.margins(0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(PLOT)


def publish() -> None:
    plot()
    write(blocks())
