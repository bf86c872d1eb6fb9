"""The demo's data: scenes of scikit-learn's bundled handwritten digits, made offline."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
THEMES = ((0, 1, 2), (3, 4, 5), (6, 7), (8, 9))
"""Digits that go together. A scene draws most of its digits from one theme."""

SIZE = 32
_CELL, _DIGIT = SIZE // 2, 14


def write_scenes(folder: Path, count: int, *, held_out: bool) -> Path:
    """Write ``count`` scenes and return their label file.

    Held-out scenes are made of other handwriting samples than the rest.
    """
    random = np.random.default_rng(int(held_out))
    pixels, digits = load_digits(return_X_y=True)
    allowed = (np.arange(len(digits)) % 5 == 0) == held_out
    samples = [pixels[allowed & (digits == digit)].reshape(-1, 8, 8) / 16 for digit in range(10)]

    folder.mkdir(parents=True)
    rows = [("image", "labels")]
    for index in range(count):
        theme = THEMES[random.integers(len(THEMES))]
        shown = [digit for digit in theme if random.random() < 0.8]
        if not shown or random.random() < 0.3:
            shown.append(int(random.integers(10)))
        scene = Image.new("RGB", (SIZE, SIZE), tuple(random.integers(0, 60, 3).tolist()))
        for digit, cell in zip(shown, random.permutation(4), strict=False):
            ink = Image.fromarray((random.choice(samples[digit]) * 255).astype(np.uint8))
            corner = np.array(divmod(cell, 2)) * _CELL + random.integers(_CELL - _DIGIT + 1, size=2)
            colour = tuple(random.integers(150, 256, 3).tolist())
            scene.paste(colour, tuple(corner.tolist()), ink.resize((_DIGIT, _DIGIT)))
        scene.save(folder / f"scene-{index:04}.png")
        rows.append((f"scene-{index:04}.png", "|".join(NAMES[d] for d in sorted(set(shown)))))

    with (folder / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "labels.csv"
