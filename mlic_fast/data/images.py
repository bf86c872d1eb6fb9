"""Opening, checking and finding image files."""

import os
import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from mlic_fast._checks import check_count
from mlic_fast._embedded import open_file, parquet_file, picture_columns
from mlic_fast._progress import Note, Track, unnoted, untracked
from mlic_fast._system import slashed
from mlic_fast.data.names import counted, listing
from mlic_fast.data.pixels import Levels, as_rgb, checked_levels, value_range

# If an image is named without its suffix, the first of these that exists is taken.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".tif", ".tiff"),
    *(".bmp", ".gif", ".jp2", ".ppm", ".pgm", ".pbm", ".heic", ".heif", ".hif"),
)
_NOT_THE_USERS = {
    *("__MACOSX", "$RECYCLE.BIN", "System Volume Information", "lost+found"),
    *("@eaDir", "#recycle", "#snapshot"),  # Synology
    *("@Recycle", "@Recently-Snapshot", "@Transcode"),  # QNAP
}
NOT_FOUND = "file not found"
CHECK_BATCH = 256
_HEIF = re.compile(rb"ftyp(he[iv][cxms]|mif1|msf1)")
_LEVEL_SAMPLE = 256  # images
# What makes a picture upright, by its EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# An editor's history can pass Pillow's limit for one chunk of text. That for a whole file stays.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

# The bytes with which a file ends, unless it has been cut short or has something appended.
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}

StrPath = str | os.PathLike[str]


class UnreadableImage(ValueError):
    """An image file is missing or broken."""


class _NeedsExtra(UnreadableImage):
    pass


def load_image(
    path: StrPath, *, min_side: int | None = None, levels: Levels = "file"
) -> Image.Image:
    """Open an image as upright 8-bit RGB, with transparent parts white.

    With ``min_side``, a JPEG is decoded at a half, a quarter or an eighth of its size, which is
    faster, if both its sides then keep that many pixels. ``levels`` may name the two values of an
    image of more than 8 bits that become black and white.

    Raises:
        ValueError: The file is missing, broken or past Pillow's pixel limit.
    """
    image = read_image(path, min_side, checked_levels(levels))
    return image if type(image) is Image.Image else image.copy()


def read_image(path: StrPath, min_side: int | None, levels: Levels) -> Image.Image:
    """As `load_image`, but without the copy that parts an image from its file's format."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file name, not {type(path).__name__}")
    if min_side is not None:
        check_count("min_side", min_side, 1)
    with _without_size_warning(), _opened(path) as image:
        return decoded(image, min_side, levels)


@contextmanager
def _opened(path: StrPath) -> Iterator[Image.Image]:
    """Given a name and not a file, Pillow maps a TIFF into memory, and scrambles a rotated one."""
    try:
        with open_file(path) as file:
            yield open_image(file)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types
        raise UnreadableImage(f"{os.fspath(path)}: {_reason(error)}") from error


def open_image(file: BinaryIO) -> Image.Image:
    """``Image.open``, which is taught HEIF when it first meets such a file."""
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        file.seek(4)
        if not _HEIF.match(file.read(8)):
            raise
    try:
        import pillow_heif
    except ImportError:
        raise _NeedsExtra('a HEIF photograph needs pip install "mlic-fast[heif]"') from None
    pillow_heif.register_heif_opener()
    return Image.open(file)


def fitting_levels(paths: Sequence[StrPath]) -> Levels:
    """The range that the deep images among a sample of these use, or "file" if none is deep.

    That of whole numbers is rounded up to whole bits, which leaves room for brighter images.
    """
    ranges, floats = [], False
    for row in range(0, len(paths), len(paths) // _LEVEL_SAMPLE + 1):
        with _without_size_warning(), _opened(paths[row]) as image:
            if (found := value_range(image)) and found[0] < found[1]:  # a blank one tells nothing
                ranges.append(found)
                floats |= image.mode == "F"
    low, high = min([0, *(r[0] for r in ranges)]), max([0, *(r[1] for r in ranges)])
    if high <= low:
        return "file"
    return low, high if floats else 2 ** max(int(high).bit_length(), 8) - 1


def check_images(
    paths: Sequence[StrPath], *, track: Track = untracked, quick: bool = False
) -> dict[int, str]:
    """Decode every image, and return the reason for each that fails, by its index.

    With ``quick``, a JPEG or PNG file that begins and ends as it should passes without decoding.
    """
    problems, starts = {}, range(0, len(paths), CHECK_BATCH)
    with _without_size_warning(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in track(starts, "Checking images", len(starts)):
            reasons = pool.map(partial(_problem, quick=quick), paths[start : start + CHECK_BATCH])
            problems.update({index: why for index, why in enumerate(reasons, start) if why})
    return problems


def find_images(sources: StrPath | Iterable[StrPath], *, note: Note = unnoted) -> list[Path]:
    """Replace each folder by the images at any depth in it, sorted, and without hidden ones.

    Links are followed, and ``note`` is told of the files that are passed over. A Parquet file
    stands for the pictures inside it. Anything else is kept, so that loading it can say what is
    wrong with it.
    """
    return list(map(Path, image_names(sources, note)))


def image_names(sources: StrPath | Iterable[StrPath], note: Note) -> list[str]:
    """`find_images` as strings, which a large library makes far sooner."""
    found: list[str] = []
    for source in map(Path, [sources] if isinstance(sources, str | os.PathLike) else sources):
        if not source.is_dir():
            found += _pictures_in(source) or [str(source)]
            continue
        files = sorted(files_under(source), key=lambda name: name.split("/"))
        inside = list(filter(is_image_name, files))
        rest = [name for name in files if not name.lower().endswith((*IMAGE_SUFFIXES, ".xmp"))]
        if not inside and (inside := [p for name in rest for p in _pictures_in(Path(name))]):
            rest = []
        kinds = sorted({os.path.splitext(name)[1] for name in rest})  # noqa: PTH122
        others = f"{counted(len(rest), 'file')} of other types ({listing(kinds)})"
        if not inside:
            raise ValueError(
                f"{source}: no images in this folder" + f", only {others}" * bool(kinds)
            )
        if kinds:
            note(f"Passed over {others} in {source}.")
        found += inside
    return found


def _pictures_in(shard: Path) -> list[str]:
    """Those of a Parquet file's column ``image``, or else of its first column of pictures."""
    if shard.suffix.lower() != ".parquet" or not shard.is_file():
        return []
    try:
        with parquet_file(shard) as file:
            if not (columns := picture_columns(file)):
                return []
            column = "image" if "image" in columns else columns[0]
            cells = enumerate(file.read([f"{column}.path"]).column(0).to_pylist())
    except ValueError as error:
        raise ValueError(f"{shard}: {error}") from error
    return [embedded_path(shard, column, row, cell and cell["path"]) for row, cell in cells]


def is_image_name(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)


def is_hidden(name: str) -> bool:
    """Also the bins, snapshots and thumbnails that archivers, systems and file servers add."""
    return name.startswith(".") or name in _NOT_THE_USERS


def embedded_path(shard: Path, column: str, row: int, stored: str | None) -> str:
    """The path of a picture inside a Parquet file. It ends in any name that was ``stored``."""
    name = re.split(r"[/\\]", stored or "")[-1]
    return f"{shard}/{column}/{row}/{name if is_image_name(name) else f'{row}.jpg'}"


def files_under(root: Path) -> Iterator[str]:
    """The files at any depth that are not hidden. Each name starts with ``root``, and has ``/``.

    A folder that several links lead to is entered once, and by its own name if it is inside.
    """
    seen, roots = set(), deque([str(root)])
    while roots:
        for folder, children, names in os.walk(roots.popleft()):
            if (real := os.path.realpath(folder)) in seen:
                children.clear()
                continue
            seen.add(real)
            start = slashed(folder).removesuffix("/") + "/"
            children[:] = sorted(name for name in children if not is_hidden(name))
            roots += filter(os.path.islink, (start + name for name in children))
            yield from (start + name for name in names if not is_hidden(name))


def upright_rgb(image: Image.Image, levels: Levels = "file") -> Image.Image:
    """A copy of an open image, turned upright and made RGB as `load_image` does for a file."""
    upright = decoded(image, None, levels, keep=True)
    return image.copy() if upright is image else upright


def decoded(
    image: Image.Image, min_side: int | None, levels: Levels, *, keep: bool = False
) -> Image.Image:
    """An open image as `load_image` gives it. That may be the image itself.

    Without ``keep``, the image may be closed, to free its memory.
    """
    if min_side is not None:
        image.draft(None, (min_side, min_side))
    name = getattr(getattr(image, "fp", None), "name", "An image")
    rgb = as_rgb(image, levels, name)
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception as error:  # the picture is sound, whatever its tags are
        warnings.warn(f"{name}: its EXIF data is malformed ({error})", stacklevel=1)
        turn = None
    if turn is not None:
        if rgb is not image and not keep:
            image.close()
        rgb = rgb.transpose(turn)
        rgb.info.clear()  # or the tag would turn it again
    return rgb


def _problem(path: StrPath, *, quick: bool) -> str | None:
    try:
        with _opened(path) as image:
            if quick and (ending := _ENDINGS.get(image.format or "")):
                with open_file(path) as file:
                    file.seek(-len(ending), os.SEEK_END)
                    if file.read() == ending:
                        return None
            decoded(image, 1, "file")  # at an eighth of its size, a JPEG is still read to its end
    except UnreadableImage as error:
        return _reason(error.__cause__)
    return None


def _reason(error: BaseException | None) -> str:
    if isinstance(error, _NeedsExtra):
        return str(error)
    if isinstance(error, FileNotFoundError):
        return NOT_FOUND
    if isinstance(error, UnidentifiedImageError):
        return "not an image that Pillow can read"
    if isinstance(error, Image.DecompressionBombError):
        return f"more than the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return f"broken image: {error}"


def _without_size_warning() -> warnings.catch_warnings:
    # Pillow warns from half its limit on, which a 108-megapixel phone passes.
    return warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
