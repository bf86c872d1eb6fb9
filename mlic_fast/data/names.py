"""Label names: when two spellings are one label, and how names appear in notes."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from string import ascii_lowercase

MAX_LABELS = 100_000

_TYPOGRAPHY = str.maketrans("‘’“”–", "''\"\"-")
_INVISIBLE = str.maketrans("", "", "\0\ufeff\u200b")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON escapes can write these surrogates


def tidy(text: str) -> str:
    """The text with composed accents, single spaces and none at either end."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def name_key(text: str) -> str:
    """The key under which spellings that differ in case, spacing or typography are equal."""
    return tidy(unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY).casefold())


def listing(names: Iterable[str], limit: int = 8, counts: Mapping[str, int] | None = None) -> str:
    """Quote the first few names for a message, each with any ``counts``, and count the rest."""
    names = list(names)
    shown = ", ".join(
        repr(name if len(name) <= 60 else name[:59] + "…")
        + (f" ({counts[name]:,})" if counts else "")
        for name in names[:limit]
    )
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def counted(count: int, noun: str) -> str:
    """``1 image`` or ``1,200 images``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def mistyped(word: str) -> Iterator[str]:
    """Its likely slips. Another first or last letter more often makes a word, as in brain."""
    yield f"{word}s"
    for at, letter in enumerate(word):
        before, after = word[:at], word[at + 1 :]
        yield before + letter * 2 + after
        yield before + after[:1] + letter + after[1:]
        if at and len(word) > 3:
            yield before + after
            for other in ascii_lowercase:
                yield before + other + after
                yield before + other + letter + after


class Vocabulary(dict[str, int]):
    """Maps each spelling to its label's index, and blank text to -1. New labels add themselves.

    A spelling is given its key only when first seen, so a look-up costs what a plain dict's does.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self._by_key: dict[str, int] = {"": -1}
        self._respelled: dict[str, str] = {}

    def __missing__(self, spelling: str) -> int:
        name = tidy(spelling)
        index = self._by_key.setdefault(name_key(name), len(self.names))
        if index == len(self.names):
            if index == MAX_LABELS:
                raise ValueError(
                    f"more than {MAX_LABELS:,} different labels, which is the limit; "
                    "in a table, check --label-column and --delimiter"
                )
            if _HALF_CHARACTER.search(name):
                raise ValueError(f"the label {listing([name])} has an escape of half a character")
            self.names.append(name)
        elif index >= 0 and name != self.names[index]:
            self._respelled[name] = self.names[index]
        self[spelling] = index
        return index

    def require(self, spelling: str, where: str) -> int:
        """The index of a label that cannot be blank."""
        if (index := self[spelling]) < 0:
            raise ValueError(f"{where} gives a label no visible name: {listing([spelling])}")
        return index

    def notes(self) -> list[str]:
        """Say which spellings were merged, and which may be slips."""
        notes = []
        if merged := self._respelled:
            kept = dict.fromkeys(merged.values())
            notes.append(f"Merged spellings of one label: {listing(merged)} into {listing(kept)}.")
        ends = (name for name in self.names if name[-1] in ".,;:" and name[:-1])
        if near := [name for name in ends if name_key(name[:-1]) in self._by_key]:
            notes.append(f"Only the last sign sets these apart from other labels: {listing(near)}.")
        return notes

    def alphabetical(self) -> list[int]:
        """The labels' indices in the order of their names; numbers sort by value."""
        keys = [name_key(name) for name in self.names]
        if all(key.isdecimal() for key in keys):
            return sorted(range(len(keys)), key=lambda index: Decimal(keys[index]))
        return sorted(range(len(keys)), key=keys.__getitem__)
