"""Makes the manual's pictures from the tutorial's scenes. It needs Chromium and its driver."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

import mlic_fast as mf
from benchmarks.publish import ROOT
from benchmarks.review.browser import browser
from benchmarks.review.servers import running


def browse(page: Path, *flags: str) -> subprocess.CompletedProcess[str]:
    """Open a page in Chromium, whose standard error then has the page's console."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={profile}"]
        command += ["--disable-background-networking", "--hide-scrollbars"]
        command += ["--enable-logging=stderr", *flags, page.absolute().as_uri()]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)


def tagged(run: mf.inference.Run, folder: Path, path: Path) -> None:
    """Three new pictures, with each tag at the place where the model saw it."""
    pairs = sorted(run.stream(folder, where=True), key=lambda pair: -len(pair[1]))[:12:4]
    figure = Figure(figsize=(10, 2.5))
    row = figure.subplots(1, 3, gridspec_kw={"wspace": 0.03})
    for axes, (image, labels) in zip(row, pairs, strict=True):
        axes.imshow(mf.load_image(image), extent=(0, 1, 1, 0), aspect=0.75)
        axes.axis("off")
        for name, (probability, x, y) in labels.items():
            box = {"boxstyle": "round", "facecolor": "#1f2328", "alpha": 0.8, "linewidth": 0}
            inside, tag = min(max(x, 0.13), 0.87), f"{name} {probability:.2f}"
            axes.text(inside, y, tag, color="white", size=8, ha="center", va="center", bbox=box)
    figure.savefig(path, dpi=120, bbox_inches="tight", pad_inches=0)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        subprocess.run([sys.executable, ROOT / "examples/scenes.py", work / "scenes"], check=True)
        recipe = mf.training.load_recipe(freeze_backbone=True)
        run = mf.training.train(mf.read_labels(work / "scenes"), work / "runs/scenes", recipe)
        tagged(run, work / "scenes/new", ROOT / "docs/tagged.jpg")
        shot = work / "report.png"
        browse(mf.report.write_report(run), f"--screenshot={shot}", "--window-size=1180,1000")
        Image.open(shot).convert("RGB").quantize(128).save(ROOT / "docs/report.png", optimize=True)
        job = "review", run.folder, work / "scenes/new", "--table", "answers.csv"
        with contextlib.chdir(work), running(*job) as (_, address), browser() as page:
            page.open(address)
            page.until(page.has_its_pictures)
            page.driver.save_screenshot(shot)
        Image.open(shot).convert("RGB").save(ROOT / "docs/review.jpg", quality=80)


if __name__ == "__main__":
    main()
