"""The keywords of an XMP sidecar, in the three lists that photo managers read.

Lightroom and darktable prefer ``lr:hierarchicalSubject`` to the flat ``dc:subject``. digiKam and
Immich prefer ``digiKam:TagsList`` to both, and Immich never reads the flat list.
"""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

from PIL import IptcImagePlugin

from mlic_fast.data.hierarchy import Steps
from mlic_fast.data.images import open_image
from mlic_fast.data.tags.keywords import Keywords, Record, others, users_own
from mlic_fast.data.tags.packet import Packet, Property

FLAT = Property("dc", "http://purl.org/dc/elements/1.1/", "subject")
PATHS = Property("lr", "http://ns.adobe.com/lightroom/1.0/", "hierarchicalSubject")
DIGIKAM = Property("digiKam", "http://www.digikam.org/ns/1.0/", "TagsList", "Seq")
# The record: the tags that were added, and the user's own at that time if there were any lists.
_ADDED, _BEFORE = (Property("mlic", "urn:x-mlic-fast:tags/", name) for name in ("Added", "Before"))

_SWAP = str.maketrans("/|", "|/")  # digiKam's list has / between its steps
_INTERNAL = ("darktable", "_Digikam_Internal_Tags_")
_IPTC_KEYWORDS = 2, 25

Lists = dict[Property, list[str]]
"""The lists that a file has, each with | between the steps of its entries."""


def read(content: bytes, *, predicted: bool = False) -> Keywords | None:
    """None if the picture is unlabelled. What was ``predicted`` counts only if it is asked for."""
    packet = Packet(content)
    lists, record = _lists(packet), _record(packet)
    if record is None:
        return Keywords(paths) if (paths := _paths(lists)) is not None else None
    # A manager takes a deleted tag out of its own list only.
    shown = [_all_names(entries) for name, entries in lists.items() if name != FLAT]
    deleted = [tag for names in shown for tag in others(record.added, names)]
    hidden = deleted if predicted else record.added
    paths = _paths({name: others(entries, hidden) for name, entries in lists.items()}) or []
    if predicted:
        return Keywords(paths)
    return users_own(paths, others(record.added, deleted), record)


def with_tags(content: bytes, tags: Sequence[str], image: Path) -> tuple[bytes | None, list[str]]:
    """The sidecar of ``image`` with these tags, or None if it stays as it is, and the new ones."""
    recorded = content.partition(b"<mlic:Added>")[2].partition(b"</mlic:Added>")[0]
    if recorded and all(f">{escape(tag)}<".encode() in recorded for tag in tags):
        return None, []  # on a second run, parsing would take a third of the time
    packet = Packet(content)
    own, record = _lists(packet), _record(packet)
    had = _all_names(entry for entries in own.values() for entry in entries)
    new = others(tags, [*had, *(record.added if record else ())])
    # A sidecar's list hides the picture's own, so a new one starts with what that has.
    inside = _lists_inside(image) if new and PATHS not in own else {}
    lists: Lists = {FLAT: [], PATHS: [], **inside, **own}
    new = others(new, _all_names(entry for entries in lists.values() for entry in entries))
    if content and not new:
        return None, []

    if PATHS not in own:
        paths = [*lists[PATHS], *others(lists.get(DIGIKAM, ()), lists[PATHS])]
        lists[PATHS] = paths + others(lists[FLAT], _all_names(paths))
    copied: list[str] = []
    for name, entries in lists.items() if new else ():
        start = [] if name in own else entries
        packet.add(name, [_spelled(entry, name) for entry in [*start, *new]])
        copied += others(start, [*had, *copied])
    packet.add(_ADDED, [*copied, *new])
    if record is None and (before := _paths(own)) is not None:
        packet.add(_BEFORE, ["|".join(path) for path in before])
    return bytes(packet), new


def _lists(packet: Packet) -> Lists:
    found = ((name, packet.words(name)) for name in (FLAT, PATHS, DIGIKAM))
    return {name: [_spelled(w, name) for w in words] for name, words in found if words is not None}


def _spelled(entry: str, name: Property) -> str:
    """From a list's own spelling to that of `Lists`, and back."""
    return entry.translate(_SWAP) if name == DIGIKAM else entry


def _record(packet: Packet) -> Record | None:
    added = packet.words(_ADDED)
    return None if added is None else Record(added, packet.words(_BEFORE) is not None)


def _all_names(entries: Iterable[str]) -> list[str]:
    return [name for entry in entries for name in (entry, *entry.split("|"))]


def _paths(lists: Lists) -> list[Steps] | None:
    """The user's keywords. None if there is no list, or only the programs' own entries."""
    flat, nested = lists.get(FLAT, []), [*lists.get(PATHS, ()), *lists.get(DIGIKAM, ())]
    internal = [e for e in (*flat, *nested) if "|" in e and e.partition("|")[0] in _INTERNAL]
    flat, nested = ([e for e in entries if e not in internal] for entries in (flat, nested))
    paths = [(entry,) if entry in flat else _steps(entry) for entry in nested]
    # The flat list repeats the steps of the others, and says which parents are keywords too.
    paths += [path[:end] for path in paths for end in range(1, len(path)) if path[end - 1] in flat]
    paths += [(word,) for word in others(flat, _all_names([*internal, *nested]))]
    return list(dict.fromkeys(filter(None, paths))) if paths or (lists and not internal) else None


def _steps(entry: str) -> Steps:
    return tuple(filter(None, map(str.strip, entry.split("|"))))


def _lists_inside(image: Path) -> Lists:
    """The keywords in a picture's own XMP, or else in its IPTC data. No pixel is decoded."""
    lists: Lists = {}
    # Metadata that is too damaged to read is hidden from the managers already.
    with suppress(Exception), warnings.catch_warnings(action="ignore"), image.open("rb") as file:
        opened: Any = open_image(file)
        if content := opened.info.get("xmp"):
            lists = _lists(Packet(content.rstrip(b"\0")))
        if FLAT not in lists:
            found = (IptcImagePlugin.getiptcinfo(opened) or {})[_IPTC_KEYWORDS]
            words = [word.decode() for word in (found if isinstance(found, list) else [found])]
            lists[FLAT] = [word for word in words if word.isprintable()]
    return lists
