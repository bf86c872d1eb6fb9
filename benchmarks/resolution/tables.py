"""Its tables in docs/results.md, from the recorded runs."""

from pathlib import Path

from benchmarks.publish import ROOT, processor, table, write
from benchmarks.recording import read_rows

RESULTS = Path(__file__).with_name("results.jsonl")
PLOT = ROOT / "docs/resolution.png"


def blocks() -> dict[str, str]:
    header = ["Backbone", "`--image-size`", "mAP", "Images a second", "Processor"]
    cells = [
        [
            r["backbone"],
            str(r["size"]),
            f"{r['mAP']:.1f}",
            f"{r['rate']:.0f}",
            processor(r["machine"]),
        ]
        for r in read_rows(RESULTS)
    ]
    return {"resolution": table(header, cells)}


def plot() -> None:
    from matplotlib.figure import Figure

    figure, rows = Figure((6, 3.4), dpi=130, layout="constrained"), read_rows(RESULTS)
    axes = figure.subplots()
    for name in dict.fromkeys(row["backbone"] for row in rows):
        own = [row for row in rows if row["backbone"] == name]
        label = name if len(own) > 1 else f"{name}, {own[0]['size']} px"
        axes.plot([r["rate"] for r in own], [r["mAP"] for r in own], "o-", label=label)
        for row in own if len(own) > 1 else []:
            place = row["rate"], row["mAP"]
            axes.annotate(f"{row['size']} px", place, (5, 5), textcoords="offset points", size=9)
    axes.set(xscale="log", xlabel="Images a second, on two cores", ylabel="mAP on VOC 2007 test")
    axes.set_xticks(ticks := [10, 20, 50, 100, 200], map(str, ticks))
    axes.minorticks_off()
    axes.margins(0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)
    figure.savefig(PLOT)


def publish() -> None:
    plot()
    write(blocks())
