"""The keywords of an XMP sidecar, in the lists that photo managers read.

Lightroom and darktable prefer ``lr:hierarchicalSubject`` to the flat ``dc:subject``. digiKam and
Immich prefer ``digiKam:TagsList`` to both, and Immich never reads the flat list.
"""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from PIL import IptcImagePlugin

from mlic_fast.data.hierarchy import Steps
from mlic_fast.data.images import open_image
from mlic_fast.data.names import name_key
from mlic_fast.data.tags.keywords import Keywords, Record, others, users_own
from mlic_fast.data.tags.packet import Packet, Property

FLAT = Property("dc", "http://purl.org/dc/elements/1.1/", "subject")
PATHS = Property("lr", "http://ns.adobe.com/lightroom/1.0/", "hierarchicalSubject")
DIGIKAM = Property("digiKam", "http://www.digikam.org/ns/1.0/", "TagsList", "Seq")
# Windows writes one more such list, under either of two names. digiKam prefers it to PATHS.
_SLASHED = [DIGIKAM] + [
    Property("MicrosoftPhoto", f"http://ns.microsoft.com/photo/1.0{end}", "LastKeywordXMP")
    for end in ("", "/")
]
# The record, in the order of `_Notes`.
_ADDED, _COPIED, _BEFORE, _LABELLED, _MIRRORED = _NOTES = [
    Property("mlic", "urn:x-mlic-fast:tags/", name)
    for name in ("Added", "Copied", "Before", "Labelled", "Mirrored")
]

_SWAP = str.maketrans("/|", "|/")  # those lists have / between their steps
_INTERNAL = ("darktable", "_Digikam_Internal_Tags_")
_IPTC_KEYWORDS = 2, 25

Lists = dict[Property, list[str]]
"""The lists that a file has, each with | between the steps of its entries."""


class _Notes(NamedTuple):
    added: list[str]
    copied: list[str]  # those of them that are the picture's own, and no predictions
    before: list[str]  # the user's own keywords at the first tagging
    labelled: list[str]  # not empty if there were such, or an empty list
    mirrored: list[str]  # those of them with which the list of paths was started


def read(content: bytes, *, predicted: bool = False) -> Keywords | None:
    """None if the picture is unlabelled. What was ``predicted`` counts only if it is asked for."""
    lists = _lists(packet := Packet(content))
    if packet.words(_ADDED) is None:
        return Keywords(paths) if (paths := _paths(lists)) is not None else None
    notes = _Notes(*(packet.words(name) or [] for name in _NOTES))
    # A program takes a deleted tag out of its own list only. The flat one may have only its leaf.
    shown = [set(map(name_key, _all_names(entries))) for entries in lists.values()]
    ends = {tag: {name_key(tag), name_key(_leaf(tag))} for tag in notes.added}
    deleted = [tag for tag in notes.added if any(map(ends[tag].isdisjoint, shown))]
    if predicted:
        return Keywords(_paths_without(deleted, lists, notes))
    paths = _paths_without(notes.added, lists, notes)
    record = Record(notes.added, bool(notes.labelled))
    if paths and not record.labelled:  # it has been labelled since, beside the picture's own words
        paths = _paths_without([*others(notes.added, notes.copied), *deleted], lists, notes)
    return users_own(paths, others(notes.added, [*deleted, *notes.copied]), record)


def _paths_without(hidden: list[str], lists: Lists, notes: _Notes) -> list[Steps]:
    """A program may write the steps of an added path as words, or move a tag under a parent."""
    leaves, kept = set(map(name_key, others(_all_names(hidden), _all_names(notes.before)))), {}
    for name, entries in lists.items():
        entries = others(entries, [*hidden, *(notes.mirrored if name == PATHS else ())])
        kept[name] = [entry for entry in entries if name_key(_leaf(entry)) not in leaves]
    return _paths(kept) or []


def with_tags(content: bytes, tags: Sequence[str], image: Path) -> tuple[bytes | None, list[str]]:
    """The sidecar of ``image`` with these tags, or None if it stays as it is, and the new ones."""
    recorded = content.partition(b"<mlic:Added>")[2].partition(b"</mlic:Added>")[0]
    if recorded and all(f">{escape(tag)}<".encode() in recorded for tag in tags):
        return None, []  # on a second run, parsing would take a third of the time
    packet = Packet(content)
    own, added = _lists(packet), packet.words(_ADDED)
    had = _all_names(entry for entries in own.values() for entry in entries)
    new = others(tags, [*had, *(added or ())])
    # A sidecar's list hides the picture's own, so a new one starts with what that has.
    inside = _lists_inside(image) if new and PATHS not in own else {}
    lists: Lists = {FLAT: [_leaf(entry) for entry in inside.get(PATHS, ())], PATHS: []}
    lists |= inside | own
    new = others(new, _all_names(entry for entries in lists.values() for entry in entries))
    if content and not new:
        return None, []

    if PATHS not in own:
        paths = [*lists[PATHS], *others(dict.fromkeys(_slashed(lists)), lists[PATHS])]
        lists[PATHS] = paths + others(lists[FLAT], _all_names(paths))
    copied: list[str] = []
    for name, entries in lists.items() if new else ():
        start = [] if name in own else entries
        packet.add(name, [_spelled(entry, name) for entry in [*start, *new]])
        copied += others(start, [*had, *copied])
    packet.add(_ADDED, [*copied, *new])
    if copied:
        packet.add(_COPIED, copied)
    if PATHS not in own and (mirrored := others(lists[PATHS], copied)) and new:
        packet.add(_MIRRORED, mirrored)
    if added is None and (before := _paths(own)) is not None:
        packet.add(_LABELLED, ["True"])
        packet.add(_BEFORE, ["|".join(path) for path in before])
    return bytes(packet), new


def _lists(packet: Packet) -> Lists:
    found = ((name, packet.words(name)) for name in (FLAT, PATHS, *_SLASHED))
    return {name: [_spelled(w, name) for w in words] for name, words in found if words is not None}


def _spelled(entry: str, name: Property) -> str:
    """From a list's own spelling to that of `Lists`, and back."""
    return entry.translate(_SWAP) if name in _SLASHED else entry


def _slashed(lists: Lists) -> list[str]:
    return [entry for name in _SLASHED for entry in lists.get(name, ())]


def _leaf(entry: str) -> str:
    return entry.rpartition("|")[2]


def _all_names(entries: Iterable[str]) -> list[str]:
    return [name for entry in entries for name in (entry, *entry.split("|"))]


def _paths(lists: Lists) -> list[Steps] | None:
    """The user's keywords. None if there is no list, or only the programs' own entries."""
    flat, nested = lists.get(FLAT, []), [*lists.get(PATHS, ()), *_slashed(lists)]
    internal = {e for e in (*flat, *nested) if "|" in e and e.partition("|")[0] in _INTERNAL}
    flat, nested = ([e for e in entries if e not in internal] for entries in (flat, nested))
    words = {word.translate(_SWAP): word for word in flat} | {word: word for word in flat}
    paths = [(words[entry],) if entry in words else _steps(entry) for entry in nested]
    # The flat list repeats the steps of the others, and says which parents are keywords too.
    paths += [path[:end] for path in paths for end in range(1, len(path)) if path[end - 1] in words]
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
