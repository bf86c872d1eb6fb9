import shlex

from PIL import Image

from mlic_fast import UNKNOWN

PETS = {"a.jpg": {"cat", "dog"}, "b.jpg": {"dog"}, "c.jpg": set(), "d.jpg": {"bird", "cat"}}


def labels_of(data):
    """Each image's positive labels, and its unknown ones with a question mark."""
    signs = {1: "", UNKNOWN: "?"}
    rows = data.targets.tolist()
    assert len({path.name for path in data.paths}) == len(rows)
    return {
        path.name: {name + signs[t] for name, t in zip(data.names, row, strict=True) if t}
        for path, row in zip(data.paths, rows, strict=True)
    }


def notes_of(data):
    return "\n".join(data.notes)


def shown_flags(data):
    """The flags that a table's first note shows, as keywords."""
    if not data.notes or not data.notes[0].startswith("Read as a table"):
        return {}
    words = shlex.split(data.notes[0].partition(": ")[2])
    return {k[2:].replace("-", "_"): v for k, v in zip(words[::2], words[1::2], strict=True)}


def make_images(folder, *names):
    paths = [folder / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 6), "red").save(path)
    return paths
