"""A frozen backbone's features: computed once, and kept between runs on request."""

import hashlib
import io
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import PIL
import torch
from torch import Tensor, nn

from mlic_fast import __version__
from mlic_fast._files import staged
from mlic_fast.inference.batching import ImageBatcher, Rows, collect
from mlic_fast.inference.engines.batching import ConvertedBatcher
from mlic_fast.inference.pictures import Picture
from mlic_fast.inference.processes import ALONE, Processes

_EXTRACTING = "Extracting features"


def extract_features(
    batcher: ImageBatcher,
    images: Sequence[Picture],
    cache: str | os.PathLike[str] | None = None,
    processes: Processes = ALONE,
    *,
    half_maps: bool = False,
) -> Tensor:
    """``frozen_features`` of every image, as float32 [N, ...] on the CPU.

    With ``half_maps``, features that are whole maps [N, D, h, w] are rounded to float16.
    """
    share = processes.share(len(images))
    if cache is None:
        rows = _extracted(batcher, images, share, half_maps)
    else:
        rows = FeatureCache(batcher, Path(cache), half_maps).rows(images, share)
    return collect(processes.merged(rows), len(images))


def _extracted(
    batcher: ImageBatcher,
    images: Sequence[Picture],
    indices: Sequence[int],
    half_maps: bool,
    on_error: Callable[[ValueError], object] | None = None,
) -> Iterator[Rows]:
    if not batcher.model.can_freeze:
        raise ValueError(f"{batcher.model.name} has no backbone, and so no features to cache")
    extract, largest = batcher.frozen_features, torch.finfo(torch.float16).max
    batches = batcher.batches(extract, images, indices, on_error=on_error, description=_EXTRACTING)
    for done, rows in batches:
        yield done, rows.clamp(-largest, largest).half() if half_maps and rows.ndim == 4 else rows


@dataclass(frozen=True)
class FeatureCache:
    """A file per image, named by its bytes, in a folder named by all else that shapes features.

    So nothing in the cache can be stale, and an extraction that was stopped goes on where it was.
    """

    batcher: ImageBatcher
    root: Path
    half_maps: bool

    @cached_property
    def _folder(self) -> Path:
        folder = self.root / _network_key(self.batcher, self.half_maps)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def rows(
        self,
        images: Sequence[Picture],
        indices: Sequence[int],
        on_error: Callable[[ValueError], object] | None = None,
    ) -> Iterator[Rows]:
        """The features of the images at ``indices``, those that are stored first."""
        missing: dict[int, Path | None] = {}
        for index in indices:
            file = _file_for(images[index], self._folder)
            if file is not None and (row := _read(file)) is not None:
                yield [index], row[None]
            else:
                missing[index] = file

        for done, rows in _extracted(self.batcher, images, list(missing), self.half_maps, on_error):
            for index, row in zip(done, rows, strict=True):
                if file := missing[index]:
                    _write(file, row)
            yield done, rows


def backbone_key(batcher: ImageBatcher, half_maps: bool) -> str:
    """Names all that shapes the features. With a graph at hand, it does not build the network."""
    if not isinstance(batcher, ConvertedBatcher):
        return _network_key(batcher, half_maps)
    source = batcher.converted.facts.source
    return repr((__version__, source, batcher.preprocessing, batcher.arithmetic, half_maps))


def _network_key(batcher: ImageBatcher, half_maps: bool) -> str:
    import timm

    model, versions = batcher.whole_model, (__version__, timm.__version__, PIL.__version__)
    network = model.config["backbone"], model.frozen_signature
    if model.own_backbone:  # two modules can share their class and their weights
        network = repr(model.backbone), model.frozen_signature
    settings = repr((versions, network, batcher.preprocessing, batcher.arithmetic))
    return weights_digest(model.backbone, settings + "half maps" * half_maps)[:32]


def weights_digest(module: nn.Module, prefix: str = "") -> str:
    digest = hashlib.sha256(prefix.encode())
    for name, tensor in module.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _file_for(image: Picture, folder: Path) -> Path | None:
    """Where the image's features belong; None for one that is not a file."""
    if not isinstance(image, str | os.PathLike) or not Path(image).is_file():
        return None
    try:
        with Path(image).open("rb") as file:
            return folder / f"{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}.npy"
    except OSError:  # loading it will say why
        return None


def _read(file: Path) -> Tensor | None:
    """None for a file that is absent or damaged, whose features are then computed again."""
    try:
        content = file.read_bytes()
    except OSError:
        return None
    if content[-4:] != _checksum(memoryview(content)[:-4]) or len(content) == 4:
        return None
    return torch.from_numpy(np.load(io.BytesIO(content)))


def _checksum(content: memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(4)


def _write(file: Path, row: Tensor) -> None:
    try:
        # Several runs may share the cache. A file that a power cut damages is computed again.
        with staged(file.parent, durable=False) as staging:
            np.save(content := io.BytesIO(), row.numpy())
            (staging / file.name).write_bytes(content.getvalue() + _checksum(content.getbuffer()))
    except OSError as error:
        raise OSError(f"cannot write to the feature cache {file.parent}: {error}") from error
