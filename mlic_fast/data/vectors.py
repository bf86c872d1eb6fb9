"""Label vectors from word-vector files, arrays and sentence encoders."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, cast

import numpy as np
import torch

from mlic_fast._fingerprint import fingerprint
from mlic_fast.data.images import StrPath
from mlic_fast.data.names import listing, name_key

_FILE_SUFFIXES = (".txt", ".vec", ".bin", ".gz", ".npy", ".npz", ".pkl", ".zip")
_MAX_ENTRY = 1 << 20  # bytes of a word and its vector; a small .gz can hold an endless one


def label_vectors(source: StrPath, names: Sequence[str]) -> tuple[torch.Tensor, list[str]]:
    """The pair (vectors, notes): a vector for each label, and what the user should know.

    Args:
        source: A GloVe or word2vec file (binary if named ``.bin``; either may be gzipped), a
            ``.npy`` array with a row per label, or a sentence-transformers model's name or folder.
        names: The C label names.

    Returns:
        float32 [C, D], and notes that name the labels for which the source has no vector.
    """
    path = Path(source).expanduser()
    notes: list[str] = []
    try:
        if not path.is_file():
            if path.suffix.lower() in _FILE_SUFFIXES or (path.is_absolute() and not path.is_dir()):
                raise ValueError("file not found")
            vectors = _encode(os.fspath(source), names)
        elif path.suffix.lower() == ".npy":
            vectors, notes = _read_array(path, names)
        else:
            vectors, notes = _average_words(path, names)
        if not vectors.shape[1]:
            raise ValueError("the vectors have no numbers")
        if not (np.abs(vectors) <= np.finfo(np.float32).max).all():
            raise ValueError("the vectors hold NaN or infinity, or are too large for float32")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{os.fspath(source)}: not a whole gzip file ({error})") from error
    except (ValueError, OSError) as error:
        raise ValueError(f"{os.fspath(source)}: {error}") from error
    return torch.from_numpy(np.array(vectors, np.float32, order="C")), notes


def _encode(model: str, names: Sequence[str]) -> np.ndarray:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise ValueError(
            "file not found; to use a sentence-transformers model of this name, "
            'pip install "mlic-fast[text]"'
        ) from error
    try:
        encoder = SentenceTransformer(model, device="cpu")
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"neither a file nor a sentence-transformers model ({cause})") from error
    return encoder.encode([name.replace("_", " ") for name in names], show_progress_bar=False)


def _read_array(path: Path, names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    try:  # mapping it refuses pickles, and a shape that the file is too short for
        vectors = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # the header is parsed as Python, which fails in many ways
        raise ValueError(f"not a whole .npy array of plain numbers ({error})") from error
    if vectors.ndim != 2 or len(vectors) != len(names) or vectors.dtype.kind not in "fiub":
        raise ValueError(
            f"expected numbers of shape [{len(names)}, D], a row per label, "
            f"not {vectors.dtype} of shape {list(vectors.shape)}"
        )
    return vectors, [f"The rows of {path.name} are taken to be in this order: {listing(names, 4)}."]


def _average_words(path: Path, names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    parts = {name: re.findall(r"[^\s_/,;()-]+", name) or [name] for name in names}
    wanted = {form for name in names for word in (name, *parts[name]) for form in _forms(word)}
    table = _read_words(path, wanted)

    def known(word: str) -> np.ndarray | None:
        return next((table[form] for form in _forms(word) if form in table), None)

    if not table:
        raise ValueError(
            f"no vector for any label ({listing(names, 4)}); "
            "expected GloVe or word2vec text, or binary word2vec named .bin"
        )
    found = np.stack(list(table.values()))
    scale = np.sqrt(np.mean(found**2))

    vectors, missing = [], []
    for name in names:
        words = [known(name)] if known(name) is not None else list(map(known, parts[name]))
        present = [vector for vector in words if vector is not None]
        if len(present) < len(words):
            # Without it, "potted plant" with no "potted" would be the same label as "plant".
            seed = int(fingerprint(name_key(name))[:16], 16)
            present.append(scale * np.random.default_rng(seed).standard_normal(found.shape[1]))
            missing.append(name)
        vectors.append(np.mean(present, axis=0))
    note = (
        f"Not in {path.name}, or only in part, so given vectors of their own: {listing(missing)}."
    )
    return np.stack(vectors), [note] if missing else []


def _forms(word: str) -> tuple[bytes, ...]:
    return word.encode(), word.lower().encode(), word.capitalize().encode()


def _read_words(path: Path, wanted: set[bytes]) -> dict[bytes, np.ndarray]:
    """The wanted words' vectors. These files run to gigabytes, so no other line is parsed."""
    name = path.name.lower()
    read = _binary_words if name.removesuffix(".gz").endswith(".bin") else _text_words
    with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
        return dict(read(cast(IO[bytes], file), wanted))


def _text_words(file: IO[bytes], wanted: set[bytes]) -> Iterator[tuple[bytes, np.ndarray]]:
    width = 0
    for number, line in enumerate(iter(lambda: file.readline(_MAX_ENTRY), b""), 1):
        if len(line) == _MAX_ENTRY:
            raise ValueError(f"line {number} is past the limit of {_MAX_ENTRY:,} bytes")
        fields = line.removeprefix(b"\xef\xbb\xbf").split(None, 1)
        if len(fields) < 2 or (number == 1 and all(f.strip().isdigit() for f in fields)):
            continue  # blank, or word2vec's "count width"
        width = width or len(fields[1].split())
        if fields[0] not in wanted:
            continue
        values = fields[1].split()
        if len(values) > width:  # GloVe has a few entries with spaces, such as "at name@domain"
            continue
        if len(values) < width:
            raise ValueError(f"line {number} has {len(values)} numbers, and the first has {width}")
        try:
            yield fields[0], np.array(values, dtype=np.float32)
        except ValueError:
            raise ValueError(f"line {number} is not a word followed by numbers") from None


def _binary_words(file: IO[bytes], wanted: set[bytes]) -> Iterator[tuple[bytes, np.ndarray]]:
    header = re.fullmatch(rb"(\d+) ([1-9]\d{0,4})\s*", file.readline(64))
    if not header:
        raise ValueError("not binary word2vec, which starts with a line of count and width")
    count, size = int(header[1]), 4 * int(header[2])
    buffer, start = b"", 0
    for _ in range(count):
        while (space := buffer.find(b" ", start)) < 0 or len(buffer) <= space + size:
            if len(buffer) - start > _MAX_ENTRY:
                raise ValueError(f"a word is past the limit of {_MAX_ENTRY:,} bytes")
            if not (more := file.read(_MAX_ENTRY)):
                raise ValueError(f"the file ends before its {count:,} words do")
            buffer, start = buffer[start:] + more, 0
        word, start = buffer[start:space].lstrip(b"\n"), space + 1 + size
        if word in wanted:
            yield word, np.frombuffer(buffer[space + 1 : start], dtype="<f4")
