"""Checks the paths, names and targets of a label set that is given in Python."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from scipy import sparse

from mlic_fast._labels import UNKNOWN
from mlic_fast.data.names import Vocabulary, counted, listing
from mlic_fast.metrics.matrices import as_scipy, to_numpy


def checked_paths(paths: Any) -> list[str]:
    """The paths as absolute names, which stay right if the working folder changes."""
    names = []
    for index, path in enumerate(_ordered("paths", paths, "image files")):
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"paths[{index}] must be a file name, not {type(path).__name__}")
        names.append(os.path.abspath(path))  # noqa: PTH100 (keeps links, drops "..")
    if not names:
        raise ValueError("paths must hold at least one image")
    return names


def checked_names(names: Any) -> tuple[list[str], Vocabulary]:
    """The names as they were given, and a vocabulary that finds them under any spelling."""
    names, vocabulary = _ordered("names", names, "label names"), Vocabulary()
    for index, name in enumerate(names):
        if not isinstance(name, str):
            raise TypeError(f"names[{index}] must be a string, not {type(name).__name__}")
        if (first := vocabulary.require(name, f"names[{index}]")) != index:
            raise ValueError(f"names has one label twice: {listing([names[first], name])}")
    if not names:
        raise ValueError("names must hold at least one label")
    return [str(name) for name in names], vocabulary


def listed_pairs(
    labels: Any, images: int, names: Any
) -> tuple[list[str], list[int], np.ndarray, list[str]]:
    """The label names, the image and the label of each positive pair, and notes."""
    labels = _ordered("labels", labels, "lists of label names")
    if len(labels) != images:
        raise ValueError(
            f"labels must hold one list for each of the {counted(images, 'path')}, "
            f"but it holds {len(labels):,}"
        )
    fixed, vocabulary = (None, Vocabulary()) if names is None else checked_names(names)
    rows, found = [], []
    for row, listed in enumerate(labels):
        if isinstance(listed, str | bytes | Mapping) or not isinstance(listed, Iterable):
            raise TypeError(
                f'labels[{row}] must be a list of names, such as ["dog"], not {listed!r}'
            )
        for name in listed:
            if not isinstance(name, str):
                raise TypeError(
                    f"labels[{row}] must hold names, not {type(name).__name__}; "
                    "for rows of 0 and 1, use LabelSet.from_targets"
                )
            rows.append(row)
            found.append(vocabulary.require(name, f"labels[{row}]"))
            if fixed and found[-1] >= len(fixed):
                raise ValueError(
                    f"labels[{row}] has {name!r}, which is not in names ({listing(fixed)})"
                )
    if not vocabulary.names:
        raise ValueError("no image has a label; give names= to make a set with no positive")
    order = range(len(fixed)) if fixed else vocabulary.alphabetical()
    ordered = fixed or [vocabulary.names[index] for index in order]
    return ordered, rows, np.argsort(order)[found], vocabulary.notes()


def nonzero_targets(targets: Any, images: int, names: list[str]) -> tuple[np.ndarray, ...]:
    """The image, the label and the value of each target that is 1 or `UNKNOWN`."""
    if isinstance(targets, torch.Tensor):
        is_sparse = targets.layout != torch.strided and targets.ndim == 2
        targets = as_scipy(targets) if is_sparse else to_numpy(targets.to_dense())
    if np.ma.is_masked(targets):  # np.asarray would take the values under the mask
        raise TypeError("targets is a masked array: give targets.astype(int).filled(mf.UNKNOWN)")
    if not sparse.issparse(targets):
        try:
            targets = np.asarray(targets)
        except ValueError:
            raise ValueError("the rows of targets must all have the same length") from None
    if targets.dtype.kind not in "biuf":
        raise TypeError("targets must hold numbers; for lists of names, use LabelSet.from_lists")
    if targets.shape != (images, len(names)):
        raise ValueError(
            f"targets must have shape [{images}, {len(names)}], a row for each path and a column "
            f"for each name, got {list(targets.shape)}"
        )

    if sparse.issparse(targets):
        rows, labels, values = sparse.find(targets)
    else:
        rows, labels = targets.nonzero()
        values = targets[rows, labels]
    if len(odd := np.flatnonzero(~np.isin(values, (1, UNKNOWN)))):
        raise ValueError(
            f"targets must be 0, 1 or mf.UNKNOWN ({UNKNOWN}), but row {rows[odd[0]]} has "
            f"{values[odd[0]]:g} for {names[labels[odd[0]]]!r}"
        )
    return rows, labels, values


def _ordered(name: str, values: Any, kind: str) -> list[Any]:
    unordered = str | bytes | set | frozenset | Mapping
    if isinstance(values, unordered) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of {kind}, not a {type(values).__name__}")
    return list(values)
