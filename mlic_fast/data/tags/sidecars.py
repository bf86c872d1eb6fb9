"""Writing an image's tags beside it, without losing what is there."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mlic_fast._checks import check_choice
from mlic_fast._files import PARTIAL, remove_partial, replace_content
from mlic_fast.data.images import is_image_name
from mlic_fast.data.tags import txt, xmp
from mlic_fast.data.tags.journal import Journal
from mlic_fast.data.tags.keywords import Record, others


class Change(NamedTuple):
    """``action`` is created, updated, unchanged, kept or failed. A failure has a ``reason``."""

    file: Path
    action: str
    added: Sequence[str] = ()
    removed: Sequence[str] = ()
    reason: str = ""


class _Edit(NamedTuple):
    content: bytes | None  # None leaves the file as it is
    added: Sequence[str]
    removed: Sequence[str] = ()
    record: Record | None = None  # for the journal


@dataclass
class Sidecars:
    """Writes each image's tags into a file beside it, at one stroke, and records them as predicted.

    Attributes:
        kind: ``xmp`` or ``txt``.
        existing: What happens to a sidecar that is there: ``keep`` it as it is, ``merge`` the tags
            into it, or ``replace`` it. The default is to merge XMP and to keep text.
        adobe: Write ``photo.xmp`` in place of ``photo.jpg.xmp``.
        dry_run: Only say what would change.
        for_all: Also create one for an image with no tags.
    """

    kind: str
    existing: str | None = None
    adobe: bool = False
    dry_run: bool = False
    for_all: bool = True
    _shared: dict[str, set[str]] = field(default_factory=dict, init=False, repr=False)
    _capitals: set[str] = field(default_factory=set, init=False, repr=False)
    _journal: Journal = field(default_factory=Journal, init=False, repr=False)
    _started: float = field(default_factory=time.time, init=False, repr=False)

    def __post_init__(self) -> None:
        check_choice("--write", self.kind, ("xmp", "txt"))
        self.existing = self.existing or ("merge" if self.kind == "xmp" else "keep")
        check_choice("--existing", self.existing, ("keep", "merge", "replace"))
        if self.kind == "xmp" and self.existing == "replace":
            raise ValueError("an XMP sidecar may hold edits and keywords, so it is never replaced")
        if self.adobe and self.kind != "xmp":
            raise ValueError("--adobe goes with --write xmp")

    def write(self, image: str | os.PathLike[str], tags: Iterable[str]) -> list[Change]:
        """What happened to each of the image's sidecars. One that is at fault is left alone."""
        changes, tags = [], list(tags)
        image = image if isinstance(image, Path) else Path(image)
        if ".parquet" in str(image).lower() and not image.parent.is_dir():
            raise ValueError("a picture inside a Parquet file can have no sidecar; use --table")
        for name, exists in self._files(image).items():
            if not (exists or tags or self.for_all):
                continue
            file = image.with_name(name)
            try:
                changes.append(self._write(image, file, tags, exists))
            except UnicodeError:
                changes.append(Change(file, "failed", reason="its text is not UTF-8"))
            except (ValueError, OSError) as error:
                reason = getattr(error, "strerror", None) or str(error)
                changes.append(Change(file, "failed", reason=reason))
        return changes

    def _files(self, image: Path) -> dict[str, bool]:
        """Every sidecar of this kind that it has, or else the one to create: does it exist?"""
        whole, stem, kind = image.name, image.stem, self.kind
        folder = str(image).removesuffix(whole)
        shared = stem in self._shared_stems(folder)
        bases = [whole] if shared and not self.adobe and kind == "xmp" else [whole, stem]
        found = [name for base in bases for name in self._spellings(folder, base)]
        files = dict.fromkeys(found, True)
        if not found or (self.adobe and all(name[:-4] != stem for name in found)):
            files[f"{stem if self.adobe or kind == 'txt' else whole}.{kind}"] = False
        return files

    def _spellings(self, folder: str, base: str) -> list[str]:
        """Which of ``base.xmp`` and ``base.XMP`` exist. A disk that ignores case has only one."""
        small, large = f"{base}.{self.kind}", f"{base}.{self.kind.upper()}"
        found = [name for name in (small, large) if os.path.lexists(folder + name)]
        if len(found) == 2 and os.path.samestat(*(os.lstat(folder + name) for name in found)):
            return [large if folder + large in self._capitals else small]
        return found

    def _shared_stems(self, folder: str) -> set[str]:
        """As ``photo`` is, of ``photo.jpg`` and ``photo.png``. It also clears what a kill left."""
        if folder not in self._shared:
            place = Path(folder)
            names = os.listdir(place) if place.is_dir() and os.access(place, os.R_OK) else ()  # noqa: PTH208
            stems = Counter(name.rpartition(".")[0] for name in names if is_image_name(name))
            self._shared[folder] = {stem for stem, count in stems.items() if count > 1}
            self._capitals.update(folder + n for n in names if n.endswith(self.kind.upper()))
            if not self.dry_run and any(name.endswith(PARTIAL) for name in names):
                remove_partial(place, before=self._started, holding=(".xmp", ".txt"))
        return self._shared[folder]

    def _write(self, image: Path, file: Path, tags: list[str], exists: bool) -> Change:
        if file.name[:-4] in self._shared[str(image).removesuffix(image.name)]:
            raise ValueError(f"{image.name} would share it with another picture of that name")
        if exists and self.existing == "keep":
            return Change(file, "kept")
        if exists and not file.is_file():
            raise ValueError("it is not a file")
        old = file.read_bytes() if exists else b""
        if self.kind == "xmp":
            edit = _Edit(*xmp.with_tags(old, tags, image))
        else:
            edit = self._text(file, old.decode() if exists else None, tags)
        if edit.content is None:
            return Change(file, "unchanged")
        if exists and not (os.access(file, os.W_OK) and file.stat().st_mode & 0o222):
            raise ValueError("it is read-only")
        if not self.dry_run:
            if edit.record is not None:  # first, so that no kill leaves a prediction unrecorded
                self._journal.note_record(file, edit.record)
            replace_content(file.resolve(), edit.content)
        return Change(file, "updated" if exists else "created", edit.added, edit.removed)

    def _text(self, file: Path, old: str | None, tags: list[str]) -> _Edit:
        had = txt.tags((old or "").removeprefix("\ufeff"))
        if had and txt.BOX.fullmatch(had[0]):
            raise ValueError("it holds YOLO's boxes")
        record = Record([], False) if old is None else self._journal.record(file)
        record = record or Record([], True)
        tags = others(tags, deleted := others(record.added, had))
        added, replacing = others(tags, had), self.existing == "replace"
        removed = others(had, tags) if replacing else []
        if old is not None and not added and not removed:
            return _Edit(None, [])
        if replacing:
            text, record = txt.with_tags("", tags), Record([*deleted, *tags], False)
        else:
            text = txt.with_tags(old or "", added)
            record = Record([*record.added, *added], record.labelled)
        return _Edit(text.encode(), added, removed, record)
