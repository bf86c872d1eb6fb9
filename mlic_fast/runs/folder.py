"""The files of a run folder. ``docs/file-formats.md`` describes the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from mlic_fast import __version__, _upgrade
from mlic_fast._files import write_file
from mlic_fast._json import to_json
from mlic_fast._system import MAY_MAP

FORMAT_VERSION = 3
DESCRIPTION = "run.json"
WEIGHTS = "model.safetensors"
INT8 = "int8.safetensors"
TRAINING_IMAGES = "images.npy"
FAMILIAR = "familiar.safetensors"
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
    """The content of ``run.json``, in today's format."""
    return up_to_date(folder / DESCRIPTION, stored_description(folder))


def stored_description(folder: Path) -> dict[str, Any]:
    """The same as it was written, if this version can read it."""
    if not (folder / DESCRIPTION).is_file():
        why = f"it has no {DESCRIPTION}" if folder.exists() else "it does not exist"
        raise ValueError(f"{folder} is not a run folder: {why}")
    description = parsed(folder / DESCRIPTION, (folder / DESCRIPTION).read_bytes())
    _check_version(folder, description)
    summary = description.get("summary")
    for key in _SUMMARY:
        if not isinstance(summary, dict) or key not in summary:
            raise ValueError(f"{folder / DESCRIPTION} is damaged: it has no summary with {key!r}")
    return description


def amendable(folder: Path) -> dict[str, Any]:
    """The description as it is stored, unless training would write over a change to it."""
    description = stored_description(folder)
    if not description["summary"]["finished"]:
        raise ValueError(f"{folder} has not finished training; train --resume finishes it")
    return description


def up_to_date(file: Path, record: dict[str, Any]) -> dict[str, Any]:
    """The description or the checkpoint that was read from ``file``, in today's format."""
    _check_version(file.parent, record)
    try:
        return _upgrade.run_record(record)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{file} is damaged: {why}") from error


def _check_version(folder: Path, record: Mapping[str, Any]) -> None:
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
        if MAY_MAP and str(path).isprintable():  # safetensors maps no file whose name is not UTF-8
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


def write_json(path: Path, content: Any) -> None:
    write_file(path, f"{to_json(content, indent=2)}\n".encode())
