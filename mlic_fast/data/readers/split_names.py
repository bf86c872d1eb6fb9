"""The names of splits: which mean train, val or test, and which are slips for those."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache

from mlic_fast.data.locate import SPLIT_FOLDER
from mlic_fast.data.names import mistyped, name_key, tidy

USUAL = ("train", "val", "test")

_SYNONYMS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_YEAR = re.compile(r"[ _-]?(19|20)\d\d$")
_REAL_WORDS = {"text", "tent", "trail", "trait", "texting", "tasting", "trailing", "validates"}


def canonical(name: str) -> str:
    """``val`` for Valid, validation or val2017. Any other name stays as it is written."""
    return _SYNONYMS.get(_YEAR.sub("", name_key(name)), tidy(name))


def split_word(name: str) -> str:
    """``val`` for a folder named val, valid or validation_2, and "" for one that is no split."""
    return found[1].lower() if (found := SPLIT_FOLDER.fullmatch(name)) else ""


def is_asked(name: str, asked: str) -> bool:
    """``train`` asks for training and for train2017 too, and ``train2017`` only for itself."""
    key = name_key(asked)
    return canonical(name) == _SYNONYMS[key] if key in _SYNONYMS else name_key(name) == key


def slip_for(name: str) -> str:
    """The split that ``train.`` or ``tset`` was very likely meant to be, and else ""."""
    if canonical(name) in USUAL:
        return ""
    letters = re.sub(r"[\W_]", "", name_key(name))
    return _SYNONYMS.get(letters) or _slips().get(letters, "")


def slip_problem(name: str) -> str:
    return f"looks like a slip for the split {slip_for(name)!r}; correct it"


@cache
def _slips() -> dict[str, str]:
    slips = {slip: split for word, split in _SYNONYMS.items() for slip in mistyped(word)}
    return {slip: split for slip, split in slips.items() if slip not in _REAL_WORDS}


def split_counts(splits: Iterable[str]) -> dict[str, int]:
    """The number of images in each named split: train, val and test first."""
    counts = Counter(splits)
    return {name: counts[name] for name in (*USUAL, *counts) if name and name in counts}
