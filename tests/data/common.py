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


def make_images(folder, *names):
    paths = [folder / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 6), "red").save(path)
    return paths
