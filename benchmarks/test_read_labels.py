"""``read_labels`` on large tables: its time, and the peak memory of the whole process."""

import json
import subprocess
import sys

import numpy as np
import pytest

LABELS = 10_000
PER_IMAGE = 8
FLAG_COLUMNS = 80

SHAPES = {
    "bars": "10,000 labels, 8 a row, between bars",
    "spaces": "The same, between spaces",
    "brackets": "The same, as lists in brackets",
    "long": "10,000 labels, a row per image and label",
    "flags": "80 columns of 0 and 1",
}
# VmHWM, unlike getrusage, does not inherit the peak of the process that started this one.
MEASURE = """
import json, sys, time
from mlic_fast import read_labels

def peak_mb():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if "VmHWM" in line) * 1024 / 1e6

before, start, cpu = peak_mb(), time.perf_counter(), time.process_time()
data = read_labels(sys.argv[1])
positives = len(data.positives.values())
print(json.dumps({
    "read_seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu,
    "peak_mb": peak_mb(), "imports_mb": before,
    "images": len(data), "labels": len(data.names), "positives": positives,
}))
"""


def write_table(path, shape, rows):
    """Write a table of this many rows, and return its images, labels and positives."""
    random = np.random.default_rng(0)
    if shape == "flags":
        present = random.random((rows, FLAG_COLUMNS)) < PER_IMAGE / FLAG_COLUMNS
        header = ",".join(f"label_{label}" for label in range(FLAG_COLUMNS))
        cells = (",".join(map("01".__getitem__, row.tolist())) for row in present)
        expected = rows, FLAG_COLUMNS, int(present.sum())
    else:
        images = rows // PER_IMAGE if shape == "long" else rows
        step = LABELS // PER_IMAGE
        chosen = random.integers(step, size=(images, PER_IMAGE)) + step * np.arange(PER_IMAGE)
        names = np.array([f"label_{label}" for label in range(LABELS)], dtype=object)[chosen]
        join = {"bars": "|".join, "spaces": " ".join, "brackets": lambda row: f'"{list(row)}"'}
        header, cells = "labels", names.flat if shape == "long" else map(join[shape], names)
        expected = images, len(np.unique(chosen)), chosen.size
    with path.open("w") as file:
        file.write(f"image,{header}\n")
        repeats = rows // expected[0]
        file.writelines(f"images/{i // repeats:012}.jpg,{cell}\n" for i, cell in enumerate(cells))
    return expected


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
@pytest.mark.parametrize("rows", [100_000, 1_000_000])
@pytest.mark.parametrize("shape", SHAPES)
def test_read_labels(benchmark, results, quick, tmp_path, shape, rows):
    if quick and (shape, rows) != ("bars", 100_000):
        pytest.skip("a quick run reads one table")
    path = tmp_path / "labels.csv"
    expected = write_table(path, shape, rows)

    # The benchmark's own time includes starting Python; read_seconds does not.
    command = [sys.executable, "-c", MEASURE, path]
    result = json.loads(benchmark.pedantic(subprocess.check_output, (command,), rounds=1))
    path.unlink()
    benchmark.extra_info.update(result)
    figures = {key: round(result[key], 2) for key in ("cpu_seconds", "peak_mb", "imports_mb")}
    results.add(
        {"section": "reading", "op": "read_labels", "shape": SHAPES[shape], "rows": rows, **figures}
    )
    assert (result["images"], result["labels"], result["positives"]) == expected
