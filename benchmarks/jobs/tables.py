"""The tables of the README and the manual that come from benchmarks/jobs/results.jsonl."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.publish import processor, table, threads, write
from benchmarks.recording import read_rows

RESULTS = Path(__file__).with_name("results.jsonl")
STEPS = {
    "decoding": "Decoding a JPEG",
    "resizing": "Resizing",
    "embedding": "Patch embedding",
    "norms": "LayerNorm and rounding",
    "qkv": "Queries, keys and values",
    "attention": "Attention",
    "projection": "Projection and residual",
    "expanding": "First MLP product, GELU and rounding",
    "contracting": "Second MLP product and residual",
    "head": "The head",
}
WORDS = {
    "yolo": "YOLO",
    "folders": "A folder for each label",
    "txt": "Text sidecars",
    "xmp": "XMP sidecars",
    "json_lines": "JSON Lines",
    "json_records": "JSON records",
    "parquet": "Parquet",
    "label_studio": "Label Studio",
    "cvat": "CVAT",
    "roboflow": "Roboflow's tables",
}


def rows_with(key: str) -> list[dict[str, Any]]:
    return [row for row in read_rows(RESULTS) if key in row]


def _job(row: dict[str, Any]) -> list[str]:
    speed_up, lost = row["peer_seconds"] / row["seconds"], round(row["float_mAP"] - row["mAP"], 2)
    seconds = (f"{row[key]:.1f}" for key in ("seconds", "peer_seconds"))
    return [f"{row['images']:,}", *seconds, f"{speed_up:.2f}×", f"{lost:.2f}"]


def _default(row: dict[str, Any]) -> list[str]:
    seconds = (f"{row[key]:.1f}" for key in ("seconds", "peer_seconds"))
    return [f"{row['images']:,}", *seconds, f"{row['peer_seconds'] / row['seconds']:.1f}×"]


def _quantisers(row: dict[str, Any]) -> list[str]:
    exact, theirs = row["float32"]["mAP"], max(row[key]["mAP"] for key in ("MinMax", "Percentile"))
    return [f"{each:.2f}" for each in (exact, exact - row["ours"]["mAP"], exact - theirs)]


def _steps() -> str:
    def cell(row: dict[str, Any], names: list[str]) -> str:
        took, floor = (sum(row[key].get(name, 0) for name in names) for key in ("ms", "floors"))
        return f"{took:.1f}" + (f" ({floor:.1f})" if floor else "")

    rows = rows_with("variant")
    parts = [(text, [name]) for name, text in STEPS.items()] + [("All", list(STEPS))]
    lines = [[text, *(cell(row, names) for row in rows)] for text, names in parts]
    several = len({processor(row["machine"]) for row in rows}) > 1
    names = (f"`{r['variant']}`" + f" on {processor(r['machine'])}" * several for r in rows)
    return table(["Step", *names], lines)


def _closeness(row: dict[str, Any]) -> list[str]:
    (ours, exact), (median, worst) = row["mAP"], row["moved"]
    changes = f"{ours - exact:+.2f}", f"{row['changed']:.1%}", f"{median:.3f}", f"{worst:.2f}"
    return [f"{row['images']:,}", *changes]


def _library(row: dict[str, Any]) -> list[str]:
    return [f"{row['new']:,}", f"{row['first']:.0f}", f"{row['second']:.1f}", f"{row['peak_mb']:,}"]


def _described(row: dict[str, Any]) -> str:
    facts = row["machine"]
    has = (f"{'' if facts[key] else 'no '}{key}" for key in ("VNNI", "bfloat16"))
    return (
        f"- **{processor(facts)}**: {threads(facts)}, "
        f"{', '.join(has)}, torch {facts['torch']}, ONNX Runtime {facts['onnxruntime']}."
    )


def _timed(
    key: str,
    header: list[str],
    cells: Callable[[dict[str, Any]], list[str]],
) -> str:
    """A line for each row with ``key``, with its processor."""

    def name(row: dict[str, Any]) -> str:
        return f"{row[key]:,}" if isinstance(row[key], int) else WORDS.get(row[key], row[key])

    rows = rows_with(key)
    names = dict.fromkeys(map(name, rows))
    lines = [[n, processor(r["machine"]), *cells(r)] for n in names for r in rows if name(r) == n]
    if not lines:
        return "This has not been measured yet."
    return table([header[0], "Processor", *header[1:]], lines)


def blocks() -> dict[str, str]:
    job = ["Job", "Images", "Seconds", "The script's", "Speed-up", "mAP lost"]
    library = ["Pictures", "New to the cache", "First run, s", "Second run, s", "Peak MB"]
    quantisers = ["Backbone", "mAP in float32", "Ours loses", "Its own loses"]
    closeness = ["Shortcut", "Images", "Change in mAP", "Other tags", "Median move", "Worst move"]
    timed = [row for row in read_rows(RESULTS) if "trained_on" not in row]
    return {
        "processors": "\n".join(dict.fromkeys(map(_described, timed))),
        "jobs": _timed("job", job, _job),
        "default_jobs": _timed("default", ["Command", *job[1:-1]], _default),
        "steps": _steps(),
        "closeness": _timed("shortcut", closeness, _closeness),
        "alone": _timed("alone", ["Engine", "Images a second"], lambda r: [f"{r['rate']:.0f}"]),
        "quantisers": _timed("quantisers", quantisers, _quantisers),
        "library": _timed("library", library, _library),
        "forms": _timed(
            "form",
            ["Form", "50,000 images", "500,000"],
            lambda row: [f"{took:.1f}" for took in row["seconds"].values()],
        ),
        "more_labels": table(
            ["Trained on", "mAP of the 15", "Of the 5"],
            [
                [r["trained_on"], *(f"{r[key]:.2f}" if r[key] else "" for key in ("old", "added"))]
                for r in rows_with("trained_on")
            ],
        ),
    }


def publish() -> None:
    write(blocks())
