"""Label Studio's JSON export: the choices and the regions' labels of each task."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlic_fast.data.images import is_image_name
from mlic_fast.data.labelset import LabelSet
from mlic_fast.data.names import counted
from mlic_fast.data.readers.common import Options, from_pairs, no_such_split
from mlic_fast.data.readers.table.words import image_rank


def is_export(records: Any) -> bool:
    first = records[0] if isinstance(records, list) and records else None
    return isinstance(first, dict) and isinstance(first.get("data"), dict)


def read_tasks(tasks: list[Any], path: Path, options: Options) -> LabelSet:
    if options.split is not None:
        raise no_such_split(options.split, [])
    if flags := set(options.table_flags()) - {"--image-column"}:
        raise ValueError(f"this is not a table, so it has no use for {', '.join(sorted(flags))}")
    labelled = []
    for number, task in enumerate(tasks, 1):
        try:
            given = task.get("annotations") or task.get("completions") or []
            if done := [each for each in given if not each.get("was_cancelled")]:
                names = [name for each in done for name in _labels(each["result"] or [])]
                labelled.append((_image(task["data"], options.image_column, number), names))
        except (AttributeError, IndexError, KeyError, TypeError) as error:
            raise ValueError(f"task {number} is not as Label Studio exports it") from error
    notes = ["Read as Label Studio's JSON."]
    if skipped := len(tasks) - len(labelled):
        notes.append(f"Left out {counted(skipped, 'task')}, cancelled or not yet labelled.")
    askers = Counter(name for asked, name in {a for _, own in labelled for a in own} if asked)
    alike = {asked for _, own in labelled for asked, name in own if asked and askers[name] > 1}
    pairs = (
        (image, [f"{asked}: {name}" if asked in alike else name for asked, name in own])
        for image, own in labelled
    )
    return from_pairs(path, pairs, notes, options)


def _labels(results: list[Any]) -> Iterator[tuple[str, str]]:
    """Each label, and for a choice its question, since two questions may both offer Yes."""
    for result in results:
        for kind, values in result.get("value", {}).items():  # a relation has no value
            if kind in ("choices", "taxonomy") or kind.endswith("labels"):
                asked = str(result.get("from_name", "")) if kind == "choices" else ""
                for value in values if isinstance(values, list) else [values]:
                    yield asked, str(value[-1] if isinstance(value, list) else value)  # a leaf


def _image(data: dict[str, Any], key: str | None, number: int) -> str:
    texts = {name: text for name, text in data.items() if isinstance(text, str)}
    found = [name for name, text in texts.items() if is_image_name(text.partition("?")[0])]
    found = [key] if key else found or [name for name in texts if image_rank(name) == 2]
    if len(found) != 1 or found[0] not in texts:
        raise ValueError(f"task {number} has no single image; name its key with --image-column")
    return texts[found[0]]
