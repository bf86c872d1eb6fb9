"""The whole ``train`` command, from the pictures to its score on the split ``test``."""

import tempfile
from pathlib import Path
from typing import Any

import torch

import mlic_fast as mf
from benchmarks.jobs.commands import Commands
from benchmarks.results import machine


def timed(labels: Path, *flags: str) -> dict[str, Any]:
    """Only a test gives ``flags``."""
    with tempfile.TemporaryDirectory() as name:
        seconds, _ = Commands(Path(name)).ours("train", labels, "--out", f"{name}/run", *flags)
        run = mf.load(f"{name}/run")
        return {
            "seconds": seconds,
            "epoch_seconds": round(sum(record["seconds"] for record in run.history), 2),
            **{key: round(run.summary["test_metrics"][key], 5) for key in ("mAP", "P@5")},
            "machine": machine(torch.device("cpu")),
        }
