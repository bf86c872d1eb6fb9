"""Writing an image's tags beside it, without losing what is there."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mlic_fast._checks import check_choice
from mlic_fast._files import staged
from mlic_fast.data.images import is_image_name
from mlic_fast.data.names import name_key
from mlic_fast.data.tags import txt, xmp


class Change(NamedTuple):
    """``action`` is created, updated, unchanged, kept or failed. A failure has a ``reason``."""

    file: Path
    action: str
    added: Sequence[str] = ()
    removed: Sequence[str] = ()
    reason: str = ""


@dataclass
class Sidecars:
    """Writes each image's tags into a file beside it, at one stroke. The image is never opened.

    Attributes:
        kind: ``xmp`` or ``txt``.
        existing: What happens to a sidecar that is there: ``keep`` it as it is, ``merge`` the tags
            into it, or ``replace`` it. The default is to merge XMP and to keep text.
        adobe: Write ``photo.xmp`` in place of ``photo.jpg.xmp``.
        dry_run: Only say what would change.
    """

    kind: str
    existing: str | None = None
    adobe: bool = False
    dry_run: bool = False
    _shared: dict[Path, set[str]] = field(default_factory=dict, init=False, repr=False)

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
        for file in self._files(Path(image)):
            try:
                changes.append(self._write(Path(image), file, tags))
            except UnicodeError:
                changes.append(Change(file, "failed", reason="its text is not UTF-8"))
            except (ValueError, OSError) as error:
                reason = getattr(error, "strerror", None) or str(error)
                changes.append(Change(file, "failed", reason=reason))
        return changes

    def _files(self, image: Path) -> Iterator[Path]:
        """Every sidecar of this kind that it has, or else the one to create."""
        bases = [image.stem] if self.kind == "txt" else [image.name, image.stem]
        names = (f"{base}.{end}" for base in bases for end in (self.kind, self.kind.upper()))
        found = [file for file in map(image.with_name, names) if os.path.lexists(file)]
        if self.kind == "xmp" and not self.adobe:
            found = [file for file in found if not self._is_shared(file)]
        yield from found
        if not found or (self.adobe and all(file.stem != image.stem for file in found)):
            yield image.with_name(f"{image.stem if self.adobe else bases[0]}.{self.kind}")

    def _is_shared(self, file: Path) -> bool:
        """As ``photo.txt`` is, beside ``photo.jpg`` and ``photo.png``."""
        if file.parent not in self._shared:
            names = os.listdir(file.parent) if os.access(file.parent, os.R_OK) else ()  # noqa: PTH208
            stems = Counter(name.rpartition(".")[0] for name in names if is_image_name(name))
            self._shared[file.parent] = {stem for stem, count in stems.items() if count > 1}
        return file.stem in self._shared[file.parent]

    def _write(self, image: Path, file: Path, tags: list[str]) -> Change:
        if self._is_shared(file):
            raise ValueError(f"{image.name} would share it with another picture of that name")
        if (exists := os.path.lexists(file)) and self.existing == "keep":
            return Change(file, "kept")
        if exists and not file.is_file():
            raise ValueError("it is not a file")
        old = file.read_bytes() if exists else b""
        if self.kind == "xmp":
            had = (xmp.keywords(old) if old else None) or []
        else:
            had = txt.tags(old.decode("utf-8-sig"))
        replacing = self.existing == "replace"
        added, removed = _others(tags, had), _others(had, tags) if replacing else []
        if exists and not added and not removed:
            return Change(file, "unchanged")
        if exists and not (os.access(file, os.W_OK) and file.stat().st_mode & 0o222):
            raise ValueError("it is read-only")
        if self.kind == "xmp":
            new = xmp.with_keywords(old, added)
        else:
            new = txt.with_tags(*(("", tags) if replacing else (old.decode(), added))).encode()
        if not self.dry_run:
            _replace(file.resolve(), new, exists)
        return Change(file, "updated" if exists else "created", added, removed)


def _others(tags: list[str], known: list[str]) -> list[str]:
    keys = set(map(name_key, known))
    return [tag for tag in tags if name_key(tag) not in keys]


def _replace(file: Path, content: bytes, exists: bool) -> None:
    with staged(file.parent, durable=exists) as staging:  # a new file has nothing to lose
        (staging / file.name).write_bytes(content)
        if exists:
            shutil.copymode(file, staging / file.name)
