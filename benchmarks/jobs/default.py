"""The README's two commands, with no flag, beside the peer. The two sides take turns."""

import shutil
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mlic_fast as mf
from benchmarks.accuracy.sets import drawn
from benchmarks.jobs.commands import Commands
from benchmarks.jobs.measures import DINO, Rows, enlarged, write_table


@dataclass(frozen=True)
class DefaultJobs:
    """Each job has ``images`` of the split train or test. Only a test gives ``flags``."""

    data: Path
    commands: Commands
    images: int = 1000
    rounds: int = 3
    backbone: str = DINO
    flags: tuple[object, ...] = ()
    camera: tuple[int, int] = (4000, 3000)

    @property
    def run(self) -> Path:
        return self.commands.work / "runs" / "default"

    def drawn(self, split: str) -> mf.LabelSet:
        return drawn(mf.read_labels(self.data, split=split), self.images)

    def whole_jobs(self) -> Rows:
        train, test, commands = self.drawn("train"), self.drawn("test"), self.commands
        write_table(train, table := commands.work / "train.csv")
        best = commands.fastest_peer(self.backbone, test)

        def our_training() -> float:
            shutil.rmtree(self.run, ignore_errors=True)
            return commands.ours("train", table, "--out", self.run, *self.flags, cache="empty")[0]

        def their_training() -> float:
            return commands.peer("fit", self.backbone, train, *best)[0]

        def race(
            job: str, data: mf.LabelSet, flags: list[object], *sides: Callable[[], float]
        ) -> Rows:
            """The ``sides`` are ours and the peer's, and each gives its seconds."""
            times = [[side() for side in sides] for _ in range(self.rounds)]
            seconds, theirs = map(statistics.median, zip(*times, strict=True))
            row = {"default": job, "images": len(data), "seconds": seconds, "peer_seconds": theirs}
            yield row | {"peer": flags, "times": times}

        def predicting(job: str, data: mf.LabelSet, flags: list[object]) -> Rows:
            def ours() -> float:
                return commands.ours("predict", self.run, *data.paths)[0]

            def theirs() -> float:
                return commands.peer("predict", self.backbone, data, "--head", head, *flags)[0]

            head = commands.head_of(self.run)
            return race(job, data, flags, ours, theirs)

        yield from race("`train`", train, best, our_training, their_training)
        yield from predicting("`predict`", test, best)
        yield from predicting("`predict`", test.subset([0]), best)
        large = enlarged(test.subset(range(len(test) // 4)), commands.work / "large", self.camera)
        best = commands.fastest_peer(self.backbone, large, "--draft")
        yield from predicting("`predict`, 12-megapixel JPEGs", large, best)
