"""The latest audit of a run, which its report shows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlic_fast.data.names import listing
from mlic_fast.runs import folder as files


def write_audit(folder: Path, found: Mapping[str, Any]) -> None:
    suspects = [each | {"image": each["image"].absolute()} for each in found["suspects"]]
    pairs = [p | {"images": [i.absolute() for i in p["images"]]} for p in found["duplicates"]]
    files.write_json(folder / files.AUDIT, {**found, "suspects": suspects, "duplicates": pairs})


def read_audit(folder: Path) -> dict[str, Any] | None:
    path = folder / files.AUDIT
    return files.parsed(path, path.read_bytes()) if path.is_file() else None


def fault_of(pair: Mapping[str, Any]) -> str:
    """Why a pair of near-duplicates is listed."""
    faults = [f"only one has {listing(pair['disagree'], 3)}"] * bool(pair["disagree"])
    return "; ".join(faults + ["only one was trained on"] * bool(pair["cross_split"]))
