"""Writes the tables and the plot of docs/benchmarks.md, and the README's, from the results."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.timing import OURS

ROOT = Path(__file__).resolve().parent.parent
Row = dict[str, Any]
HEADLINES = ("512 × 30,000", "9,605 nodes", "9,605 labels, dense", "32 × 512")
HEADLINE_HEAD = ("ml_gcn head and loss", "9,605 labels, batch 16")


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


def beside_twin(row: Row) -> list[str]:
    return race(row)[:3] + race(row)[4:]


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
    return [row["shape"], ours, name, theirs, f"{row['speedup']:.2f}×"]


def reading(small: Row, large: Row) -> list[str]:
    seconds = (f"{row['cpu_seconds']:.1f} s" for row in (small, large))
    return [small["shape"], *seconds, *(figure(large[key]) for key in ("peak_mb", "imports_mb"))]


def loading(row: Row) -> list[str]:
    rates, sizes = row["images_per_cpu_second"].values(), row["batch_bytes"].values()
    megabytes = " against ".join(figure(size / 1e6) for size in sizes)
    return [row["shape"], *map(figure, rates), f"{row['speedup']:.2f}×", megabytes]


def processor(facts: dict[str, Any]) -> str:
    """Its maker and model, and the widest instructions that were used."""
    name = re.sub(r"\((R|TM)\)| Processor| CPU| @| without AVX-512", "", facts["device"])
    kernels = facts["cpu_kernels"]
    return f"{name} ({'AVX-512' if kernels == 'avx512' else kernels.upper()})"


def threads(facts: dict[str, Any]) -> str:
    return f"{facts['threads']} thread{'s' * (facts['threads'] > 1)}"


def described(facts: dict[str, Any]) -> str:
    return f"{processor(facts)}, {threads(facts)}"


def machine(facts: dict[str, Any], floor: list[Row]) -> str:
    copy, product = (next(row for row in floor if key in row) for key in ("bytes", "flop"))
    return (
        f"Unless a row names another, the processor is {described(facts)}, "
        f"with torch {facts['torch']}.\n"
        f"It copies {copy['bytes'] / copy['ms'][OURS] / 1e6:.0f} GB/s, counting reads "
        "and writes, and torch multiplies float32 matrices on it at "
        f"{product['flop'] / product['ms'][OURS] / 1e6:.0f} GFLOP/s."
    )


def blocks(results: dict[str, Any]) -> dict[str, str]:
    """The text of each generated block, by its name."""

    def section(name: str) -> list[Row]:
        return [row for row in results["rows"] if row["section"] == name]

    def measured(header: list[str], rows: list[Row], cells: Callable[[Row], list[str]]) -> str:
        """The table names each row's processor, unless all have that of the whole run."""
        names = [described(row.get("machine", results["machine"])) for row in rows]
        if set(names) <= {described(results["machine"])}:
            return table(header, list(map(cells, rows)))
        lines = [[*cells(row), name] for row, name in zip(rows, names, strict=True)]
        return table([*header, "Processor"], lines)

    header = ["Op", "Shape", "ms", "Fastest peer", "Its ms", "Speed-up"]
    twins = ["Model", "Shape", "ms", "Twin's ms", "Speed-up"]
    by_size = ([r for r in section("reading") if r["rows"] == rows] for rows in (10**5, 10**6))
    # A case that two sections time is published once.
    ops, papers = _without(section("ops"), section("heads")), section("papers")
    ops.sort(key=lambda row: [other["op"] for other in section("ops")].index(row["op"]))
    fused = [row for row in section("ops") if row["op"] != "mAP"]  # it allocates outside torch
    headlines = [row for row in ops if row["shape"].startswith(HEADLINES)]
    headlines += [row for row in section("heads") if (row["op"], row["shape"]) == HEADLINE_HEAD]
    return {
        "machine": machine(results["machine"], section("floor")),
        "ops": measured([*header, "Over its floor"], ops, lambda r: [*race(r), over_floor(r)]),
        "memory": measured(["Op", "Shape", "MB", "Leanest peer", "Largest"], fused, memory),
        "headlines": measured(header, headlines, race),
        "papers": measured(header, _without(papers, ops), race),
        "odd": measured(header, section("odd"), race),
        "models": measured(twins, section("models"), beside_twin),
        "heads": measured(twins, section("heads"), beside_twin),
        "training": measured(
            ["Setting", "Images a second", "Peer", "Its images a second", "Speed-up"],
            section("training"),
            throughput,
        ),
        "reading": table(
            ["Table", "100,000 rows", "1,000,000 rows", "Peak MB there", "Of which imports"],
            [reading(small, large) for small, large in zip(*by_size, strict=True)],
        ),
        "loading": measured(
            ["Files", "Images a CPU second", "All on the host", "Speed-up", "MB a batch"],
            section("loading"),
            loading,
        ),
    }


def _without(rows: list[Row], others: list[Row]) -> list[Row]:
    taken = {(row["op"], row["shape"]) for row in others}
    return [row for row in rows if (row["op"], row["shape"]) not in taken]


def fill(text: str, generated: dict[str, str]) -> str:
    def block(match: re.Match[str]) -> str:
        if match[1] not in generated:  # the README has tables from several benchmarks
            return match[0]
        return f"<!-- {match[1]} -->\n{generated[match[1]]}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", block, text, flags=re.DOTALL)


def plot(rows: list[Row], path: Path) -> None:
    """A panel of time and one of memory for each series."""
    rows = [
        row | {"series": f"{row['series']}, on {described(row['machine'])}"}
        if "machine" in row
        else row
        for row in rows
        if row["section"] == "growth"
    ]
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
    return json.loads((ROOT / "benchmarks/results.json").read_text("utf-8"))


def main() -> None:
    results = read_results()
    for page in (ROOT / "README.md", ROOT / "docs/benchmarks.md"):
        page.write_text(fill(page.read_text("utf-8"), blocks(results)), "utf-8")
    plot(results["rows"], ROOT / "docs/growth.png")


if __name__ == "__main__":
    main()
