"""Label Studio's JSON export: the choices, taxonomies and regions' labels of each task."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlic_fast.data.hierarchy import Steps, path_labels
from mlic_fast.data.images import is_image_name
from mlic_fast.data.labelset import LabelSet
from mlic_fast.data.names import counted
from mlic_fast.data.readers.common import Options, from_pairs, no_such_split
from mlic_fast.data.readers.table.words import image_rank

_NOT_DONE = "was_cancelled", "skipped"

Answers = list[tuple[str, Steps]]
"""One person's labels for one image, each with its question if it is a choice."""


def is_export(records: Any) -> bool:
    first = records[0] if isinstance(records, list) and records else None
    return isinstance(first, dict) and isinstance(first.get("data"), dict)


def read_tasks(tasks: list[Any], path: Path, options: Options) -> LabelSet:
    if options.split is not None:
        raise no_such_split(options.split, [])
    options.refuse_table_flags("--image-column")
    given: list[tuple[str, list[tuple[bool, Answers]]]] = []
    for number, task in enumerate(tasks, 1):
        try:
            every = task.get("annotations") or task.get("completions") or []
            if done := [each for each in every if not any(map(each.get, _NOT_DONE))]:
                own = [(bool(a.get("ground_truth")), [*_answers(a["result"] or [])]) for a in done]
                given.append((_image(task["data"], options.image_column, number), own))
        except (AttributeError, IndexError, KeyError, TypeError) as error:
            raise ValueError(f"task {number} is not as Label Studio exports it") from error
    notes = ["Read as Label Studio's JSON."]
    if skipped := len(tasks) - len(given):
        notes.append(f"Left out {counted(skipped, 'task')}, cancelled or not yet labelled.")
    if several := sum(len(own) > 1 for _, own in given):
        notes.append(
            f"Several people labelled {counted(several, 'image')}. The ground truth counts, or "
            "else the majority, and a tie is unknown."
        )

    labels = _labels({a for _, own in given for _, answers in own for a in answers})
    pairs, ties = [], []
    for image, own in given:
        voters = [answers for is_truth, answers in own if is_truth] or [a for _, a in own]
        votes = Counter(n for each in voters for n in {n: 0 for a in each for n in labels[a]})
        pairs.append((image, [name for name, count in votes.items() if 2 * count > len(voters)]))
        ties.append((image, [name for name, count in votes.items() if 2 * count == len(voters)]))
    tied = (name for _, names in ties for name in names)
    return from_pairs(path, pairs, notes, options, names=tied, unsure=ties)


def _labels(answers: set[tuple[str, Steps]]) -> dict[tuple[str, Steps], list[str]]:
    """Two questions may both offer Yes. The answers of such a question are named after it."""
    askers = Counter(steps for asked, steps in answers if asked)
    alike = {asked for asked, steps in answers if asked and askers[steps] > 1}
    paths = {a: (f"{a[0]}: {a[1][0]}", *a[1][1:]) if a[0] in alike else a[1] for a in answers}
    labels = path_labels(paths.values())
    return {answer: labels[path] for answer, path in paths.items()}


def _answers(results: list[Any]) -> Iterator[tuple[str, Steps]]:
    for result in results:
        for kind, values in result.get("value", {}).items():  # a relation has no value
            if kind in ("choices", "taxonomy") or kind.endswith("labels"):
                asked = str(result.get("from_name", "")) if kind == "choices" else ""
                for value in values if isinstance(values, list) else [values]:
                    steps = value if isinstance(value, list) else [value]
                    if not steps or any(isinstance(step, list | dict) for step in steps):
                        raise TypeError
                    yield asked, tuple(map(str, steps))


def _image(data: dict[str, Any], key: str | None, number: int) -> str:
    texts = {name: text for name, text in data.items() if isinstance(text, str)}
    named = {name: (text, text.partition("?")[0]) for name, text in texts.items()}
    found = [name for name, forms in named.items() if any(map(is_image_name, forms))]
    found = [key] if key else found or [name for name in texts if image_rank(name) == 2]
    if len(found) != 1 or found[0] not in texts:
        raise ValueError(f"task {number} has no single image; name its key with --image-column")
    return texts[found[0]]
