"""Infers what separates the labels within a cell, once for all the cells."""

import re
from collections import Counter
from itertools import chain, pairwise

from mlic_fast.data.names import name_key
from mlic_fast.data.readers.table.cells import CHOICES, SIGNS, is_bracketed, splitter
from mlic_fast.data.readers.table.columns import BadCell
from mlic_fast.data.readers.table.words import Flag, flag, number

# In "tensor([1., 0.], dtype=torch.float16)", only the two numbers are values.
_VALUE = re.compile(r"(?<![\w.+=-])[\w.+-]++(?![(=])")
_VECTOR_FLAGS = Flag.ZERO, Flag.ONE, Flag.MINUS_ONE, Flag.BLANK
_BITS = re.compile("[01]{3,}")


def infer_delimiter(texts: list[str], given: str | None, *, one_each: bool) -> str:
    """The delimiter of these distinct cells, as ``--delimiter`` takes it.

    With `one_each`, the table's shape suggests one label to a cell. Spaces then never split, and
    commas only if a cell's parts all stand alone as well.
    """
    if given != "none" and texts and _are_vectors(texts):
        raise BadCell(texts[0], "is a 0/1 vector, which names no labels; give each label a column")
    if given is not None:
        return given
    if any(map(CHOICES.match, texts)):
        return "choices"
    quoted = any(text.startswith(("['", '["', "[{", "{'", '{"')) for text in texts)
    if quoted or (texts and 2 * sum(map(is_bracketed, texts)) >= len(texts)):
        return "brackets"
    joined = "\0".join(texts)
    for word, signs in SIGNS.items():
        if any(sign in joined for sign in signs):
            plain = len(signs) > 1 and not any(sign in joined for sign in signs[1:])
            if word != "comma" or _commas_split(texts, one_each):
                _refuse_rivals(texts, joined, word)
                return signs[0] if plain else word
    return "space" if not one_each and _spaces_split(texts) else "none"


def declared_delimiter(texts: list[str]) -> str:
    """`predict --table` quotes any name with another sign, so one outside quotes is a slip."""
    for text in texts:
        if re.search("[,;，；、]", re.sub('"[^"]*"', "", text)):
            raise BadCell(text, 'needs | between its labels, or "quotes" around a name')
    return "|"


def _are_vectors(texts: list[str]) -> bool:
    """Whether the cells are all like ``[1, 0]``, ``True False``, ``0.9 0.1`` or ``010``."""
    lengths = set()
    for text in (text for text in texts if flag(text) != Flag.BLANK):
        values = list(text) if _BITS.fullmatch(text) else _VALUE.findall(text)
        if not all(flag(v) in _VECTOR_FLAGS or 0 < (number(v) or 0) < 1 for v in values):
            return False
        lengths.add(len(values))
    is_long = max(lengths, default=0) > 2 and not any(map(_BITS.fullmatch, texts))
    return is_long or min(lengths, default=0) > 1


def _commas_split(texts: list[str], one_each: bool) -> bool:
    """Tells "cat, dog" from "Cucumber, gourd"."""
    split = splitter("comma")
    if one_each:
        whole = set(map(name_key, texts))
        return any(len(p := split(t)) > 1 and whole.issuperset(map(name_key, p)) for t in texts)
    several = [text for text in texts if len(split(text.strip(","))) > 1]
    if 0 < 4 * len(several) <= len(texts) and "," in several[0]:
        counts = Counter(name_key(part) for text in texts for part in split(text))
        if all(counts[name_key(part)] == 1 for text in several for part in split(text)):
            problem = "may be one label or several; choose with --delimiter none or --delimiter ,"
            raise BadCell(several[0], problem)
    return True


def _refuse_rivals(texts: list[str], joined: str, word: str) -> None:
    """Refuse another sign that cuts a known label out of a name, or that fits the cells better.

    It fits better if more cells have it, and it gives fewer labels or fills a name with a list.
    """
    split, used = splitter(word), sum(any(s in text for s in SIGNS[word]) for text in texts)
    for sign in (sign for sign in ";,\n\t " if sign in joined and sign not in SIGNS[word]):
        cells = sum(sign in text for text in texts)
        if sign == " " and cells <= 10 * used:  # spaces are usual in names
            continue
        spellings = {part.strip(): text for text in reversed(texts) for part in split(text)}
        known = set(map(name_key, spellings)) - {""}
        cut = [name for name in reversed(spellings) if sign in name]
        doubts = [n for n in cut if sign != " " and known & set(map(name_key, n.split(sign)))]
        if not doubts and cells > 10 * used and sign != " ":
            doubts = [name for name in cut if name.count(sign) > 2]
        if not doubts and cells > used:
            rivals = set(map(name_key, chain.from_iterable(map(splitter(sign), texts)))) - {""}
            doubts = cut if len(rivals) * (2 if sign == " " else 1) < len(known) else []
        if doubts:
            raise BadCell(
                spellings[doubts[0]],
                f"may be split at {sign!r}, while other cells are at {SIGNS[word][0]!r}; "
                "use one separator throughout, or name it with --delimiter",
            )


def _spaces_split(texts: list[str]) -> bool:
    """Tells "cat dog" from "red wine". Cells that share no word are kept whole."""
    split, kept, cells = splitter("space"), dict[str, str](), dict[tuple[str, ...], str]()
    for text in reversed(texts):
        words = split(text.casefold())
        # A million cells hold few distinct words, so each word is kept once.
        cells[tuple(map(kept.setdefault, words, words))] = text
    counts = Counter(chain.from_iterable(cells))
    several = [cell for cell in reversed(cells) if len(cell) > 1]
    if not several or all(map(str.isdecimal, counts)):
        return bool(several)
    # Cells that share no word are no more than the words, which is quicker to test.
    if len(several) <= len(counts) == sum(len(set(cell)) for cell in cells):
        return False

    choose = "choose with --delimiter space or --delimiter none, or put | between the labels"
    followers = dict(chain.from_iterable(map(pairwise, several)))  # a phrase's word has only one
    likely = {pair for pair in followers.items() if 2 < counts[pair[0]] == counts[pair[1]]}
    pairs = filter(likely.__contains__, chain.from_iterable(map(pairwise, several)))
    for (first, second), count in Counter(pairs if likely else ()).items():
        if count == counts[first] and not (first + second).isdecimal():
            cell, phrase = next(c for c in several if first in c), f"{first} {second}"
            raise BadCell(cells[cell], f"has {phrase!r}, which may be one label or two; {choose}")
    if len(cells) > len(counts) and counts.total() > 2 * len(cells):
        return True
    sets = Counter(map(frozenset, cells))
    evidence = sum(
        sets[own] > 1
        or any((word,) in cells or (len(own) < 50 and own - {word} in sets) for word in own)
        for own in map(frozenset, several)
    )
    if 4 * evidence < len(several):
        cell = next(cell for cell in several if any(counts[word] > 1 for word in cell))
        raise BadCell(cells[cell], f"may be one label or several; {choose}")
    return True
