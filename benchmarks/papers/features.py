"""A frozen backbone's features, computed once for all the runs that read them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor

import mlic_fast as mf
from benchmarks.papers.sets import COCO, VOC, Sets
from mlic_fast._files import staged
from mlic_fast.inference import devices, hardware
from mlic_fast.inference.engines.in_torch import TorchExtractor
from mlic_fast.inference.scoring import preprocessing_for

BACKBONE = "resnet50.tv_in1k"
SIZES = {VOC: 448, COCO: 256}
KINDS = {"max": 0, "avg": 1, "map": slice(2, None)}
"""Where each lies among an image's vectors. The map is averaged down to at most 8 a side."""


def frozen(sets: Sets, name: str, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Those of the training set and of the test set."""
    train, test = sets.pair(name)
    file = sets.work / f"{name}.npy"
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            model = mf.create_model("linear", 1, backbone=BACKBONE)
            extract(model, [*train.paths, *test.paths], SIZES[name], file)
    values = np.load(file, "r")[:, KINDS[kind]]
    values = values if kind == "map" else values.astype(np.float32)
    return values[: len(train)], values[len(train) :]


def extract(model: mf.models.Model, paths: Sequence[Path], size: int, file: Path) -> None:
    """Write [N, vectors, D] float16. The backbone runs in 16 bits where the hardware has them."""
    hardware.place(model.eval(), device := devices.default_device())
    extractor = TorchExtractor(
        model=model,
        head=model.head,
        preprocessing=preprocessing_for(model, size),
        batch_size=4,
        autocast=hardware.half_precision(device),
    )
    with staged(file.parent, durable=False) as staging:
        out = None
        for rows, batch in extractor.outputs(_vectors, paths, range(len(paths))):
            if out is None:
                shape = len(paths), *batch.shape[1:]
                out = np.lib.format.open_memmap(staging / file.name, "w+", np.float16, shape)
            out[rows] = batch.numpy()


def _vectors(maps: Tensor) -> Tensor:
    maps = maps.float()
    coarse = F.avg_pool2d(maps, -(-maps.shape[2] // 8)).flatten(2).mT
    return torch.cat([maps.amax((2, 3))[:, None], maps.mean((2, 3))[:, None], coarse], 1)
