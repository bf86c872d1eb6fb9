"""The files of a run folder. ``docs/run-folder.md`` describes the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from mlic_fast import __version__

FORMAT_VERSION = 2
DESCRIPTION = "run.json"
WEIGHTS = "model.safetensors"
INT8 = "int8.safetensors"
TRAINING_IMAGES = "images.npy"
AUDIT = "audit.json"
AUDIT_TABLE = "audit.csv"
HISTORY = "metrics.jsonl"
SCORES = "evaluation.safetensors"
SCORED_IMAGES = "evaluation.json"
SCORED_ROWS = "evaluation.npy"
CHECKPOINTS = ("checkpoint.pt", "checkpoint.previous.pt")
TENSORBOARD = "tensorboard"
_SUMMARY = (
    *("finished", "epoch", "weights", "metrics", "test_metrics", "seconds", "notes"),
    *("train_images", "validation_images", "test_images"),
)


def read_description(folder: Path) -> dict[str, Any]:
    """The content of ``run.json``, if this version can read it."""
    if not (folder / DESCRIPTION).is_file():
        why = f"it has no {DESCRIPTION}" if folder.exists() else "it does not exist"
        raise ValueError(f"{folder} is not a run folder: {why}")
    description = parsed(folder / DESCRIPTION, (folder / DESCRIPTION).read_bytes())
    check_version(folder, description)
    summary = description.get("summary")
    for key in _SUMMARY:
        if not isinstance(summary, dict) or key not in summary:
            raise ValueError(f"{folder / DESCRIPTION} is damaged: it has no summary with {key!r}")
    return description


def check_version(folder: Path, record: Mapping[str, Any]) -> None:
    version = record.get("format_version")
    if type(version) is not int:
        raise ValueError(f"{folder} is not a run folder: its files have no format_version")
    if not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {version}, and mlic_fast {__version__} reads versions "
            f"1 to {FORMAT_VERSION}: upgrade mlic_fast"
        )


def read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.is_file():  # opening a pipe would wait for ever
        raise ValueError(f"{path} is missing or damaged: it is not a file")
    try:
        if str(path).isprintable():  # safetensors maps no file whose name is not UTF-8
            return safetensors.torch.load_file(path)
        return safetensors.torch.load(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{path} is missing or damaged: {error}") from error


def read_history(folder: Path) -> list[dict[str, Any]]:
    path = folder / HISTORY
    # What follows the last line break is nothing, or a line that is still being written.
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    return [parsed(path, line) for line in lines]


def parsed(path: Path, text: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
