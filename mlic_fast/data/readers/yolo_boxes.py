"""Each image's file of YOLO boxes, and the classes in it."""

import os
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from mlic_fast._system import slashed
from mlic_fast.data.images import files_under, is_image_name
from mlic_fast.data.names import listing, name_key
from mlic_fast.data.readers.common import read_lines
from mlic_fast.data.tags.journal import Journal
from mlic_fast.data.tags.txt import BOX

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "darknet.labels", "_darknet.labels")


class BoxFiles:
    """Lists each folder once.

    Attributes:
        strays: The files of boxes in those folders that match no image.
    """

    def __init__(self) -> None:
        self.strays: list[str] = []
        self._folders: dict[str, dict[str, str]] = {}

    def of(self, image: str) -> str | None:
        folder, _, name = image.rpartition("/")
        if folder not in self._folders:
            self._folders[folder] = self._matched(folder)
        return self._folders[folder].get(name.rpartition(".")[0])

    def _matched(self, folder: str) -> dict[str, str]:
        """By an image's stem. Another system may have spelled a name's accents or spaces anew."""
        # The last "images" of a path becomes "labels", as it is written or with its links followed.
        swapped = ("/labels/".join(f"{f}/".rsplit("/images/", 1)) for f in _spellings(folder))
        apart = next((Path(f) for f in swapped if "/labels/" in f and Path(f).is_dir()), None)
        if apart is None or apart == Path(folder):
            files = _texts(Path(folder))
            files = files if _start_with_boxes(files.values()) else {}
        else:
            files = _texts(apart)
        names = os.listdir(folder) if Path(folder).is_dir() else ()  # noqa: PTH208
        stems = {name.rpartition(".")[0] for name in names if is_image_name(name)}
        spare = {stem: file for stem, file in files.items() if stem not in stems}
        bare = {stem: _key(stem) for stem in stems.difference(files)} if spare else {}
        claims, offers = Counter(bare.values()), Counter(map(_key, spare))
        by_key = {_key(stem): stem for stem in spare}
        for stem, key in bare.items():
            if claims[key] == offers[key] == 1:
                files[stem] = spare.pop(by_key[key])
        self.strays += (file for file in spare.values() if _start_with_boxes([file]))
        return files


def has_boxes_beside_images(root: Path) -> bool:
    journal = Journal()
    texts = (name for name in files_under(root) if name.endswith(".txt"))
    return _start_with_boxes(name for name in texts if not _holds_tags(name, journal))


def classes_in(file: str, names: dict[str, str], encoding: str) -> list[str]:
    classes = []
    for number, line in read_lines(Path(file), encoding):
        if not (box := BOX.fullmatch(line)):
            raise ValueError(f"{file}, line {number}: {listing([line])} is not a class and a box")
        if names and str(int(box[1])) not in names:
            raise ValueError(f"{file}, line {number}: class {box[1]} has no name; see --names")
        classes.append(names.get(key := str(int(box[1])), key))
    return classes


def _spellings(folder: str) -> list[str]:
    return [folder, slashed(os.path.realpath(folder))]


def _texts(folder: Path) -> dict[str, str]:
    """By stem, without the tags that ``predict`` wrote."""
    names, journal = sorted(os.listdir(folder)) if folder.is_dir() else [], Journal()  # noqa: PTH208
    texts = (name for name in names if name[-4:].lower() == ".txt" and name[0] != ".")
    files = {name[:-4]: f"{folder}/{name}" for name in texts}
    return {stem: file for stem, file in files.items() if not _holds_tags(file, journal)}


def _holds_tags(file: str, journal: Journal) -> bool:
    return journal.record(Path(file)) is not None and not _start_with_boxes([file])


def _start_with_boxes(files: Iterable[str]) -> bool:
    """Whether any of the first few that are not empty does."""
    starts = islice(filter(None, map(_first_line, files)), 20)
    return any(BOX.fullmatch(start.decode("ascii", "ignore")) for start in starts)


def _first_line(name: str) -> bytes:
    with Path(name).open("rb") as file:
        return file.read(4096).strip().partition(b"\n")[0].strip()


def _key(stem: str) -> str:
    return name_key(unquote(stem))
