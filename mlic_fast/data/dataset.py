"""A PyTorch data set over labelled images."""

import torch
from torch.utils.data import Dataset

from mlic_fast.data.images import load_image
from mlic_fast.data.labelset import LabelSet
from mlic_fast.data.transforms import Preprocessing, Transform, eval_transform


class ImageDataset(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Pairs of a transformed image and its [C] int8 targets.

    Args:
        data: A `LabelSet`.
        transform: Applied to each RGB Pillow image. The default gives ImageNet's 224 px input.
    """

    def __init__(self, data: LabelSet, transform: Transform | None = None) -> None:
        if not isinstance(data, LabelSet):
            raise TypeError(
                f"data must be a LabelSet, as from read_labels, not a {type(data).__name__}"
            )
        self.data = data
        self.transform = eval_transform(Preprocessing()) if transform is None else transform

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = load_image(self.data.paths[index], levels=getattr(self.transform, "levels", "file"))
        return self.transform(image), self.data.rows([int(index)])[0]
