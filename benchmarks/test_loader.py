"""The host's share of loading training images: images per CPU second, and bytes in a batch."""

import time

import numpy as np
import pytest
import torch
from PIL import Image

from mlic_fast.data import Preprocessing, load_image, split_transform, train_transform

BATCH, ROUNDS = 16, 7
PREPROCESSING = Preprocessing(224)
SIZES = {"small": (500, 375), "full-size": (4000, 3000)}


def write_photograph(path, size, seed):
    """Detail at every scale and a little grain, so that it compresses as a photograph does."""
    random = np.random.default_rng(seed)
    image = Image.fromarray(random.integers(256, size=(3, 4, 3), dtype=np.uint8))
    for shrink in (64, 16, 4, 1):
        width, height = (side // shrink for side in size)
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
        detail = 5 * shrink**0.4 * random.standard_normal((height, width, 1), dtype=np.float32)
        image = Image.fromarray((pixels + detail).clip(0, 255).astype(np.uint8))
    image.save(path, quality=90)
    return path


def whole_on_the_host(paths, seeds, transform):
    """A float32 batch from `train_transform`, made as `ImageBatches` makes it."""
    images = []
    for path, seed in zip(paths, seeds, strict=True):
        torch.default_generator.manual_seed(seed)
        images.append(transform(load_image(path, min_side=PREPROCESSING.size)))
    return [torch.stack(images).contiguous(memory_format=torch.channels_last)]


def measure(paths, rounds):
    """By loader, its images per CPU second in its median round, and its bytes in a batch."""
    transform = train_transform(PREPROCESSING, "crop_flip")
    loaders = {
        "split_transform": split_transform(PREPROCESSING, "crop_flip")[0],
        "train_transform": lambda *batch: whole_on_the_host(*batch, transform),
    }
    batches = [range(start, start + BATCH) for start in range(0, len(paths), BATCH)]
    seconds, sizes = {name: [] for name in loaders}, {}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a loader's worker
    try:
        for turn in range(rounds + 1):  # the first round warms up, and is not counted
            for name, loader in loaders.items():
                start = time.process_time()
                for rows in batches:
                    batch = loader([paths[i] for i in rows], [turn * len(paths) + i for i in rows])
                seconds[name].append(time.process_time() - start)
                sizes[name] = sum(part.nbytes for part in batch)
    finally:
        torch.set_num_threads(threads)
    return {name: len(paths) / float(np.median(s[1:])) for name, s in seconds.items()}, sizes


@pytest.mark.parametrize("kind", SIZES)
def test_loader(benchmark, results, quick, tmp_path, kind):
    if quick and kind != "small":
        pytest.skip("a quick run loads small images")
    files, count = (BATCH, BATCH if quick else 8 * BATCH) if kind == "small" else (2, BATCH)
    paths = [write_photograph(tmp_path / f"{i}.jpg", SIZES[kind], i) for i in range(files)]
    arguments = paths * (count // files), 1 if quick else ROUNDS
    rates, sizes = benchmark.pedantic(measure, arguments, rounds=1)

    row = {
        "section": "loading",
        "op": "crop_flip at 224 px",
        "shape": "{} JPEG, {:,} × {:,}".format(kind, *SIZES[kind]),
        "file_kb": round(paths[0].stat().st_size / 1e3),
        "images_per_cpu_second": {name: round(rate, 1) for name, rate in rates.items()},
        "batch_bytes": sizes,
        "speedup": round(rates["split_transform"] / rates["train_transform"], 2),
    }
    benchmark.extra_info.update(row)
    results.add(row)
    assert sizes["split_transform"] / sizes["train_transform"] == pytest.approx(0.25, abs=1e-4)
