"""An audited label set as a table to correct, with the doubtful images first."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlic_fast._progress import Note, unnoted
from mlic_fast.data import LabelSet
from mlic_fast.data.tags.table import write_label_set


def write_audit_table(
    path: str | os.PathLike[str], data: LabelSet, found: Mapping[str, Any], *, note: Note = unnoted
) -> None:
    """Write all of ``data`` as a CSV file that ``train`` reads, with a column of what to check.

    Args:
        path: The ``.csv`` file. One that is there is kept as a copy.
        found: What `audit` returned for ``data``.
    """
    remarks: dict[Path, list[str]] = {}
    for each in found["suspects"]:
        question = f"{'remove' if each['given'] else 'add'} {each['label']}?"
        remarks.setdefault(each["image"], []).append(f"{question} ({each['probability']:.2f})")
    for pair in found["duplicates"]:
        for image, other in (pair["images"], pair["images"][::-1]):
            remarks.setdefault(image, []).append(f"looks like {other.name}.")
    # Row i of precomputed features belongs to row i of the table, so no row may then move.
    joined = {image: " ".join(each) for image, each in remarks.items()}
    write_label_set(path, data, joined, in_order=found.get("on_features", False), note=note)
