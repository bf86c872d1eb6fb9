"""Times every route of each op over a grid of sizes, and fits ``thresholds.toml`` to the times.

``python -m benchmarks.thresholds gpu-check.json`` rewrites the table from what the GPU check timed.
"""

import argparse
import json
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.cases import Setting
from benchmarks.timing import Run, with_gradients
from mlic_fast import Graph, ops, use_backend
from mlic_fast.kernels import thresholds
from mlic_fast.kernels.thresholds import DENSE, EXPANDED, Rule
from mlic_fast.ops.dense_attention import dense_attention
from mlic_fast.reference.interaction import expanded_width

DTYPES = ("float32", "bfloat16", "float16")
HEADS = 8
LEAST_GAIN = 1.15
"""A rule is kept only if it makes the calls that it takes this much faster, on average."""

Row = dict[str, Any]
Point = tuple[str, tuple[float, ...], int, float, dict[str, Run]]
"""The op, its sizes, the work and the shape that it gives ``choose``, and each route."""


def points(setting: Setting, quick: bool) -> Iterator[Point]:
    backends = ("cuda", "triton") if setting.device.type == "cuda" else ("cpu",)

    def grid(*sides: tuple[Any, ...]) -> list[Any]:
        return list(product(*sides))[: 1 if quick else None]

    def routes(op: Any, *inputs: torch.Tensor, **paths: Any) -> dict[str, Run]:
        runs = {name: use_backend(name)(with_gradients(op, *inputs)) for name in backends}
        return runs | {name: with_gradients(path, *inputs) for name, path in paths.items()}

    for size in grid((32, 512, 4096), (80, 30_000)):
        x = setting.leaf(*size)
        targets = (torch.rand_like(x) < 0.01).to(torch.int8)
        runs = routes(lambda x, y=targets: ops.asymmetric_loss(x, y), x)
        yield "asymmetric_loss", size, x.numel(), 0, runs

    for size in grid((32, 1024), (64, 512)):
        x = setting.leaf(*size)
        yield "interaction_features", size, x.numel(), 0, routes(ops.interaction_features, x)

    for size in grid((1, 32, 256), (32, 128, 512), (4, 20, 128, 1024)):
        rows, features, outputs = size
        x, weight = setting.leaf(rows, features), setting.leaf(outputs, expanded_width(features))
        path = {EXPANDED: lambda x, *layer: F.linear(ops.interaction_features(x), *layer)}
        runs = routes(ops.interaction_linear, x, weight, setting.leaf(outputs), **path)
        yield "interaction_linear", size, rows * weight.numel(), outputs, runs

    for batch, (patches, depth), labels in grid((4, 32), ((256, 384), (49, 2048)), (20, 300, 3000)):
        features = setting.leaf(batch, patches, depth)
        runs = routes(ops.peak_scores, features, setting.leaf(labels, depth))
        yield "peak_scores", (*features.shape, labels), features.numel() * labels, labels, runs

    for size in grid((80, 300, 1000, 2000), (0.01, 0.03, 0.1, 0.3, 0.9), (64, 512)):
        nodes, density, features = size
        graph = Graph.from_dense(1.0 * (torch.rand(nodes, nodes, device=setting.device) < density))
        inputs = setting.leaf(nodes, HEADS, features), *(setting.leaf(nodes, HEADS) for _ in "st")
        path = {DENSE: lambda *xs, graph=graph: dense_attention(*xs, graph)}
        runs = routes(lambda *xs, graph=graph: ops.graph_attention(*xs, graph), *inputs, **path)
        edges = graph.num_edges
        yield "graph_attention", size, edges * HEADS * features, edges / nodes**2, runs


def measure(device: torch.device, quick: bool) -> Iterator[Row]:
    """Calls follow one another unwaited, as in training, so the slower of host and card counts."""
    wait = torch.get_device_module(device).synchronize

    def milliseconds(run: Run, calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return 1000 * (time.perf_counter() - start) / calls

    for dtype in DTYPES:
        for op, size, work, shape, runs in points(Setting(device, getattr(torch, dtype)), quick):
            first = {name: min(milliseconds(runs[name], 1) for _ in "12") for name in runs}
            turns = [
                {name: milliseconds(runs[name], math.ceil(2 / first[name])) for name in runs}
                for _ in range(5)
            ]
            ms = {name: round(statistics.median(t[name] for t in turns), 4) for name in runs}
            yield {"op": op, "dtype": dtype, "size": size, "work": work, "shape": shape, "ms": ms}


def fit(rows: list[Row]) -> list[Rule]:
    """Rules for one op and dtype. Each is the one that most lowers the product of the times."""
    rules: list[Rule] = []
    ms = [row["ms"]["cuda"] for row in rows]
    for route in (r for r in ("triton", DENSE, EXPANDED) if r in rows[0]["ms"]):
        shapes = {0} if route == "triton" else {_floor(row["shape"]) for row in rows}
        best, most = None, 0.0
        for work, shape in product(sorted({_floor(row["work"]) for row in rows}), sorted(shapes)):
            taken = [i for i, r in enumerate(rows) if r["work"] >= work and r["shape"] >= shape]
            gain = sum(math.log(ms[i] / rows[i]["ms"][route]) for i in taken)
            if gain >= most and gain > len(taken) * math.log(LEAST_GAIN):
                best, most = (Rule(route, work, shape), taken), gain
        if best is not None:
            rules.insert(0, best[0])
            ms = [r["ms"][route] if i in best[1] else ms[i] for i, r in enumerate(rows)]
    return rules


def _floor(value: float) -> float:
    """``value`` cut to its first two digits."""
    digits, exponent = f"{value:.9e}".split("e")
    return float(f"{digits[:3]}e{exponent}")


def table(rows: list[Row], card: str) -> str:
    groups = defaultdict(list)
    for row in rows:
        groups[row["op"], row["dtype"]].append(row)
    text = (
        f"# Written by `python -m benchmarks.thresholds`, from timings on an {card}.\n"
        "# A GPU call takes the first route whose `work` and `shape` it reaches, or else `cuda`.\n"
        "# thresholds.py says what the two measure for each op.\n"
    )
    for (op, dtype), group in sorted(groups.items()):
        if rules := fit(group):
            text += f"\n[{op}.{dtype}]\n"
            for route, work, shape in rules:
                text += f"{route} = {{ work = {work:g}, shape = {shape:g} }}\n"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the GPU check's results")
    parser.add_argument("--measure", action="store_true", help="time the routes into the file")
    arguments = parser.parse_args()
    if arguments.measure:
        gpu = torch.cuda.is_available()
        torch.manual_seed(0)
        rows = []
        for row in measure(torch.device("cuda" if gpu else "cpu"), quick=not gpu):
            rows.append(row)
            arguments.file.write_text(json.dumps({"rows": rows}), "utf-8")
        return
    results = json.loads(arguments.file.read_text("utf-8"))
    if results["rehearsal"] or results["steps"].get("routes", {}).get("outcome") != "passed":
        parser.error(f"{arguments.file} does not hold a GPU's timings of all the routes")
    thresholds.FILE.write_text(table(results["routes"]["rows"], results["gpu"]), "utf-8")


if __name__ == "__main__":
    main()
