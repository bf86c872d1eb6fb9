"""Fills in the manual's tables, and draws those of the ops and the models from results.json."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.timing import OURS

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "docs/results.md"]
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


def over_floor(row: Row) -> str:
    floors = [ms for name, ms in row["ms"].items() if name.startswith("floor")]
    return f"{row['ms'][OURS] / max(floors):.1f}×" if floors else ""


def with_memory(row: Row) -> list[str]:
    """mAP allocates outside torch, where its memory is not seen."""
    held = row["peak_mb"][OURS], min(peers(row["peak_mb"]).values())
    memory = "" if row["op"] == "mAP" else " / ".join(map(figure, held))
    return [*race(row)[:4], race(row)[5], over_floor(row), memory]


def speed_ups(rows: list[Row]) -> str:
    ends = (f"{end(row['speedup'] for row in rows):.1f}×" for end in (min, max) if rows)
    return " to ".join(dict.fromkeys(ends))


def beside_twins(heads: list[Row], models: list[Row]) -> str:
    def cell(rows: list[Row], op: str, shape: str = "") -> str:
        found = (r for r in rows if r["op"] == op and r["shape"].startswith(shape))
        return "".join(f"{row['speedup']:.2f}×" for row in found)

    sizes = list(dict.fromkeys(row["shape"].partition(", ")[0] for row in heads))
    lines = [
        [f"`{name}`"]
        + [cell(heads, f"{name} head and loss", size) for size in sizes]
        + [cell(models, f"{name} {kind}") for kind in ("training step", "inference")]
        for name in dict.fromkeys(row["op"].split()[0] for row in heads)
    ]
    return table(["Model", *sizes, "Whole step", "Inference"], lines)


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


def _copies(row: Row) -> str:
    seconds = sum(row[f"{step}_seconds"] for step in ("mark", "pair", "group"))
    return (
        f"The search for copies takes {seconds:.1f} processor seconds "
        f"for {row['rows']:,} rows of {row['shape']}."
    )


def blocks(results: dict[str, Any]) -> dict[str, str]:
    """The text of each generated block, by its name."""

    def section(name: str) -> list[Row]:
        return [row for row in results["rows"] if row["section"] == name]

    def measured(header: list[str], rows: list[Row], cells: Callable[[Row], list[str]]) -> str:
        """A row names its processor, unless that is the one of the whole run."""
        usual = described(results["machine"])
        names = [described(row.get("machine", results["machine"])) for row in rows]
        if set(names) <= {usual}:
            return table(header, list(map(cells, rows)))
        pairs = zip(rows, names, strict=True)
        return table([*header, "Processor"], [[*cells(r), n * (n != usual)] for r, n in pairs])

    header = ["Op", "Shape", "ms", "Fastest peer", "Its ms", "Speed-up"]
    whole = [*header[:4], "Speed-up", "Over its floor", "MB, and the leanest peer's"]
    by_size = ([r for r in section("reading") if r["rows"] == rows] for rows in (10**5, 10**6))
    # A case that two sections time is published once.
    ops = _without(section("ops"), section("heads"))
    ops.sort(key=lambda row: [other["op"] for other in section("ops")].index(row["op"]))
    headlines = [row for row in ops if row["shape"].startswith(HEADLINES)]
    headlines += [row for row in section("heads") if (row["op"], row["shape"]) == HEADLINE_HEAD]
    sizes = section("papers"), section("odd")
    others = [
        [op, *(speed_ups([row for row in rows if row["op"] == op]) for rows in sizes)]
        for op in dict.fromkeys(row["op"] for row in sizes[0])
    ]
    return {
        "copies": _copies(max(section("copies"), key=lambda row: row["rows"])),
        "machine": machine(results["machine"], section("floor")),
        "ops": measured(whole, ops, with_memory),
        "headlines": measured(header, headlines, race),
        "other_sizes": table(["Op", "At the papers' sizes", "At odd sizes"], others),
        "twins": beside_twins(section("heads"), section("models")),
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
        if match[1] not in generated:  # a page has tables from several benchmarks
            return match[0]
        return f"<!-- {match[1]} -->\n{generated[match[1]]}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", block, text, flags=re.DOTALL)


def write(generated: dict[str, str]) -> None:
    for page in PAGES:
        page.write_text(fill(page.read_text("utf-8"), generated), "utf-8")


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
    write(blocks(results := read_results()))
    plot(results["rows"], ROOT / "docs/growth.png")


if __name__ == "__main__":
    main()
