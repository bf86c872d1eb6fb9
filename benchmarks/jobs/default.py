"""The README's two commands, with no flag, beside the peer. The two sides take turns."""

import shutil
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import mlic_fast as mf
from benchmarks.jobs.commands import Commands
from benchmarks.jobs.measures import DINO, Rows, write_table


@dataclass(frozen=True)
class DefaultJobs:
    """Each job has ``images`` of the split train or test. Only a test gives ``flags``."""

    data: Path
    commands: Commands
    images: int = 1000
    rounds: int = 3
    backbone: str = DINO
    flags: tuple[object, ...] = ()

    @property
    def run(self) -> Path:
        return self.commands.work / "runs" / "default"

    def drawn(self, split: str) -> mf.LabelSet:
        whole = mf.read_labels(self.data, split=split)
        return whole.subset(
            np.sort(np.random.default_rng(0).permutation(len(whole))[: self.images])
        )

    def whole_jobs(self) -> Rows:
        train, test, commands = self.drawn("train"), self.drawn("test"), self.commands
        write_table(train, table := commands.work / "train.csv")
        best = commands.fastest_peer(self.backbone, test)

        def our_training() -> float:
            shutil.rmtree(self.run, ignore_errors=True)
            return commands.ours("train", table, "--out", self.run, *self.flags, cache="empty")[0]

        def race(job: str, data: mf.LabelSet, ours: Callable[[], float], *peer: object) -> Rows:
            sides = ours, lambda: commands.peer(str(peer[0]), self.backbone, data, *peer[1:])[0]
            times = [[side() for side in sides] for _ in range(self.rounds)]
            seconds, theirs = map(statistics.median, zip(*times, strict=True))
            row = {"default": job, "images": len(data), "seconds": seconds, "peer_seconds": theirs}
            yield row | {"peer": best, "times": times}

        yield from race("`train`", train, our_training, "fit", *best)
        peer = "predict", "--head", commands.head_of(self.run), *best
        for data in (test, test.subset([0])):
            ours = lambda paths=data.paths: commands.ours("predict", self.run, *paths)[0]  # noqa: E731
            yield from race("`predict`", data, ours, *peer)
