"""Which column of a table names the images, and which rows name none."""

import re
from dataclasses import replace

import numpy as np

from mlic_fast.data.images import is_image_name
from mlic_fast.data.names import counted, listing
from mlic_fast.data.readers.table.columns import Column, Table
from mlic_fast.data.readers.table.words import image_rank, is_comment

_RULE = re.compile(r"\W+")
_TOTAL = re.compile(r"(grand )?(totals?|sum|count):?|合计|总计", re.IGNORECASE)


def image_column(table: Table, name: str | None) -> Column:
    if not (ranks := {column: _rank(column) for column in table.columns if column.texts}):
        raise ValueError("it lists no images")
    if name is not None:
        return table.require(name, "--image-column")
    best = max(ranks.values())
    tied = [column for column in ranks if ranks[column] == best]
    if len(tied) == 1 or not any(best[:2]):
        return tied[0]
    if len({re.split(r"[/\\]", c.texts[0])[-1] for c in tied}) == 1:  # a name, and its whole path
        return max(tied, key=lambda column: len(column.texts[0]))
    titles = listing(column.title for column in tied)
    raise ValueError(f"the images may be in any of {titles}; choose one with --image-column")


def _rank(column: Column) -> tuple[int, ...]:
    texts = column.sample()
    files = sum(is_image_name(text) and "://" not in text for text in texts)
    is_index = not column.header and column.texts[:2] in (["0", "1"], ["1", "2"])
    by_header = image_rank(column.header) if column.header else int(is_image_name(texts[0]))
    if column.is_flags:  # a label named "picture", unless the ids happen to be 0 and 1
        by_header = by_header == 1 and len(column.texts) == len(column.codes)
    other_use = column.is_flags or is_index or column.rank
    return 2 * files >= len(texts), by_header, "://" not in texts[0], not other_use


def without_filler(table: Table, position: int) -> Table:
    """Drop empty rows, comments, repeats of the header and a last row of totals or remarks."""
    images = table.columns[position]
    alone = np.ones(len(images.codes), dtype=bool)  # nothing stands beside the image's cell
    for column in set(table.columns) - {images}:
        alone &= column.codes == 0
    empty, comment = images.codes == 0, table.columns[0].map(is_comment, bool)
    if (nameless := empty & ~alone & ~comment).any():
        raise table.bad_cell(images, nameless, "should name this row's image")
    if empty.all():
        raise ValueError("it lists no images")

    filler = comment | (images.map(images.header.__eq__, bool) & ~empty)
    if alone.any():
        filler |= alone & images.map(lambda text: bool(_RULE.fullmatch(text)), bool)
    last = np.flatnonzero(~empty)[-1]
    text = images.cell(last)
    is_footnote = alone[last] and " " in text and is_image_name(images.texts[0])
    if _TOTAL.fullmatch(text) or (is_footnote and not is_image_name(text)):
        filler |= images.codes == images.codes[last]  # a merged cell repeats it
    if filler.any():
        numbers = ", ".join(map(str, table.numbers[filler][:8]))
        rows = counted(int(filler.sum()), "row")
        table.notes.append(f"Left out {rows} of totals, comments or headers: {numbers}.")
    if (kept := ~(empty | filler)).all():
        return table
    return replace(
        table, columns=[c.take(kept) for c in table.columns], numbers=table.numbers[kept]
    )
