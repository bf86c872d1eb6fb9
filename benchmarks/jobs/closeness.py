"""How far the default's two shortcuts, int8 and reduced decoding, move a run's answers."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

import mlic_fast as mf
from benchmarks.jobs.commands import points
from benchmarks.jobs.measures import Rows
from mlic_fast.inference import Run

Change = Callable[[Image.Image], Image.Image]
KINDS: dict[str, Change] = {
    "photographs": lambda image: image,
    "grey photographs": ImageOps.grayscale,
    "saturated photographs": lambda image: ImageEnhance.Color(image).enhance(4),
    "photographs in a white frame": lambda image: ImageOps.expand(image, image.width // 4, "white"),
}
_AT_ONCE = 100


def beside_float32(folder: Path, test: mf.LabelSet) -> Rows:
    """The fused transformer beside ONNX Runtime in float32, on each kind of picture."""
    fused, exact = (mf.load(folder, engine=engine) for engine in ("fused", "onnx"))
    for kind, change in KINDS.items():
        ours, true = (_decoded_whole(run, test, change) for run in (fused, exact))
        yield _compared(f"int8, {kind}", ours, true, fused.cuts, test)


def beside_whole_decoding(train: mf.LabelSet, test: mf.LabelSet, **settings: Any) -> Rows:
    """Both sides are in float32. Only the files that are large enough to be reduced count."""
    with tempfile.TemporaryDirectory() as folder:
        mf.training.train(train, folder, mf.training.load_recipe(**settings))
        run = mf.load(folder, engine="onnx")
        test = test.subset([at for at, path in enumerate(test.paths) if _is_reduced(path, run)])
        ours, true = run.logits(test.paths), _decoded_whole(run, test, KINDS["photographs"])
    yield _compared(f"Reduced decoding, at {run.preprocessing.size} px", ours, true, run.cuts, test)


def _is_reduced(path: Path, run: Run) -> bool:
    return mf.load_image(path, min_side=run.preprocessing.min_side).size != mf.load_image(path).size


def _decoded_whole(run: Run, test: mf.LabelSet, change: Change) -> Tensor:
    parts = (test.paths[start : start + _AT_ONCE] for start in range(0, len(test), _AT_ONCE))
    return torch.cat([run.logits([change(mf.load_image(path)) for path in part]) for part in parts])


def _compared(
    shortcut: str, ours: Tensor, true: Tensor, cuts: Tensor, test: mf.LabelSet
) -> dict[str, Any]:
    moved = (ours.sigmoid() - true.sigmoid()).abs().amax(1)
    return {
        "shortcut": shortcut,
        "images": len(test),
        "mAP": [points(ours, test), points(true, test)],
        "changed": float(((ours > cuts) != (true > cuts)).any(1).float().mean()),
        "moved": [float(moved.median()), float(moved.max())],
    }
