"""Our commands and the peer's, each timed as a whole process."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import mlic_fast as mf

_PEER = Path(__file__).with_name("peer.py")


@dataclass(frozen=True)
class Commands:
    """Both sides keep their files in ``work``."""

    work: Path

    def ours(self, *arguments: object, cache: str = "graphs") -> tuple[float, str]:
        """The seconds, and the standard output. ``cache`` names the folder of converted graphs."""
        return self.timed(["-m", "mlic_fast.cli", *arguments], self.work / cache)

    def our_predictions(self, run: Path, data: mf.LabelSet, *flags: object) -> tuple[float, Tensor]:
        seconds, out = self.ours("predict", run, *data.paths, "--json", "--threshold", 0, *flags)
        rows = [[row["labels"].get(name, 0) for name in data.names] for row in json.loads(out)]
        return seconds, torch.tensor(rows, dtype=torch.float64).logit(1e-9).float()

    def peer(self, job: str, backbone: str, data: mf.LabelSet, *flags: object) -> tuple[float, Any]:
        """The seconds, and what the job saved in the file that has its name."""
        listed, out = self.work / "list.json", self.work / f"{job}.pt"
        rows = zip(map(str, data.paths), data.targets.tolist(), strict=True)
        listed.write_text(json.dumps(list(rows)))
        seconds, _ = self.timed([_PEER, job, backbone, listed, out, *flags], self.work)
        return seconds, torch.load(out)

    def fastest_peer(self, backbone: str, data: mf.LabelSet, *flags: object) -> list[object]:
        """``flags``, with those under which the peer was quickest on some of these images."""
        sample = data.subset(range(min(len(data), 64)))
        _, (batch_size, workers) = self.peer("fastest", backbone, sample, *flags)
        return [*flags, "--batch-size", batch_size, "--workers", workers]

    def head_of(self, run: Path) -> Path:
        """A file with the run's folded head, for the peer."""
        head, path = mf.load(run, "cpu").model.head.fold(), self.work / "head.pt"
        torch.save(
            (head.wrapped.weight.detach(), head.wrapped.bias.detach(), head.peak_share), path
        )
        return path

    def timed(self, arguments: list[object], cache: Path) -> tuple[float, str]:
        # The weights have been downloaded, and neither side should wait for the network.
        chosen = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "MLIC_FAST_CACHE": str(cache)}
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
        command, started = [sys.executable, *map(str, arguments)], time.perf_counter()
        done = subprocess.run(
            command, env=environment | chosen, stdout=subprocess.PIPE, text=True, check=True
        )
        return round(time.perf_counter() - started, 2), done.stdout


def points(logits: Tensor, data: mf.LabelSet) -> float:
    return round(100 * mf.metrics.evaluate(logits, data.targets)["mAP"], 2)
