"""The images that a YOLO data set's YAML file gives each split, by Ultralytics' rules.

Such a file often holds the paths of another machine. Those are sought by their tails.
"""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from mlic_fast._system import slashed
from mlic_fast.data.images import files_under, is_image_name
from mlic_fast.data.names import listing
from mlic_fast.data.readers.common import Options, read_lines

_KEYS = {"train": "train", "valid": "val", "validation": "val", "val": "val", "test": "test"}

Entries = dict[str, list[str]]


class _Place(NamedTuple):
    path: Path
    written: PurePosixPath
    moved: bool  # whether only a tail of that was found


def entries_of(keys: dict[str, Any]) -> Entries:
    """Each split's folders and list files, as they are written."""
    entries = {}
    for key, split in _KEYS.items():
        own = value if isinstance(value := keys.get(key, ""), list) else [value]
        if not all(isinstance(entry, str) for entry in own):
            raise ValueError(f"its {key}: must be a folder, a text file, or a list of those")
        if own := [entry for entry in own if entry not in ("", "~", "null")]:
            entries[split] = own
    return entries


def listed_images(
    file: Path, base: Any, entries: Entries, options: Options
) -> dict[str, list[str]]:
    """Each split's images, and none if it is not here at all. ``base`` is the file's ``path``."""
    root = _root(file, base if isinstance(base, str) else "", entries, options.images)
    images: dict[str, list[str]] = {}
    firsts: dict[str, tuple[str, _Place]] = {}
    for split, own in entries.items():
        found = {entry: place for entry in own if (place := _place(entry, [root]))}
        if found and (missing := [entry for entry in own if entry not in found]):
            raise ValueError(f"its split {split} lists {listing(missing)}, which is not in {root}")
        names = dict(pair for p in found.values() for pair in _images(p, root, options.encoding))
        for name, place in names.items():
            other, first = firsts.setdefault(name, (split, place))
            if other != split and first.written != place.written and (first.moved or place.moved):
                raise ValueError(
                    f"{listing([str(first.written), str(place.written)])}, of {other} and {split}, "
                    f"would both be found at {name}; correct those paths"
                )
        images[split] = sorted(names)
    return images


def _root(file: Path, base: str, entries: Entries, given: Path | None) -> Path:
    """Ultralytics counts a relative ``path`` from the working folder, or from its own."""
    home, named = file.parent, Path(base).expanduser()
    stated = [home / named, *([named.absolute()] if base else [])]
    others = [home / "datasets" / named, home / named.name, home]
    listed = [entry for own in entries.values() for entry in own]
    for group in [[given.absolute()]] if given else [stated, *([root] for root in others)]:
        found = {root: [_place(entry, [root]) for entry in listed] for root in group}
        fitting = [root for root, places in found.items() if any(places)]
        if len({tuple(p and p.path.resolve() for p in found[root]) for root in fitting}) > 1:
            choices = listing(os.path.abspath(root) for root in fitting)  # noqa: PTH100
            raise ValueError(f"its path: may be either of {choices}; choose one with --images")
        if fitting:
            return Path(os.path.abspath(fitting[0]))  # noqa: PTH100 (keeps links, drops "..")
    raise ValueError(
        f"it lists {listing(listed, 3)}, which is not in or near {given or home}; "
        "correct its path:, or name that folder with --images"
    )


def _place(entry: str, roots: list[Path]) -> _Place | None:
    """The entry as it is written, or else its longest tail that is more than ``images``."""
    parts = (written := PurePosixPath(entry.replace("\\", "/"))).parts
    for start in range(max(len(parts) - (parts[1:][-1:] == ("images",)), 1)):
        for path in (root.joinpath(*parts[start:]) for root in roots):
            if os.path.exists(path):  # noqa: PTH110 (never raises)
                return _Place(Path(os.path.abspath(path)), written, start > 0)  # noqa: PTH100
    return None


def _images(place: _Place, root: Path, encoding: str) -> Iterator[tuple[str, _Place]]:
    """Each with the place of the folder through which it was found."""
    if place.path.is_dir():
        yield from ((name, place) for name in files_under(place.path) if is_image_name(name))
        return

    @cache
    def folder(name: str) -> _Place:
        home, written = place.path.parent, PurePosixPath(name)
        roots = [home] if name.split("/")[0] == "." else [root, home, Path.cwd()]
        if found := _place(name, roots):
            return found
        last = _place(written.name, roots)
        return _Place(last.path if last else root / name, written, True)

    for _, line in read_lines(place.path, encoding):
        if is_image_name(line):
            directory, _, name = line.replace("\\", "/").rpartition("/")
            yield f"{slashed(folder(directory).path)}/{name}", folder(directory)
