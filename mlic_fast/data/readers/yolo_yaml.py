"""The images that a YOLO data set's YAML file gives each split, by Ultralytics' rules.

Such a file often holds the paths of another machine. Those are sought by their tails.
"""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from mlic_fast.data.images import files_under, is_image_name
from mlic_fast.data.names import listing
from mlic_fast.data.readers.common import Options, read_lines

_KEYS = {"train": "train", "validation": "val", "val": "val", "test": "test"}

Entries = dict[str, list[str]]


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
) -> dict[str, list[str] | None]:
    """Each split's images, or None if it is not here at all. ``base`` is the file's ``path``."""
    root = _root(file, base if isinstance(base, str) else "", entries, options.images)
    places = {entry: _place(entry, [root]) for own in entries.values() for entry in own}
    meant: dict[Path, str] = {}
    for entry, place in places.items():
        if place is not None and _plain(meant.setdefault(place, entry)) != _plain(entry):
            raise ValueError(
                f"{listing([meant[place], entry])} would both be {place}; correct them"
            )
    images: dict[str, list[str] | None] = {}
    for split, own in entries.items():
        found = [place for entry in own if (place := places[entry]) is not None]
        if found and (missing := [entry for entry in own if places[entry] is None]):
            raise ValueError(f"its split {split} lists {listing(missing)}, which is not in {root}")
        names = {name for place in found for name in _images(place, root, options.encoding)}
        images[split] = sorted(names) if found else None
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
        if len({tuple(p and p.resolve() for p in found[root]) for root in fitting}) > 1:
            choices = listing(os.path.abspath(root) for root in fitting)  # noqa: PTH100
            raise ValueError(f"its path: may be either of {choices}; choose one with --images")
        if fitting:
            return Path(os.path.abspath(fitting[0]))  # noqa: PTH100 (keeps links, drops "..")
    raise ValueError(
        f"it lists {listing(listed, 3)}, which is not in or near {given or home}; "
        "correct its path:, or name that folder with --images"
    )


def _plain(entry: str) -> PurePosixPath:
    return PurePosixPath(entry.replace("\\", "/"))


def _place(entry: str, roots: list[Path]) -> Path | None:
    """The entry as it is written, or else its longest tail that tells which split it is."""
    parts = _plain(entry).parts
    tails = [parts, *(parts[at:] for at in range(1, len(parts)) if parts[at:] != ("images",))]
    places = (root.joinpath(*tail) for tail in tails for root in roots)
    return next((Path(os.path.abspath(p)) for p in places if os.path.exists(p)), None)  # noqa: PTH100, PTH110


def _images(place: Path, root: Path, encoding: str) -> Iterator[str]:
    if place.is_dir():
        yield from filter(is_image_name, files_under(place))
        return

    @cache
    def folder(name: str) -> Path:
        roots = [place.parent] if name.split("/")[0] == "." else [root, place.parent, Path.cwd()]
        return _place(name, roots) or _place(Path(name).name, roots) or root / name

    for _, line in read_lines(place, encoding):
        if is_image_name(line):
            directory, _, name = line.replace("\\", "/").rpartition("/")
            yield f"{folder(directory)}/{name}"
