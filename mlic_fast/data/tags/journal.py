"""What `predict` wrote into files that cannot say so themselves: text sidecars and tables.

Each folder has a hidden file of JSON lines. The last line about a file counts.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlic_fast._fingerprint import fingerprint
from mlic_fast.data.tags.keywords import Record

FILE = ".mlic-fast-predictions.jsonl"
_LAYOUT = re.compile(rb'[\s",;]|\xef\xbb\xbf')  # what a spreadsheet changes by saving a table


class Journal:
    """Reads each folder's file once."""

    def __init__(self) -> None:
        self._folders: dict[Path, dict[str, dict[str, Any]]] = {}

    def record(self, sidecar: Path) -> Record | None:
        line = self._lines(sidecar.parent).get(sidecar.name, {})
        return Record(line["added"], line["labelled"]) if "added" in line else None

    def note_record(self, sidecar: Path, record: Record) -> None:
        self._append(sidecar, record._asdict())

    def is_uncorrected(self, table: Path) -> bool:
        digest = self._lines(table.parent).get(table.name, {}).get("digest")
        return digest is not None and digest == _digest(table)

    def note_table(self, table: Path, content: Path) -> None:
        """``content`` is about to become ``table``."""
        self._append(table, {"digest": _digest(content)})

    def _lines(self, folder: Path) -> dict[str, dict[str, Any]]:
        if folder not in self._folders:
            lines = self._folders[folder] = {}
            file = folder / FILE
            for text in file.read_bytes().splitlines() if file.is_file() else ():
                with suppress(
                    ValueError, KeyError, TypeError
                ):  # a kill cut it short, before its file was written
                    line = json.loads(text)
                    lines[line["file"]] = line
        return self._folders[folder]

    def _append(self, file: Path, facts: dict[str, Any]) -> None:
        line = self._lines(file.parent)[file.name] = {"file": file.name} | facts
        with (file.parent / FILE).open("a", encoding="ascii") as journal:
            journal.write(f"\n{json.dumps(line)}")


def _digest(table: Path) -> str:
    """Sorting the rows corrects nothing."""
    with table.open("rb") as file:
        return fingerprint(sorted(_LAYOUT.sub(b"", line) for line in file))
