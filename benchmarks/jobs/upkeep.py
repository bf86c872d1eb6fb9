"""The jobs around a first training: reading each form, tagging a library, and adding labels."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import mlic_fast as mf
from benchmarks.accuracy.sets import shuffled
from benchmarks.jobs.commands import points
from benchmarks.jobs.forms import FORMS
from benchmarks.jobs.measures import Jobs, Rows

# VmHWM, unlike getrusage, does not inherit the peak of the process that started this one.
_WITH_PEAK = """
import atexit, re
from mlic_fast.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()
"""


def reading(work: Path, sizes: Sequence[int] = (50_000, 500_000)) -> Rows:
    """Each image has two of 20 labels. Its file holds its name, and is made only if it is read."""

    def put(image: str, path: Path) -> None:
        path.write_bytes(image.encode())

    for form, write in FORMS.items():
        seconds = {}
        for size in sizes:
            labels = {f"{i}.jpg": [f"a{i % 13}", f"b{i % 7}"] for i in range(size)}
            in_folder = form in ("yolo", "folders", "txt", "xmp")
            with tempfile.TemporaryDirectory(dir=work) as folder:
                source = write(Path(folder, "form"), labels, put if in_folder else lambda *_: None)
                started = time.process_time()
                data = mf.read_labels(source)
                seconds[size] = round(time.process_time() - started, 2)
            if (len(data), int(data.counts.sum())) != (size, 2 * size):
                raise ValueError(f"{form} was misread as {data}")
        yield {"form": form, "seconds": seconds}


def library(jobs: Jobs, run: Path, sizes: Sequence[int] = (4_000, 100_000)) -> Rows:
    """The first library's pictures are all different. The others repeat them, as links."""
    work = jobs.commands.work / "library"
    shutil.rmtree(work, ignore_errors=True)
    pictures = mf.read_labels(jobs.data, split="test").paths[: sizes[0]]
    for size in sizes:
        for at in range(size):
            (file := work / f"{size}/{at // 1000}/{at}.jpg").parent.mkdir(
                parents=True, exist_ok=True
            )
            file.symlink_to(pictures[at % len(pictures)])
        flags = [work / str(size), "--write", "xmp", "--feature-cache", work / "cache"]
        (first, peak), (second, _) = (_timed("predict", run, *flags) for _ in range(2))
        row = {"library": size, "new": len(pictures) if size == sizes[0] else 0}
        yield row | {"first": first, "second": second, "peak_mb": peak}
    shutil.rmtree(work)


def _timed(*arguments: object) -> tuple[float, int]:
    command, started = [sys.executable, "-c", _WITH_PEAK, *map(str, arguments)], time.perf_counter()
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    out = subprocess.check_output(command, env=environment, text=True)
    return round(time.perf_counter() - started, 1), round(int(out.split()[-1]) * 1024 / 1e6)


def more_labels(jobs: Jobs, recipe: mf.training.Recipe, added: int = 5, images: int = 500) -> Rows:
    """A run learns all labels but the last ``added`` on train, and then those on some of val."""
    work, test = jobs.commands.work, jobs.test
    whole, val = (mf.read_labels(jobs.data, split=split) for split in ("train", "val"))
    old_names, new_names = whole.names[:-added], whole.names[-added:]
    old = whole.aligned(old_names)
    new = shuffled(val, images).aligned(new_names)
    shutil.rmtree(runs := work / "more", ignore_errors=True)
    steps = {"The first run": old, "The new images alone": new, "Both together": old + new}
    first = None
    for number, (name, data) in enumerate(steps.items()):
        cache = work / "features"
        run = mf.training.train(data, runs / str(number), recipe, init=first, feature_cache=cache)
        logits, first = run.logits(test.paths, feature_cache=cache), first or run.folder
        row = {
            "trained_on": name,
            "old": points(logits[:, :-added] if number else logits, test.aligned(old_names)),
        }
        yield row | {
            "added": points(logits[:, -added:], test.aligned(new_names)) if number else None
        }
