"""Reading the checkpoints from which a stopped run goes on."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from mlic_fast.runs import folder as files


def newest_checkpoint(folder: Path) -> tuple[dict[str, Any] | None, list[Path]]:
    """The newest whole checkpoint, if one was ever written, and the damaged ones after it."""
    damaged: list[Path] = []
    for path in filter(Path.exists, (folder / name for name in files.CHECKPOINTS)):
        if (checkpoint := _read(path)) is not None:
            return files.up_to_date(path, checkpoint), damaged
        damaged.append(path)
    if damaged:
        raise ValueError(
            f"{damaged[0]} is damaged, and there is no good checkpoint before it. "
            f"Delete {' and '.join(path.name for path in damaged)} to train from the beginning"
        )
    return None, []


def _read(path: Path) -> dict[str, Any] | None:
    """What the file holds, or None if it is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch.load itself skips the checksums
                return None
        return torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, ValueError, EOFError):
        return None
