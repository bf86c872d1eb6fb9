"""The images that a run trains on, and those that it is scored on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ImageOps

import mlic_fast as mf
from benchmarks.accuracy.plan import Data
from mlic_fast._files import staged
from mlic_fast.data import LabelSet


def drawn(data: LabelSet, images: int, seed: int = 0) -> LabelSet:
    """So many of its images, at random, in their own order."""
    return data.subset(np.sort(np.random.default_rng(seed).permutation(len(data))[:images]))


def shuffled(data: LabelSet, images: int) -> LabelSet:
    """So many of its images, in a random order, so that any part of them is a fair sample."""
    return data.subset(np.random.default_rng(0).permutation(len(data))[:images])


@dataclass(frozen=True)
class Voc:
    """The data set in ``folder``. Features and altered images are kept in ``scratch``."""

    folder: Path
    scratch: Path
    glove: Path | None = None

    @property
    def cache(self) -> Path:
        return self.scratch / "features"

    def sets(self, data: Data, seed: int) -> tuple[LabelSet, LabelSet]:
        """The seed draws the training images. The scored ones are the same for every seed."""
        train = self._drawn(data.train, data.images, seed)
        scored = self._drawn(data.scored, data.scored_images, 0)
        return (self._altered(train), self._altered(scored)) if data.altered else (train, scored)

    def _drawn(self, split: str, images: int, seed: int) -> LabelSet:
        whole = mf.read_labels(self.folder, split=split)
        return drawn(whole, images, seed) if images else whole

    def _altered(self, data: LabelSet) -> LabelSet:
        """Negatives of the photographs, upside down: no backbone was pretrained on such."""
        folder = self.scratch / "altered"
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{Path(path).stem}.png" for path in data.paths]
        for source, path in zip(data.paths, paths, strict=True):
            if not path.exists():  # staged, as another run may be about to read it
                with staged(folder, durable=False) as staging:
                    ImageOps.invert(mf.load_image(source)).rotate(180).save(staging / path.name)
        return LabelSet.from_targets(paths, data.targets, data.names)
