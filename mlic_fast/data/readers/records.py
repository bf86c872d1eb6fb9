"""Tables whose cells have types: JSON Lines, JSON records, Parquet and pandas DataFrames.

Each cell becomes the text that it would be in CSV, and the table reader does the rest.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mlic_fast.data.labelset import LabelSet
from mlic_fast.data.readers import label_studio
from mlic_fast.data.readers.common import Options, named_for_split, visible_files
from mlic_fast.data.readers.table import read_table
from mlic_fast.data.readers.table.columns import Row, Table, gather

_SUFFIXES = (".jsonl", ".ndjson", ".parquet", ".json")


def find(path: Path, split: str | None) -> list[Path]:
    files = visible_files(path, *_SUFFIXES) if path.is_dir() else [path]
    files = [file for file in files if file.suffix.lower() in _SUFFIXES and file.is_file()]
    files = [file for file in files if file.suffix.lower() != ".json" or holds_a_list(file)]
    return named_for_split(files, split) or files


def holds_a_list(file: Path) -> bool:
    """Tells records from COCO's JSON, which is an object."""
    with file.open("rb") as raw:
        return raw.read(4096).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"[")


def read(path: Path, options: Options) -> LabelSet:
    records: Iterable[Any]
    if path.suffix.lower() == ".parquet":
        records = _parquet(path)
    elif path.suffix.lower() == ".json":
        records = _parsed(path.read_text(options.encoding), "it")
        if label_studio.is_export(records):
            return label_studio.read_tasks(records, path, options)
    else:
        records = _lines(path, options.encoding)
    return read_table(_table(records), path, options)


def is_frame(source: object) -> bool:
    return hasattr(source, "itertuples") and hasattr(source, "columns")


def read_frame(frame: Any, options: Options) -> LabelSet:
    """Images are sought as for a label file in the working folder."""
    if any(frame.index.names) or frame.index.dtype.kind not in "iu":  # it is more than row numbers
        frame = frame.reset_index(drop=set(frame.index.names) <= set(frame.columns))
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    header = [str(name).strip() for name in frame.columns]
    table = gather(header, (list(map(_text, row)) for row in rows), 1)
    return read_table(table, Path.cwd() / "DataFrame", options)


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from error


def _lines(path: Path, encoding: str) -> Iterator[Any]:
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(file, 1):
            yield _parsed(line, f"line {number}") if line.strip() else {}


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise ValueError("Parquet needs pyarrow: pip install 'mlic-fast[parquet]'") from None
    try:
        with path.open("rb") as file:
            for batch in parquet.ParquetFile(file).iter_batches(1024):
                yield from batch.to_pylist()
    except ArrowException as error:
        raise ValueError(f"not a Parquet file, or a damaged one ({error})") from error


def _table(records: Iterable[Any]) -> Table:
    header: list[str] = []  # grows while the rows are gathered, as a key may first appear late
    keys: dict[str, None] = {}

    def rows() -> Iterator[Row]:
        for number, record in enumerate(records, 1):
            if not isinstance(record, dict):
                example = '{"image": "a.jpg", "labels": ["cat"]}'
                raise ValueError(f"row {number} is not a record such as {example}")
            if not record.keys() <= keys.keys():
                keys.update(dict.fromkeys(record))
                header[:] = map(str.strip, keys)
            yield [_text(record.get(key)) for key in keys] if record else []

    return gather(header, rows(), 1)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    value = _plain(value)
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:  # Hugging Face's image
        if not value["path"]:
            raise ValueError("its images are inside the table; save them as files, and list those")
        return str(value["path"])
    if isinstance(value, list | Mapping):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or isinstance(value, bytes) else str(value)


def _plain(value: Any) -> Any:
    """Python's own types, with None for NaN and whole numbers as integers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set | frozenset):
        return [item for item in map(_plain, value) if item is not None]
    if isinstance(value, float):
        return int(value) if value.is_integer() else value if value == value else None
    return value
