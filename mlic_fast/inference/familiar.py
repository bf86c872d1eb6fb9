"""What a run's training pictures looked like, and whether another picture is like them."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from mlic_fast._progress import Note
from mlic_fast.data.empty_frames import BLANK, KINDS, NOISE
from mlic_fast.inference.batching import Function, OnError, Rows
from mlic_fast.inference.engines.extractor import Extractor
from mlic_fast.inference.pictures import Picture
from mlic_fast.runs import folder as files

_EXAMPLES, _FEWEST_GROUPS, _FEWEST_FRAMES = 256, 8, 3
_USUAL = 0.01  # the share of a run's own pictures that may be marked, for each reason
_CAUTION = 25  # with so many examples, the radius reaches twice as far past the median


class Verdict(IntEnum):
    FAMILIAR = 0
    UNFAMILIAR = 1
    BLANK = 2
    """It is unfamiliar too, and gets no tag."""


class Familiar(NamedTuple):
    """A picture is familiar if its vector lies within the radius of some example.

    Attributes:
        examples: [K, D], the vectors of some training pictures.
        radii: [K].
        empty: [2] bool: whether blank frames, and noise, are a part of the training set.
    """

    examples: Tensor
    radii: Tensor
    empty: Tensor

    @classmethod
    def of(cls, vectors: Tensor, groups: np.ndarray, kinds: np.ndarray) -> Self:
        """``vectors`` [n, D] are a sample in random order, and ``groups`` are theirs.

        ``kinds`` is the `emptiness` of every training picture. The radius takes in nearly all of
        the sample, each as seen from the examples of other groups.
        """
        vectors, own = vectors.float(), torch.from_numpy(groups)
        usual = max(_USUAL * len(kinds), _FEWEST_FRAMES)
        empty = torch.tensor([bool((kinds == kind).sum() >= usual) for kind in KINDS])
        firsts = np.sort(np.unique(groups, return_index=True)[1])[:_EXAMPLES]
        gaps = _distances(vectors, vectors[firsts])
        radius = torch.tensor(torch.inf)
        if len(firsts) >= _FEWEST_GROUPS:
            apart = gaps.masked_fill(own[:, None] == own[firsts], torch.inf).amin(1)
            highest = apart.quantile(1 - _USUAL, interpolation="higher")
            radius = highest + (highest - apart.median()) * _CAUTION / len(firsts)
        examples = torch.cat([vectors[firsts], vectors[gaps.amin(1) > radius]])
        return cls(examples, radius.repeat(len(examples)), empty)

    @classmethod
    def read(cls, folder: Path, note: Note) -> Self | None:
        """None for a run that has no such file, and with a note for a damaged one."""
        if not (file := folder / files.FAMILIAR).exists():
            return None
        try:
            found = cls(**files.read_tensors(file))
            shapes = found.examples.ndim, found.radii.shape, found.empty.shape, found.empty.dtype
            if shapes == (2, found.examples.shape[:1], (len(KINDS),), torch.bool):
                return found
        except (TypeError, ValueError):
            pass
        note(f"{file} is damaged, so only blank frames are known to be unfamiliar.")
        return None

    def serialised(self) -> bytes:
        return safetensors.torch.save(self._asdict())

    def joined(self, other: "Familiar") -> "Familiar":
        examples, radii = (torch.cat(pair) for pair in zip(self[:2], other[:2], strict=True))
        return Familiar(examples, radii, self.empty | other.empty)

    def is_far(self, vectors: Tensor) -> Tensor:
        """[B] bool, on their device. A model of another width is no longer the one described."""
        if vectors.shape[1:] != self.examples.shape[1:]:
            return vectors.new_zeros(len(vectors), dtype=torch.bool)
        with torch.autocast(vectors.device.type, enabled=False):
            gaps = _distances(vectors.float(), self.examples)
        return ~(gaps <= self.radii).any(1)


def judged(
    extractor: Extractor,
    function: Function,
    familiar: Familiar | None,
    images: Sequence[Picture],
    indices: Sequence[int],
    on_error: OnError,
) -> Iterator[Rows]:
    """What ``function`` gives for each image, flattened, and then its `Verdict`."""
    strange = {BLANK} if familiar is None else {BLANK, NOISE}
    if familiar is not None:
        strange -= {kind for kind, usual in zip(KINDS, familiar.empty, strict=True) if usual}
        place = next(extractor.head.parameters(), familiar.radii).device
        familiar = Familiar(*(part.to(place) for part in familiar))
    both = partial(_with_distance, function, extractor.head.embed, familiar)
    for done, rows in extractor.outputs(both, images, indices, on_error):
        marks = []
        for index, far in zip(done, rows[:, -1].tolist(), strict=True):
            kind = extractor.empty.pop(index, "")
            mark = Verdict.BLANK if kind == BLANK else Verdict.UNFAMILIAR
            marks.append(mark if far or kind in strange else Verdict.FAMILIAR)
        yield done, torch.cat([rows[:, :-1], torch.tensor(marks)[:, None]], 1)


def _with_distance(
    function: Function, embed: Function, familiar: Familiar | None, features: Any
) -> Tensor:
    outputs = function(features).float().flatten(1)
    far = outputs.new_zeros(len(outputs)) if familiar is None else familiar.is_far(embed(features))
    return torch.cat([outputs, far[:, None]], 1)


def _distances(vectors: Tensor, examples: Tensor) -> Tensor:
    """By differences, as products would lose a small gap between two long vectors."""
    return torch.cdist(vectors, examples, compute_mode="donot_use_mm_for_euclid_dist")
