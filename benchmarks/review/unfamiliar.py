"""The share of each kind of picture that a default run marks."""

import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import mlic_fast as mf
from benchmarks.publish import ROOT
from mlic_fast.cli.demo_scenes import write_scenes


def drawn_scenes(work: Path) -> mf.LabelSet:
    if not (folder := work / "scenes").exists():
        subprocess.run([sys.executable, ROOT / "examples/scenes.py", folder], check=True)
    return mf.read_labels(folder / "labels.csv")


def digits(work: Path) -> Sequence[Path]:
    shutil.rmtree(folder := work / "digits", ignore_errors=True)
    return mf.read_labels(write_scenes(folder, 100, held_out=True)).paths


def empty_frames(count: int) -> dict[str, list[Any]]:
    """Flat frames of any colour, and noise of any size, brightness and strength."""
    random = np.random.default_rng(0)

    def noise() -> np.ndarray:
        shape = *random.integers(32, 640, 2), random.choice([1, 3])
        values = random.normal(random.uniform(0, 255), random.uniform(2, 80), shape)
        return values.clip(0, 255).astype(np.uint8)

    colours = [(0, 0, 0), (255, 255, 255), *map(tuple, random.integers(256, size=(count - 2, 3)))]
    blank = [Image.new("RGB", (320, 240), colour) for colour in colours]
    return {"Blank frames": blank, "Noise": [noise() for _ in range(count)]}


def shares(
    run: mf.inference.Run, kinds: Mapping[str, Sequence[Any]], cache: Path
) -> dict[str, float]:
    def share(pictures: Sequence[Any]) -> float:
        marks = [
            tags.unfamiliar for _, tags in run.stream(pictures, feature_cache=cache, marked=True)
        ]
        return round(float(np.mean(marks)), 4)

    return {kind: share(pictures) for kind, pictures in kinds.items()}
