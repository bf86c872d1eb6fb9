"""Labels that are the ends of paths, such as Animal > Cat, in a taxonomy or a photo library."""

from collections import defaultdict
from collections.abc import Iterable

from mlic_fast.data.names import name_key

Steps = tuple[str, ...]


def path_labels(paths: Iterable[Steps], *, flat_words: bool = False) -> dict[Steps, list[str]]:
    """For each path, its label and those of the shorter paths that it lies under.

    A label is named by its last step, or by its whole path if another path ends alike. With
    ``flat_words``, a path of one step only repeats a last step, and makes no rival for it.
    """
    keys = {path: tuple(map(name_key, path)) for path in set(paths)}
    alike = defaultdict(set)
    for key in keys.values():
        if len(key) > 1 or not flat_words:
            alike[key[-1]].add(key)
    known = set(keys.values())

    def name(path: Steps) -> str:
        return " > ".join(path) if len(alike[name_key(path[-1])]) > 1 else path[-1]

    return {
        path: [name(path[:end]) for end in range(len(path), 0, -1) if key[:end] in known]
        for path, key in keys.items()
    }
