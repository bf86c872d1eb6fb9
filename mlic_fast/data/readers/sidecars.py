"""A folder of images with their tags beside them, in text files or in XMP."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from mlic_fast.data.hierarchy import Steps, path_labels
from mlic_fast.data.images import files_under, is_image_name
from mlic_fast.data.labelset import LabelSet
from mlic_fast.data.names import counted, listing
from mlic_fast.data.readers import folders
from mlic_fast.data.readers.common import Options, from_pairs, no_such_split
from mlic_fast.data.tags import txt, xmp
from mlic_fast.data.tags.journal import Journal
from mlic_fast.data.tags.keywords import Keywords

_ENOUGH_TAGS = 30  # fewer may well be on one image each


def find(path: Path, options: Options) -> list[Path]:
    """A few stray notes, of which no two share a tag, give way to a folder for each label."""
    images, journal, labelled = list(_images(path)) if path.is_dir() else [], Journal(), 0
    seen: set[Steps] = set()
    for _, files in images:
        paths = None
        for file in files:
            try:
                found = _keywords(Path(file), journal, options)
            except ValueError:  # `read` names it
                found = Keywords([])
            paths = paths if found is None else [*(paths or ()), *found.paths]
        if paths is not None:
            if not seen.isdisjoint(paths) or 2 * (labelled := labelled + 1) >= len(images):
                return [path]
            seen.update(paths)
    return [path] if labelled and not folders.find(path, options) else []


def read(root: Path, options: Options) -> LabelSet:
    if options.split is not None:
        raise no_such_split(options.split, [])
    images, journal, start = list(_images(root)), Journal(), len(os.path.join(root, ""))  # noqa: PTH118
    labelled: dict[str, list[Keywords]] = {}
    kinds, owners = set[str](), Counter[str]()
    for image, files in images:
        for file in files:
            if (found := _keywords(Path(file), journal, options)) is not None:
                labelled.setdefault(image[start:], []).append(found)
                kinds.add(file[-4:].lower())
                owners[file[start:]] += 1
    notes = [f"Read the tags of the {' and '.join(sorted(kinds))} files beside the images."]
    if bare := len(images) - len(labelled):
        more = "" if options.predicted else " What predict writes is read only with --predicted."
        notes.append(
            f"Left out {counted(bare, 'image')} with no tags of yours, as unlabelled.{more}"
        )
    if shared := [file for file, count in owners.items() if count > 1]:
        notes.append(f"Several images of one name take their tags from {listing(shared)}.")

    paths = {image: {p for each in own for p in each.paths} for image, own in labelled.items()}
    uses = Counter(path for own in paths.values() for path in own)
    if list(uses.values()).count(1) >= max(_ENOUGH_TAGS, 0.9 * uses.total()):
        raise ValueError(
            f"nearly every tag is on one image alone, as in {listing((p[-1] for p in uses), 2)}; "
            "expected tags between commas, and not captions"
        )
    labels = path_labels(uses, flat_words=True)
    pairs = ((image, [n for p in sorted(own) for n in labels[p]]) for image, own in paths.items())
    unsure = [(image, each.unsure) for image, own in labelled.items() for each in own]
    if standing := sorted({tag for _, tags in unsure for tag in tags}):
        notes.append(
            f"Where predict's {listing(standing)} stand beside your tags, they are not taken as "
            "labels; --predicted takes them."
        )
    return from_pairs(root, pairs, notes, options, own=True, unsure=unsure)


def _images(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Each image with its sidecars."""
    files = sorted(files_under(root))
    sidecars: dict[str, list[str]] = {}
    for file in files:
        if file[-4:].lower() in (".txt", ".xmp"):
            sidecars.setdefault(file[:-4], []).append(file)
    for image in filter(is_image_name, files):
        yield image, sidecars.get(image, []) + sidecars.get(image.rpartition(".")[0], [])


def _keywords(file: Path, journal: Journal, options: Options) -> Keywords | None:
    try:
        if file.suffix.lower() == ".xmp":
            return xmp.read(file.read_bytes(), predicted=options.predicted)
        record = journal.record(file)
        return txt.read(file.read_text(options.encoding), record, predicted=options.predicted)
    except UnicodeError:
        raise ValueError(
            f"{file} is not {options.encoding.removesuffix('-sig')}; name the sidecars' encoding "
            "with --encoding, or save it as UTF-8"
        ) from None
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from error
