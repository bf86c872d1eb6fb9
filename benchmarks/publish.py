"""Writes the tables and the plot of docs/benchmarks.md, and the README's, from the results."""

import json
import re
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.timing import OURS

ROOT = Path(__file__).resolve().parent.parent
Row = dict[str, Any]
HEADLINES = (
    "512 × 30,000",
    "9,605 nodes",
    "9,605 labels, dense",
    "32 × 512",
    "9,605 labels, batch",
)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def peers(values: dict[str, float]) -> dict[str, float]:
    return {name: v for name, v in values.items() if not name.startswith((OURS, "floor"))}


def race(row: Row) -> list[str]:
    name, ms = min(peers(row["ms"]).items(), key=lambda item: item[1])
    ours, speedup = figure(row["ms"][OURS]), f"{row['speedup']:.2f}×"
    return [row["op"], row["shape"], ours, name, figure(ms), speedup]


def verdict(row: Row) -> list[str]:
    """The second run's speed-up, and the target, which is met only if both runs reach it."""
    if not row["target"]:
        return ["", ""]
    missed = sum(speedup < row["target"] for speedup in (row["speedup"], row["again"]))
    remark = ("", ", **missed in one run**", ", **missed**")[missed]
    return [f"{row['again']:.2f}×", f"{row['target']:g}×{remark}"]


def over_floor(row: Row) -> str:
    floors = [ms for name, ms in row["ms"].items() if name.startswith("floor")]
    return f"{row['ms'][OURS] / max(floors):.1f}×" if floors else ""


def memory(row: Row) -> list[str]:
    held = peers(row["peak_mb"])
    ends = (min(held, key=held.__getitem__), max(held, key=held.__getitem__))
    ours = figure(row["peak_mb"][OURS])
    return [row["op"], row["shape"], ours, *(f"{figure(held[name])} ({name})" for name in ends)]


def throughput(row: Row) -> list[str]:
    ((name, ms),) = peers(row["ms"]).items()
    ours, theirs = (figure(1000 * row["images"] / time) for time in (row["ms"][OURS], ms))
    return [row["shape"], ours, name, theirs, f"{row['speedup']:.2f}×", *verdict(row)]


def reading(small: Row, large: Row) -> list[str]:
    seconds = (f"{row['cpu_seconds']:.1f} s" for row in (small, large))
    return [small["shape"], *seconds, *(figure(large[key]) for key in ("peak_mb", "imports_mb"))]


def loading(row: Row) -> list[str]:
    rates, sizes = row["images_per_cpu_second"].values(), row["batch_bytes"].values()
    megabytes = " against ".join(figure(size / 1e6) for size in sizes)
    return [row["shape"], *map(figure, rates), f"{row['speedup']:.2f}×", *verdict(row), megabytes]


def described(facts: dict[str, Any]) -> str:
    threads = f"{facts['threads']} thread{'s' * (facts['threads'] > 1)}"
    return (
        f"{facts['device']}, {threads}, {facts['cpu_kernels']} kernels, "
        f"torch {facts['torch']}, {facts['date']}"
    )


def mark_merged(rows: list[Row]) -> tuple[list[Row], str]:
    """The rows, with a mark on each that another run gave, and the text that explains the marks."""
    commands: dict[str, dict[str, None]] = {}
    marked = []
    for row in rows:
        if "machine" in row:
            where = described(row["machine"])
            commands.setdefault(where, {})[row["machine"]["command"]] = None
            mark = "†" * (1 + list(commands).index(where))
            row = row | {key: f"{row[key]} {mark}" for key in ("shape", "series") if key in row}
        marked.append(row)
    notes = (
        f"\n\nFigures marked {'†' * count} come from separate runs: {where}.\n"
        "Their times cannot be compared with the others.\n\n```sh\n" + "\n".join(lines) + "\n```"
        for count, (where, lines) in enumerate(commands.items(), 1)
    )
    return marked, "".join(notes)


def machine(facts: dict[str, Any], floor: list[Row]) -> str:
    copy, product = (next(row for row in floor if key in row) for key in ("bytes", "flop"))
    return (
        f"{described(facts)}.\n"
        f"The same run copied {copy['bytes'] / copy['ms'][OURS] / 1e6:.0f} GB/s, counting reads "
        "and writes, and torch multiplied float32 matrices at "
        f"{product['flop'] / product['ms'][OURS] / 1e6:.0f} GFLOP/s.\n\n"
        f"```sh\n{facts['command']}\n```"
    )


def blocks(results: dict[str, Any]) -> dict[str, str]:
    """The text of each generated block, by its name."""
    marked, notes = mark_merged(results["rows"])

    def section(name: str) -> list[Row]:
        return [row for row in marked if row["section"] == name]

    header = ["Op", "Shape", "ms", "Fastest peer", "Its ms", "Speed-up"]
    rates = ["Setting", "Images a second", "Peer", "Its images a second"]
    by_size = ([r for r in section("reading") if r["rows"] == rows] for rows in (10**5, 10**6))
    targets = section("targets")
    fused = [row for row in targets if row["op"] != "mAP"]  # it allocates outside torch
    headlines = [row for row in targets if row["shape"].startswith(HEADLINES)]
    plain = {name: table(header, list(map(race, section(name)))) for name in ("papers", "odd")}
    twins = {
        name: table(
            ["Model", "Shape", "ms", "Twin's ms", "Speed-up"],
            [race(row)[:3] + race(row)[4:] for row in section(name)],
        )
        for name in ("models", "heads")
    }
    return {
        "machine": machine(results["machine"], section("floor")) + notes,
        "targets": table(
            [*header, "Second run", "Target", "Over its floor"],
            [[*race(row), *verdict(row), over_floor(row)] for row in targets],
        ),
        "memory": table(["Op", "Shape", "MB", "Leanest peer", "Largest"], list(map(memory, fused))),
        "headlines": table(header, list(map(race, headlines))),
        "training": table(
            [*rates, "Speed-up", "Second run", "Target"],
            list(map(throughput, section("training"))),
        ),
        "reading": table(
            ["Table", "100,000 rows", "1,000,000 rows", "Peak MB there", "Of which imports"],
            [reading(small, large) for small, large in zip(*by_size, strict=True)],
        ),
        "loading": table(
            [
                *("Files", "Images a CPU second", "All on the host"),
                *("Speed-up", "Second run", "Target", "MB a batch"),
            ],
            list(map(loading, section("loading"))),
        ),
        **plain,
        **twins,
    }


def fill(text: str, generated: dict[str, str]) -> str:
    def block(match: re.Match[str]) -> str:
        if match[1] not in generated:  # the README has tables from several benchmarks
            return match[0]
        return f"<!-- {match[1]} -->\n{generated[match[1]]}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", block, text, flags=re.DOTALL)


def plot(rows: list[Row], path: Path) -> None:
    """A panel of time and one of memory for each series."""
    rows = [row for row in rows if row["section"] == "growth"]
    series = list(dict.fromkeys(row["series"] for row in rows))
    colours: dict[str, str] = {}
    picture, axes = plt.subplots(len(series), 2, figsize=(9, 2.3 * len(series)), layout="tight")
    for name, pair in zip(series, axes, strict=True):
        for axis, key, unit in zip(pair, ("ms", "peak_mb"), ("ms", "peak MB"), strict=True):
            lines: dict[str, list[tuple[int, float]]] = {}
            for row in (row for row in rows if row["series"] == name):
                for who, value in row[key].items():
                    label = who if row["dtype"] == "float32" else f"{who}, {row['dtype']}"
                    lines.setdefault(label, []).append((row["x"], value))
            for label, points in lines.items():
                ours = label.startswith(OURS)
                colour = colours.setdefault(label, f"C{len(colours)}") if ours else "black"
                axis.loglog(*zip(*points, strict=True), ".-", label=label, color=colour)
            axis.set(xlabel=name, ylabel=unit)
            axis.tick_params("x", which="minor", labelbottom=False)
        pair[0].legend(fontsize=7)
    picture.savefig(path, dpi=80)


def read_results() -> dict[str, Any]:
    """The whole run. A row with a target has the second run's speed-up as ``again``."""
    results, second = (
        json.loads((ROOT / "benchmarks" / name).read_text("utf-8"))
        for name in ("results.json", "second_run.json")
    )
    again = {(row["op"], row["shape"]): row["speedup"] for row in second["rows"]}
    for row in results["rows"]:
        if row.get("target"):
            row["again"] = again[row["op"], row["shape"]]
    return results


def main() -> None:
    results = read_results()
    for page in (ROOT / "README.md", ROOT / "docs/benchmarks.md"):
        page.write_text(fill(page.read_text("utf-8"), blocks(results)), "utf-8")
    plot(mark_merged(results["rows"])[0], ROOT / "docs/growth.png")


if __name__ == "__main__":
    main()
