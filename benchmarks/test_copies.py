"""Finding copies among many rows: the time, the memory beyond the input, and the share found."""

import json
import subprocess
import sys

import pytest

# The peak is reset after the input is made. One row in ten is a copy of another, at a distance
# that is this share of the distance between two distinct rows.
MEASURE = """
import json, sys, time
import numpy as np, torch
from mlic_fast.data.copies import group_numbers, near_pairs
from mlic_fast.data.looks import row_marks

def megabytes(name):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if name in line) * 1024 / 1e6

def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start

rows, width = map(int, sys.argv[1:])
torch.manual_seed(0)
scales, copies = torch.arange(1, width + 1) ** -0.5, rows // 10
x = torch.randn(rows, width).mul_(scales)
shares = torch.tensor([0.1, 0.25, 0.4], dtype=torch.float64)[torch.arange(copies) % 3]
x[-copies:].mul_(shares[:, None] * 2**0.5).add_(x[:copies])
group_numbers(50, [], [near_pairs(x[:50])])
with open("/proc/self/clear_refs", "w") as file:
    file.write("5")
before = megabytes("VmRSS")
marks, mark_seconds = timed(row_marks, x.split(1024))
pairs, pair_seconds = timed(near_pairs, x)
groups, group_seconds = timed(group_numbers, rows, [marks], [pairs])
found = groups[:copies] == groups[-copies:]
print(json.dumps({
    "mark_seconds": mark_seconds, "pair_seconds": pair_seconds, "group_seconds": group_seconds,
    "extra_mb": megabytes("VmHWM") - before,
    "false_pairs": int((np.diff(pairs) != rows - copies).sum()),
    **{f"found_at_{s}": found[shares.numpy() == s].mean() for s in shares.unique().tolist()},
}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
@pytest.mark.parametrize("rows", [10_000, 100_000])
def test_copies(benchmark, results, quick, rows):
    if quick and rows != 10_000:
        pytest.skip("a quick run searches the small set")
    # The benchmark's own time includes starting Python. The seconds in the result are CPU time.
    command = [sys.executable, "-c", MEASURE, str(rows), "512"]
    result = json.loads(benchmark.pedantic(subprocess.check_output, (command,), rounds=1))
    benchmark.extra_info.update(result)
    figures = {key: round(value, 3) for key, value in result.items()}
    results.add(
        {"section": "copies", "op": "near_pairs", "shape": "512 features", "rows": rows, **figures}
    )
    assert result["found_at_0.1"] > 0.95
    assert result["false_pairs"] < rows / 1000
    assert result["extra_mb"] < 100
