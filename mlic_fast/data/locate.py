"""From the image names in a label file to files on disk."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple, overload
from urllib.parse import unquote

from mlic_fast._embedded import is_file
from mlic_fast.data.images import IMAGE_SUFFIXES, is_hidden
from mlic_fast.data.names import listing, name_key

_PROBES = 32
_MAX_FOLDERS = 5_000
_IMAGE_FOLDER = re.compile(r"image|img|photo|picture|^pics?$|^jpe?gs?$", re.IGNORECASE)
SPLIT_FOLDER = re.compile(r"(train|val|test)(ing|id|idate|idation)?[\d_-]*", re.IGNORECASE)
# How Label Studio names a file that it serves from a folder, and one that was uploaded to it.
_SERVED = re.compile(
    r".*?/data/local-files/\?d=(.+)|.*?(?:/data/|\?filepath=)upload/(?:\d+/)?([0-9a-f]{8}-(.+))"
)


class _Names:
    """All the image names of a label file, which tell when a match would be another row's."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._counts: dict[tuple[int, bool], Counter[str]] = {}

    def ending_in(self, tail: Sequence[str], *, folders: bool = False) -> int:
        """How many different names end in these parts, or have them as their last ``folders``."""
        depth = len(tail)
        if (depth, folders) not in self._counts:
            paths = (parts[: len(parts) - folders] for parts in set(map(_parts, self._names)))
            self._counts[depth, folders] = Counter(_key(parts[-depth:]) for parts in paths)
        return self._counts[depth, folders][_key(tail)]

    @cached_property
    def uploads(self) -> Counter[str]:
        """How many of the files that were uploaded to Label Studio had each name before."""
        return Counter(found[3] for found in map(_served, set(self._names)) if found and found[3])


def _served(name: str) -> re.Match[str] | None:
    return _SERVED.fullmatch(unquote(name)) if "upload" in name or "local-files" in name else None


def _as_uploaded(name: str) -> str:
    """The key of a name as Django stores it: with _ for a space, and with no other signs."""
    return re.sub(r"[^-\w.]", "", name_key(name.strip().replace(" ", "_")))


def _parts(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))


def _depth(parts: Sequence[str]) -> int:
    """A step up says nothing about which file is meant."""
    return len(parts) - parts.count("..")


def _key(parts: Sequence[str]) -> str:
    return name_key("/".join(parts))


class _Finder:
    """Finds names under some folders. A directory is listed once, and only after a miss."""

    def __init__(self, folders: Sequence[Path], names: _Names) -> None:
        self.folders, self._names = folders, names
        self._listings: dict[tuple[str, ...], dict[str, str]] = {}

    def match(self, name: str) -> tuple[int, Path] | None:
        """The file that the longest tail of the name leads to, and that tail's number of parts."""
        if (found := self._match(name)) or not (served := _served(name)):
            return found
        if (found := self._match(served[1] or served[2])) or served[1]:
            return found
        files = self._uploaded.get(_as_uploaded(served[3]), [])
        return (1, Path(files[0])) if len(files) == self._names.uploads[served[3]] == 1 else None

    @cached_property
    def _uploaded(self) -> dict[str, list[str]]:
        files: dict[str, list[str]] = {}
        for entry in (entry for folder in self.folders for entry in _entries(folder)):
            files.setdefault(_as_uploaded(entry.name), []).append(entry.path)
        return files

    def _match(self, name: str) -> tuple[int, Path] | None:
        parts = _parts(name)
        for spelling in (name, name.replace("\\", "/")):
            if is_file(exact := self.folders[0] / spelling):
                return _depth(parts), exact
        places = [parts[at:-1] for at, part in enumerate(parts) if not at or part != ".."]
        if name.startswith("/") and len(parts) > 1:
            places.insert(0, ("/", *parts[:-1]))
        for place in places:
            if place and place[0] not in self._subfolders:
                continue
            if place not in self._listings:
                self._listings[place] = self._list(Path(*place))
            if found := self._listings[place].get(name_key(parts[-1])):
                depth, file = min(len(place) + 1, _depth(parts)), Path(found)
                return None if self._is_anothers(parts, depth, file) else (depth, file)
            if self._listings[place] and place[:1] not in (("/",), ("..",)):
                break  # its folder of images is here, so the image is missing from there
        return None

    @cached_property
    def _subfolders(self) -> set[str]:
        return {"/", "..", *(e.name for f in self.folders for e in _entries(f) if e.is_dir())}

    def _is_anothers(self, parts: tuple[str, ...], depth: int, file: Path) -> bool:
        """Whether another row has as good a claim to ``file``, or to its folder."""
        names, (*place, base) = self._names, parts[-depth:]
        if parts == (file.stem,):  # the usual id needs no look at the other names
            return False
        if names.ending_in(parts[-depth:]) > 1:
            return True
        own = file.stem, file.name
        by_number = name_key(base) not in map(name_key, own)
        if by_number and any(names.ending_in([*place, spelling]) for spelling in own):
            return True
        if depth == _depth(parts) or depth > len(file.parents):
            return False
        # The row says cats/1.jpg, this is dogs/1.jpg, and other rows know the folder dogs.
        actual, said = file.parents[depth - 1].name, parts[-depth - 1]
        if all(splits := [SPLIT_FOLDER.fullmatch(folder) for folder in (actual, said)]):
            return len({split[1].lower() for split in splits if split}) > 1
        is_other = name_key(actual) != name_key(said)
        return is_other and bool(names.ending_in([actual, *place], folders=True))

    def _list(self, directory: Path) -> dict[str, str]:
        """Each image by the key of its name, then by its stem, then by its number without zeros."""
        by_suffix: dict[str, list[tuple[str, str]]] = {suffix: [] for suffix in IMAGE_SUFFIXES}
        for folder in self.folders:
            for entry in _entries(folder / directory):
                stem, dot, suffix = name_key(entry.name).rpartition(".")
                if dot + suffix in by_suffix and not entry.is_dir():
                    by_suffix[dot + suffix].append((stem, entry.path))
        names, stems, numbers = {}, {}, {}
        for suffix in reversed(IMAGE_SUFFIXES):  # a photograph wins over a mask of the same stem
            for stem, path in by_suffix[suffix]:
                names[stem + suffix] = stems[stem] = path
                if stem.isdecimal():  # a spreadsheet turns the id 000048 into 48
                    numbers[stem.lstrip("0") or "0"] = path
        return numbers | stems | names


class ImagePaths(Sequence[Path]):
    """Image files, each looked up when asked for, so that a million names cost no disk access.

    An image that cannot be found gives the path at which it was expected.
    """

    def __init__(self, names: list[str], finder: _Finder | list[_Finder | None] | None) -> None:
        """``finder`` is one for all names, or one for each. With None, a name is the path."""
        self._names = names
        self._finders = finder if isinstance(finder, list) else [finder] * len(names)

    def __len__(self) -> int:
        return len(self._names)

    @overload
    def __getitem__(self, index: int) -> Path: ...
    @overload
    def __getitem__(self, index: slice) -> "ImagePaths": ...
    def __getitem__(self, index: int | slice) -> "Path | ImagePaths":
        if isinstance(index, slice):
            return ImagePaths(self._names[index], self._finders[index])
        name, finder = self._names[index], self._finders[index]
        if finder is None:
            return Path(name)
        found = finder.match(name)
        return found[1] if found else finder.folders[0] / name.replace("\\", "/")

    def __add__(self, other: "ImagePaths") -> "ImagePaths":
        if not isinstance(other, ImagePaths):
            return NotImplemented
        return ImagePaths(self._names + other._names, self._finders + other._finders)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"ImagePaths({listing(self._names, 3)})"

    @property
    def written(self) -> list[str]:
        """The names as their source gives them, which takes no look at the disk."""
        return list(self._names)

    def take(self, indices: Iterable[int]) -> "ImagePaths":
        """The paths at these indices."""
        indices = list(indices)
        return ImagePaths([self._names[i] for i in indices], [self._finders[i] for i in indices])


class _Choice(NamedTuple):
    """``hits`` probes are found in ``folders``, by tails of ``depth`` parts in all.

    Of those, ``whole`` are found by their whole names. ``rivals`` are folders that fit equally.
    """

    hits: int
    depth: int
    folders: list[Path]
    whole: int = 0
    rivals: Sequence[Path] = ()


def locate(
    names: list[str], source: Path, images: Path | None, whole: Sequence[str] | None = None
) -> tuple[ImagePaths, str]:
    """Choose the folder that holds the named images, by trying a few of them.

    Args:
        names: Image names as the label file gives them.
        source: The label file.
        images: A folder to search instead of the label file's surroundings.
        whole: All the file's names, if ``names`` are those of one split.

    Returns:
        The paths, and a note that says where they are.
    """
    home = Path(os.path.abspath(images or source.parent))  # noqa: PTH100 (keeps links, drops "..")
    probes = names[:: len(names) // _PROBES + 1]
    known, best = _Names(whole or names), _Choice(0, 0, [home])
    for group in _surroundings(home, source.stem, go_up=images is None):
        choice = _choose(group, probes, source.stem, known)
        # Once most images are found, a folder below wins only by longer tails, and one outside
        # only by whole names, since it may belong to another data set.
        longer = choice.hits >= best.hits and choice.depth * best.hits > best.depth * choice.hits
        longer &= 2 * choice.whole > len(probes) or all(home in f.parents for f in choice.folders)
        if longer or (choice.hits > best.hits and 2 * best.hits <= len(probes)):
            best = choice
        if 2 * best.whole > len(probes):  # a farther folder cannot match a longer tail
            break

    hits, folders = best.hits, best.folders
    if best.rivals:
        root = Path(os.path.commonpath(best.rivals))
        places = listing(str(folder.relative_to(root)) for folder in best.rivals)
        raise ValueError(
            f"images of these names are in more than one folder of {root} ({places}); "
            "choose one with --images"
        )
    if not hits:
        note = f"Found none of the images in or near {home}; --images names their folder."
    elif all(Path(name).is_absolute() and is_file(Path(name)) for name in probes):
        note = "Images are where their full paths say."
    elif len(folders) == 1:
        note = f"Images are in {folders[0]}."
    else:
        note = f"Images are in several folders under {os.path.commonpath(folders)}."
    return ImagePaths(names, _Finder(folders, known)), note


def _surroundings(home: Path, stem: str, *, go_up: bool) -> Iterator[list[Path]]:
    """Groups of folders to try, nearest first."""
    yield [home]
    yield _descendants([home])
    if go_up:
        yield [home.parent]
        # Only folders named for images or for this file are tried. Any other neighbour may belong
        # to another project, which has a 0001.jpg of its own.
        neighbours = [
            folder
            for folder in _children([home.parent])
            if _IMAGE_FOLDER.search(folder.name) or _named_after(folder, stem)
        ]
        neighbours = [folder for folder in neighbours if _is_plain_name(folder) and folder != home]
        yield neighbours + _descendants(neighbours)


def _choose(folders: list[Path], probes: list[str], stem: str, names: _Names) -> _Choice:
    """The folder, or folders, in which most probes match their longest tails."""
    depths: dict[Path, dict[str, int]] = {}
    longest: dict[str, int] = {}
    for folder in folders:
        finder = _Finder([folder], names)
        depths[folder] = {name: found[0] for name in probes if (found := finder.match(name))}
        longest |= {name: max(d, longest.get(name, 0)) for name, d in depths[folder].items()}
    hits = {
        folder: best
        for folder, own in depths.items()
        if (best := {name for name, depth in own.items() if depth == longest[name]})
    }
    if not hits:
        return _Choice(0, 0, [])

    def choice(found: Collection[str], chosen: list[Path], rivals: list[Path]) -> _Choice:
        whole = sum(longest[name] == _depth(_parts(name)) for name in found)
        return _Choice(len(found), sum(map(longest.__getitem__, found)), chosen, whole, rivals)

    most = max(map(len, hits.values()))
    if most < len(longest) == sum(map(len, hits.values())):  # spread over folders, each name once
        root = Path(os.path.commonpath(list(hits)))
        others = [folder for folder in folders if folder not in hits and root in folder.parents]
        return choice(longest, [*hits, *others], [])

    tied = [folder for folder, found in hits.items() if len(found) == most]
    tied = [folder for folder in tied if _named_after(folder, stem)] or tied
    tied = [folder for folder in tied if not any(other in folder.parents for other in tied)]
    in_doubt = len({folder.resolve() for folder in tied}) > 1
    return choice(hits[tied[0]], tied[:1], tied if in_doubt else [])


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.casefold()))


def _named_after(folder: Path, stem: str) -> bool:
    """Whether a folder goes with a label file, as train2014 with instances_train2014.json."""
    words = _words(folder.name) - {"images", "jpg"}
    return bool(words) and words <= _words(stem)


def _is_plain_name(folder: Path) -> bool:
    return len(_words(folder.name)) <= 2


def _descendants(folders: list[Path]) -> list[Path]:
    children = _children(folders)
    return (children + _children(children))[:_MAX_FOLDERS]


def _children(folders: list[Path]) -> list[Path]:
    found = (
        Path(entry.path)
        for folder in folders
        for entry in _entries(folder)
        if not is_hidden(entry.name) and not entry.name.startswith("__") and entry.is_dir()
    )
    return sorted(islice(found, _MAX_FOLDERS))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except (OSError, ValueError):  # absent, unreadable, or not a possible name
        return []
