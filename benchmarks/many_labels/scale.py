"""The time and the memory of whole commands, on generated features with a long tail of labels."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

SIZES = [(100_000, 30_000), (10_000, 30_000), (100_000, 3_000)]
WIDTH = 512
_LABELS_AN_IMAGE = 10

# VmHWM is the peak of this process alone. ru_maxrss would begin at that of its parent.
_MEASURED = """
import json, re, sys, time
import sklearn.manifold, timm, mlic_fast.report, mlic_fast.training
from mlic_fast.cli import app

def peak():
    with open("/proc/self/status") as status:
        return int(re.search(r"VmHWM:\\s+(\\d+)", status.read())[1]) * 1024

imports, started = peak(), time.perf_counter()
app(sys.argv[1:], standalone_mode=False)
print(json.dumps({"seconds": time.perf_counter() - started, "bytes": peak() - imports}))
"""


def generate(folder: Path, images: int, labels: int, width: int = WIDTH) -> None:
    """Write labels.csv and features.npy. An image's features are its labels' vectors plus noise.

    The labels follow Zipf's law, and each occurs at least once.
    """
    random = np.random.default_rng(0)
    shares = 1 / (np.arange(labels) + 10)
    drawn = random.choice(labels, (images, _LABELS_AN_IMAGE), p=shares / shares.sum())
    drawn.ravel()[random.choice(drawn.size, labels, replace=False)] = np.arange(labels)
    vectors = random.standard_normal((labels, width), np.float32)
    features = 3 * random.standard_normal((images, width), np.float32)
    for column in drawn.T:
        features += vectors[column]
    np.save(folder / "features.npy", features)
    rows = (f"{i}.jpg," + "|".join(f"tag{c}" for c in row) for i, row in enumerate(drawn.tolist()))
    (folder / "labels.csv").write_text("\n".join(["image,labels", *rows]), "utf-8")


def measured(*command: object) -> dict[str, float]:
    """The seconds of ``mlic-fast command``, and its peak memory, both without the imports."""
    arguments = [sys.executable, "-c", _MEASURED, *map(str, command)]
    printed = subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(printed.splitlines()[-1])


def measure(
    images: int, labels: int, width: int = WIDTH, more: Sequence[str] = ()
) -> dict[str, Any]:
    """``train`` holds out a fifth of the images, and ``evaluate`` scores all of them.

    ``more`` are further commands that take the run and the data.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        generate(folder, images, labels, width)
        run, data = folder / "run", (folder / "labels.csv", "--features", folder / "features.npy")
        commands = {
            "train": measured("train", *data, "--out", run, "--no-report"),
            "evaluate": measured("evaluate", run, *data, "--trained-too"),
            "report": measured("report", run),
        }
        commands |= {command: measured(command, run, *data) for command in more}
        sizes = {
            kind: sum(path.stat().st_size for path in run.glob(f"{kind}.*"))
            for kind in ("evaluation", "report")
        }
        score = json.loads((run / "run.json").read_text("utf-8"))["summary"]["metrics"]["mAP"]
    return {"images": images, "labels": labels, "commands": commands, "files": sizes, "mAP": score}
