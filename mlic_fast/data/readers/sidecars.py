"""A folder of images with their tags beside them, in text files or in XMP."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from mlic_fast.data.images import files_under, is_image_name
from mlic_fast.data.labelset import LabelSet
from mlic_fast.data.names import counted, listing
from mlic_fast.data.readers.common import Options, from_pairs, no_such_split
from mlic_fast.data.tags import txt, xmp

_ENOUGH_TAGS = 30  # fewer may well be on one image each


def find(path: Path, split: str | None) -> list[Path]:
    files = (file for _, own in _images(path) for file in own) if path.is_dir() else ()
    return [path] if any(map(_may_have_tags, files)) else []


def _may_have_tags(file: str) -> bool:
    """An XMP file with only a rating has none. A damaged one is for `read` to name."""
    try:
        return file[-4:].lower() == ".txt" or xmp.keywords(Path(file).read_bytes()) is not None
    except ValueError:
        return True


def read(root: Path, options: Options) -> LabelSet:
    if options.split is not None:
        raise no_such_split(options.split, [])
    labelled, images = [], list(_images(root))
    kinds: set[str] = set()
    start = len(os.path.join(root, ""))  # noqa: PTH118 (keeps the last slash)
    for image, files in images:
        found = {file: tags for file in files if (tags := _tags(Path(file), options)) is not None}
        kinds.update(file[-4:].lower() for file in found)
        if found:
            labelled.append((image[start:], [tag for tags in found.values() for tag in tags]))
    notes = [f"Read the tags of the {' and '.join(sorted(kinds))} files beside the images."]
    if bare := len(images) - len(labelled):
        notes.append(f"Left out {counted(bare, 'image')} with no sidecar of tags, as unlabelled.")
    owners = Counter(file[start:] for _, files in images for file in files)
    if shared := [file for file, count in owners.items() if count > 1]:
        notes.append(f"Several images of one name take their tags from {listing(shared)}.")
    uses = Counter(tag for _, tags in labelled for tag in tags)
    if list(uses.values()).count(1) >= max(_ENOUGH_TAGS, 0.9 * uses.total()):
        raise ValueError(
            f"nearly every tag is on one image alone, as in {listing(uses, 2)}; "
            "expected tags between commas, and not captions"
        )
    return from_pairs(root, labelled, notes, options, own=True)


def _images(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Each image with its sidecars."""
    files = sorted(files_under(root))
    sidecars: dict[str, list[str]] = {}
    for file in files:
        if file[-4:].lower() in (".txt", ".xmp"):
            sidecars.setdefault(file[:-4], []).append(file)
    for image in filter(is_image_name, files):
        yield image, sidecars.get(image, []) + sidecars.get(image.rpartition(".")[0], [])


def _tags(file: Path, options: Options) -> list[str] | None:
    try:
        if file.suffix.lower() == ".xmp":
            return xmp.keywords(file.read_bytes())
        return txt.tags(file.read_text(options.encoding))
    except UnicodeError:
        raise ValueError(
            f"{file} is not {options.encoding.removesuffix('-sig')}; name the sidecars' encoding "
            "with --encoding, or save it as UTF-8"
        ) from None
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from error
