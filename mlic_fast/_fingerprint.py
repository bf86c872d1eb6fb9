"""Naming content by its SHA-256."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from mlic_fast._embedded import open_file

Part = str | bytes | Tensor | Path
"""A path stands for the content of its file."""


def fingerprint(*parts: Part | Iterable[Part]) -> str:
    """The digest of the parts' bytes, one after another. Stored runs hold such digests."""
    digest = hashlib.sha256()
    for group in parts:
        for part in [group] if isinstance(group, Part) else group:
            if isinstance(part, Tensor):
                digest.update(
                    part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
                )
            elif isinstance(part, Path):
                with open_file(part) as file:
                    hashlib.file_digest(file, lambda: digest)  # type: ignore[call-overload]
            else:
                digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()


def named(tensors: Mapping[str, Tensor]) -> Iterator[Part]:
    """A state dict as parts."""
    for pair in tensors.items():
        yield from pair
