"""The whole ``train`` command on cached features."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


def timed(labels: Path, cache: Path, *flags: str) -> dict[str, Any]:
    """A run of one epoch first fills the cache."""
    with tempfile.TemporaryDirectory() as name:
        command = [sys.executable, "-m", "mlic_fast.cli", "train", str(labels), *flags]
        command += ["--split", "train", "--val-split", "val", "--freeze-backbone", "--no-report"]
        command += ["--feature-cache", str(cache)]
        subprocess.run([*command, "--out", f"{name}/first", "--epochs", "1"], check=True)
        started = time.perf_counter()
        subprocess.run([*command, "--out", f"{name}/run"], check=True)
        seconds = time.perf_counter() - started
        history = list(map(json.loads, Path(name, "run/metrics.jsonl").read_bytes().splitlines()))
    return {
        "seconds": round(seconds, 1),
        "epoch_seconds": round(sum(record["seconds"] for record in history), 1),
        "mAP": round(max(record["mAP"] for record in history), 5),
    }
