"""Infers which columns of a table hold the split, the groups, the labels and their confidences."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

import numpy as np

from mlic_fast.data.images import is_image_name
from mlic_fast.data.names import listing, name_key
from mlic_fast.data.readers.common import Options
from mlic_fast.data.readers.split_names import USUAL, canonical, slip_for
from mlic_fast.data.readers.table import words
from mlic_fast.data.readers.table.cells import CHOICES, splitter
from mlic_fast.data.readers.table.columns import Column, Table
from mlic_fast.data.readers.table.delimiters import declared_delimiter, infer_delimiter
from mlic_fast.data.readers.table.schema import Schema, named_columns, span
from mlic_fast.data.readers.table.words import Flag

_CHOOSE = "choose with --label-column"


def infer_schema(table: Table, images: Column, options: Options) -> Schema:
    asked = [] if options.label_column is None else named_columns(table, options.label_column)
    chosen, taken = [c for c in asked if c is not images], {images, *asked}
    others = [c for c in table.columns if c not in taken and c.header != words.REVIEWED_HEADER]
    group = _named_group(table, images, chosen, options.group_column)
    split = _split_column(images, [column for column in others if column is not group])
    others = [c for c in others if c is not split and not _is_empty_split(c)]
    ids = _id_columns(others)
    if options.group_column is None:
        group = next((c for c in ids if not all(map(words.is_blank, c.texts))), None)
    others = [column for column in others if column is not group and column not in ids]
    base = Schema(table, images, split, [], group=group)
    if options.label_column is None and (own := table.find(words.DECLARED_HEADER)):
        return _of_names(base, [own], options)
    if options.label_column is not None:
        if not chosen:
            raise ValueError(f"--label-column: {images} holds the images; see --image-column")
        if any(map(_holds_flags, chosen)):
            return replace(base, labels=chosen)
        return _of_names(base, chosen, options)
    if not table.header_width:
        return _of_names(base, _without_header(base, others), options)

    flags = list(filter(_holds_flags, others))
    texts = [c for c in others if c.header and c.texts and not _holds_flags(c)]
    empty = [c for c in others if c.header and not c.texts]
    if not flags and (named := [c for c in empty if c.rank > 1]) and all(c.rank < 2 for c in texts):
        raise ValueError(f"{named[0]} is empty; if the labels are elsewhere, {_CHOOSE}")
    names = _name_columns(texts, sole=not flags)
    if not names and not flags:
        raise ValueError(
            "no column holds labels: expected one of label names, or a 0/1 column per label; "
            f"if it is among {listing(c.title for c in others + ids if c.texts)}, {_CHOOSE}"
        )
    if not names:
        for column in texts:
            if _has_lists(column, len(flags)) and not _repeated_in(flags, [column]):
                raise _in_two_places(table, column, flags)
        flags += [c for c in empty if flags[0].position < c.position < flags[-1].position]
        return replace(base, labels=sorted(flags, key=lambda column: column.position))
    if repeated := _repeated_in(flags, names):
        with suppress(ValueError):  # names that cannot be split cannot disagree
            base = replace(base, copy=_of_names(base, names, options))
        return replace(base, labels=repeated)

    schema = _of_names(base, names, options)
    if len(flags) > 1 and len(schema.labels) == 1 and not schema.confidence:
        with table.texts_of(names) as cells:
            several = any(len(parts) > 1 for parts in map(splitter(schema.delimiter), cells))
        if not several and not _is_long(images, names[0]):
            raise _in_two_places(table, names[0], flags)
    return schema


def _split_column(images: Column, others: list[Column]) -> Column | None:
    """The column that says train or test. One of 0 and 1 under such a header is a label."""
    filled = [column for column in others if not all(map(words.is_blank, column.texts))]
    found = [
        column
        for header in words.SPLIT_HEADERS
        for column in filled
        if " ".join(column.words) == header
        if not column.is_flags or column.texts[0].startswith(words.AS_TEXT)
    ]
    found = found or [c for c in filled if not c.rank and _holds_splits(c, images)]
    return found[0] if found else None


def _holds_splits(column: Column, images: Column) -> bool:
    """Whether it holds only train, val and test, or would but for some blanks and slips."""
    names = set()
    for text in column.texts:
        if (name := canonical(text).lower()) in (*USUAL, "unassigned"):
            names.add(name)
        elif not slip_for(text) and not words.is_blank(text):
            return False
    if len(names) != 1:
        return bool(names)
    # "train" alone, after the images, is the vehicle.
    is_varied = sum(not words.is_blank(text) for text in column.texts) > 1
    return column.position < images.position or (is_varied and bool(column.codes.all()))


def _is_empty_split(column: Column) -> bool:
    return column.words == ["split"] and all(map(words.is_blank, column.texts))


def _named_group(
    table: Table, images: Column, labels: list[Column], name: str | None
) -> Column | None:
    if name is None or (name.lower() == "none" and not table.find(name)):
        return None
    column = table.require(name, "--group-column")
    if column is images:
        raise ValueError(f"--group-column: {column} holds the images; see --image-column")
    if column in labels or column.header == words.DECLARED_HEADER:
        raise ValueError(f"--group-column: {column} holds labels; see --label-column")
    return column


def _id_columns(others: list[Column]) -> list[Column]:
    """The columns of the ids of patients, subjects and groups, in that order.

    A bare "subject" or "group" often holds labels. So does "patient", as 0 and 1 or all alone.
    """
    ids = [column for column in others if words.group_rank(column.header)]
    ids.sort(key=lambda column: -words.group_rank(column.header))
    if sum(bool(column.texts) for column in others) > 1:
        ids += [c for c in others if c.words == ["patient"] and c.texts and not _holds_flags(c)]
    return [column for column in ids if not _holds_labels(column)]


def _holds_labels(column: Column) -> bool:
    """Whether the cells are lists or say yes and no, as no ids do."""
    if any(text.startswith(words.AS_TEXT) for text in column.texts):
        return False
    if column.is_flags:
        return all(words.number(text) is None for text in column.texts if not words.is_blank(text))
    return bool(column.texts) and _has_lists(column, flags=2)


def _holds_flags(column: Column) -> bool:
    """Whether a column is 0/1, or would be but for some bad cells."""
    title = " ".join(column.words)
    # Under "labels", or under "class" and beside a 2, the 0 and the 1 are names.
    holds_ids = title in words.PLURALS or (column.rank == 3 and not column.is_flags)
    if not column.header or title in words.NOT_LABELS or holds_ids:
        return False
    bad = column.tally[Flag.OTHER]
    good = len(column.codes) - column.tally[Flag.BLANK] - bad
    if not good or not bad:
        return bool(good)
    if words.is_bookkeeping(column.header) or words.MEASURES.intersection(column.words):
        return False
    odd = [text for text in column.texts if words.flag(text) == Flag.OTHER]
    is_count = len(odd) > 1 and all(words.number(text) is not None for text in odd)
    return bool(good >= (9 * bad if is_count else bad))


def _without_header(base: Schema, others: list[Column]) -> list[Column]:
    """Every other column holds names, unless they are numbers or lie on both sides."""
    if not (filled := [column for column in others if column.texts]):
        raise ValueError("it names no labels")
    if all(c.is_flags or (c.is_numeric and len(filled) > 1) for c in filled):
        raise ValueError(
            "its columns of numbers need a header row that names the labels; if the numbers "
            f"themselves are the labels, use --label-column {span(base.table, filled)}"
        )
    if filled[0].position < base.images.position < filled[-1].position:
        raise ValueError(f"it has no header, and text on both sides of the images; {_CHOOSE}")
    return filled


def _name_columns(texts: list[Column], *, sole: bool) -> list[Column]:
    """The column of label names, or a numbered series of them such as tag1, tag2."""
    named = [column for column in texts if column.rank > 1]
    named = named or [column for column in texts if any(map(CHOICES.match, column.sample()))]
    if sole and not named:  # "stage" and "percentage" hold a keyword too, so these come last
        named = [column for column in texts if column.rank and not column.is_numeric]
        named = named or [column for column in texts if not is_image_name(column.texts[0])]
        if len(named) > 1 and all(column.is_numeric for column in named):
            return []
    named = [column for column in named if not column.is_numeric] or named
    if len({tuple(word for word in c.words if not word.isdecimal()) for c in named}) > 1:
        titles = listing(column.title for column in named)
        raise ValueError(f"the labels may be in any of {titles}; {_CHOOSE}")
    return named


def _of_names(base: Schema, names: list[Column], options: Options) -> Schema:
    table, long = base.table, _is_long(base.images, names[0])
    names = _with_overflow(base, names)
    others = [c for c in table.columns if c.texts and c not in (base.images, base.group, *names)]
    found = [c for c in others if {"confidence", "conf"}.intersection(c.words)]
    maybe = [c for c in others if long and " ".join(c.words) in words.MAYBE_CONFIDENCE]
    found += [c for c in maybe if c.is_flags or all(map(words.confidence_mark, c.texts))]
    with table.texts_of(names) as texts:
        given = options.delimiter
        if given == table.separator and not any(given in text for text in texts):
            given = None  # it was meant for the columns
        if given is None and table.is_label_studios:
            given = "choices"
        if given is None and names[0].header == words.DECLARED_HEADER:
            return replace(base, labels=names, delimiter=declared_delimiter(texts))
        delimiter = infer_delimiter(texts, given, one_each=long or bool(found) or len(names) > 1)
    return replace(base, labels=names, delimiter=delimiter, confidence=next(iter(found), None))


def _is_long(images: Column, labels: Column) -> bool:
    """Whether images have a row for each label, which is more than a few repeated rows."""
    pairs = images.codes.astype(np.int64) * (len(labels.texts) + 1) + labels.codes
    return len(images.texts) < len(pairs) and len(np.unique(pairs)) > 1.1 * len(images.texts)


def _with_overflow(base: Schema, names: list[Column]) -> list[Column]:
    """Add the columns without a header into which ``a.jpg,cat,dog`` spills under two headers."""
    table = base.table
    after = table.columns[names[-1].position + 1 :]
    spill = list(takewhile(lambda c: not c.header and c.texts and c is not base.group, after))
    beyond = [c for c in table.columns[table.header_width :] if c.texts and c is not base.group]
    if not table.header_width:  # rows of several lengths are lists, and full columns are not
        return names + spill if spill and not spill[-1].codes.all() else names
    if beyond and table.separator and beyond[0] not in names + spill:
        problem = f"lies past the header's end; a cell that holds {table.separator!r} needs quotes"
        raise table.bad_cell(beyond[0], beyond[0].codes > 0, problem)
    if not spill or (table.separator and spill[0] in beyond):
        return names + spill
    known = {name_key(text) for column in names for text in column.texts}
    return names if known.isdisjoint(map(name_key, spill[0].texts)) else names + spill


def _repeated_in(flags: list[Column], names: list[Column]) -> list[Column]:
    """The 0/1 columns that spell the names out, if they do so in full. They can say more."""
    headers = {column: words.words(name_key(column.header)) for column in flags}
    known, listed = {word for header in headers.values() for word in header}, set()
    for text in (text for column in names for text in column.texts):
        listed.update(found := words.words(name_key(text)))
        if not known.issuperset(found):
            return []
    repeated = {column for column in flags if listed.issuperset(headers[column])}
    return [c for c in flags if c in repeated or not c.tally[Flag.ONE]] if repeated else []


def _has_lists(column: Column, flags: int) -> bool:
    """Whether a quarter of its cells look like "cat|dog". Beside one 0/1 column, commas count."""
    signs, sample = re.compile(r"^\[|\|" if flags > 1 else r"^\[|[|;,]"), column.sample()
    return 4 * len(list(filter(signs.search, sample))) >= len(sample) and not column.is_numeric


def _in_two_places(table: Table, column: Column, flags: list[Column]) -> ValueError:
    return ValueError(
        f"the labels may be in {column} or in the 0/1 columns {listing(c.header for c in flags)}; "
        f"{_CHOOSE} {span(table, [column])!r} or --label-column {span(table, flags)!r}"
    )
