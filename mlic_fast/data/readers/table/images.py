"""Which column of a table names the images, and which rows name none."""

import re

import numpy as np

from mlic_fast.data.names import counted, listing
from mlic_fast.data.readers.table.columns import Column, Table
from mlic_fast.data.readers.table.words import (
    image_header_rank,
    is_comment,
    is_image_name,
    label_header_rank,
)

_RULE = re.compile(r"\W+")
_TOTAL = re.compile(r"(grand )?(totals?|sum|count):?|合计|总计", re.IGNORECASE)


def image_column(table: Table, name: str | None) -> Column:
    filled = [column for column in table.columns if column.texts]
    if not filled:
        raise ValueError("it lists no images")
    if name is not None:
        return table.require(name, "--image-column")

    ranks = {column: _rank(column) for column in filled}
    best = max(ranks.values())
    tied = [column for column in filled if ranks[column] == best]
    if len(tied) == 1 or not any(best[:2]):
        return tied[0]
    if len({_base_name(column.texts[0]) for column in tied}) == 1:  # a name, and its whole path
        return max(tied, key=lambda column: len(column.texts[0]))
    raise ValueError(
        f"the images may be in any of {listing(c.title for c in tied)}; "
        "choose one with --image-column"
    )


def _rank(column: Column) -> tuple[int, ...]:
    texts = column.sample()
    files = sum(is_image_name(text) and "://" not in text for text in texts)
    is_index = not column.header and column.texts[:2] in (["0", "1"], ["1", "2"])
    by_header = image_header_rank(column.header)
    if column.is_flags:  # a label named "picture", unless the ids happen to be 0 and 1
        by_header = by_header == 1 and len(column.texts) == len(column.codes)
    return (
        2 * files >= len(texts),
        by_header,
        "://" not in texts[0],
        not (column.is_flags or is_index or label_header_rank(column.header)),
    )


def _base_name(text: str) -> str:
    return re.split(r"[/\\]", text)[-1]


def without_filler(table: Table, position: int) -> Table:
    """Drop empty rows, comments, repeats of the header and a last row of totals or remarks."""
    images = table.columns[position]
    alone = np.ones(len(images.codes), dtype=bool)  # nothing stands beside the image's cell
    for column in table.columns:
        if column is not images:
            alone &= column.codes == 0
    empty = images.codes == 0
    comment = table.columns[0].map(is_comment, bool)
    if (nameless := empty & ~alone & ~comment).any():
        raise table.bad_cell(images, nameless, "should name this row's image")
    if empty.all():
        raise ValueError("it lists no images")

    header = images.header
    filler = comment | (images.map(lambda text: text == header, bool) & ~empty)
    if alone.any():
        filler |= alone & images.map(lambda text: bool(_RULE.fullmatch(text)), bool)
    last = np.flatnonzero(~empty)[-1]
    text = images.cell(last)
    is_footnote = alone[last] and " " in text and is_image_name(images.texts[0])
    filler[last] |= bool(_TOTAL.fullmatch(text) or (is_footnote and not is_image_name(text)))
    if filler.any():
        numbers = ", ".join(map(str, table.numbers[filler][:8]))
        rows = counted(int(filler.sum()), "row")
        table.notes.append(f"Left out {rows} of totals, comments or headers: {numbers}.")
    return table.take(~(empty | filler)) if (empty | filler).any() else table
