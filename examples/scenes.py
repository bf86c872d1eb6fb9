"""Draws pictures to try the tutorial on: python examples/scenes.py FOLDER

FOLDER gets 300 pictures with a labels.csv, and 40 more without labels in FOLDER/new. As in any real
set, a few labels are wrong: every 60th picture has its tree added or left out.
"""

import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

WIDTH, HEIGHT, SHORE, WATER = 640, 480, 250, 350
Draw = ImageDraw.ImageDraw


def colour(*middle: int) -> tuple[int, ...]:
    return tuple(min(255, max(0, value + random.randint(-22, 22))) for value in middle)


def sun(draw: Draw, x: int) -> None:
    draw.circle((x, random.randint(55, 110)), random.randint(30, 45), colour(255, 215, 60))


def cloud(draw: Draw, x: int) -> None:
    y = random.randint(60, 120)
    for dx, dy, radius in (-42, 8, 24), (-14, -8, 34), (20, -2, 29), (46, 10, 21), (0, 12, 22):
        draw.circle((x + dx, y + dy), radius, "white")


def tree(draw: Draw, x: int) -> None:
    y, leaves = random.randint(SHORE + 30, WATER - 15), colour(35, 110, 55)
    draw.rectangle((x - 9, y - 70, x + 9, y), colour(105, 70, 40))
    for dx, dy in (-26, -80), (26, -80), (0, -112):
        draw.circle((x + dx, y + dy), 36, leaves)


def house(draw: Draw, x: int) -> None:
    y = random.randint(SHORE + 30, WATER - 15)
    draw.rectangle((x - 55, y - 75, x + 55, y), colour(235, 220, 190))
    draw.polygon([(x - 68, y - 75), (x, y - 128), (x + 68, y - 75)], colour(175, 60, 50))
    draw.rectangle((x - 35, y - 48, x - 10, y), colour(95, 60, 40))
    draw.rectangle((x + 10, y - 55, x + 38, y - 28), colour(110, 170, 220))


def boat(draw: Draw, x: int) -> None:
    y = random.randint(WATER + 70, HEIGHT - 20)
    hull = [(x - 62, y - 24), (x + 62, y - 24), (x + 40, y), (x - 44, y)]
    draw.polygon(hull, colour(120, 65, 40))
    draw.polygon([(x + 3, y - 30), (x + 3, y - 118), (x + 55, y - 30)], "white")
    draw.polygon([(x - 3, y - 30), (x - 3, y - 100), (x - 42, y - 30)], colour(235, 120, 80))


def scene(path: Path) -> set[str]:
    picture = Image.new("RGB", (WIDTH, HEIGHT), colour(150, 200, 240))
    draw, shown = ImageDraw.Draw(picture), set()
    draw.rectangle((0, SHORE, WIDTH, WATER), colour(125, 180, 95))
    draw.rectangle((0, WATER, WIDTH, HEIGHT), colour(60, 125, 190))
    for things in (sun, cloud), (house, tree), (boat,):
        for thing, x in zip(things, random.sample(range(100, 600, 145), 2), strict=False):
            if random.random() < 0.45:
                thing(draw, x + random.randint(-10, 10))
                shown.add(thing.__name__)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.resize((WIDTH // 2, HEIGHT // 2)).save(path, quality=90)
    return shown


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    random.seed(0)
    rows = ["image,labels"]
    for number in range(1, 301):
        slip = set() if number % 60 else {"tree"}
        labels = scene(folder / f"labelled/{number:03}.jpg") ^ slip
        rows.append(f"labelled/{number:03}.jpg,{'|'.join(sorted(labels))}")
    (folder / "labels.csv").write_text("\n".join(rows) + "\n")
    for number in range(301, 341):
        scene(folder / f"new/{number}.jpg")
    print(f"Wrote {folder / 'labels.csv'} and {folder / 'new'}.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "scenes"))
