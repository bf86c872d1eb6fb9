"""Its tables in docs/results.md, from the recorded runs."""

from pathlib import Path
from statistics import mean, stdev
from typing import Any

from benchmarks.accuracy.tables import METRICS
from benchmarks.publish import described, table, write
from benchmarks.recording import read_rows

RESULTS = Path(__file__).with_name("results.jsonl")

_STARTS = {
    "names": "The names",
    "one name": "Each name alone",
    "meaningless": "`label_1`, `label_2` and so on",
    "nothing": "Nothing, on the same backbone",
}


def _cell(rows: list[dict[str, Any]], key: str) -> str:
    values = [100 * row[key] for row in rows]
    return f"{mean(values):.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")


def _timed(row: dict[str, Any]) -> list[str]:
    seconds, theirs = row["seconds"], row["peer_seconds"]
    times = f"{seconds:.1f}", f"{theirs:.1f}", f"{theirs / seconds:.1f}×"
    scores = (f"{row[key]:.1f}" for key in ("mAP", "peer_mAP"))
    return [described(row["machine"]), f"{row['timed']:,}", *times, *scores]


def blocks() -> dict[str, str]:
    rows, cases = read_rows(RESULTS), dict[tuple[str, str, str], list[dict[str, Any]]]()
    for row in rows:
        if "start" in row:
            cases.setdefault((row["set"], _STARTS[row["start"]], f"{row['images']}"), []).append(
                row
            )
    lines = [[*case, *(_cell(own, key) for key in METRICS)] for case, own in cases.items()]
    speed = ["Processor", "Images", "Seconds", "The script's", "Speed-up", "mAP", "The script's"]
    return {
        "names": table(["Set", "Starting from", "Labelled pictures", *METRICS], lines),
        "names_speed": table(speed, [_timed(row) for row in rows if "timed" in row]),
    }


def publish() -> None:
    write(blocks())
