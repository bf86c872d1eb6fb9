"""Features that were computed elsewhere, in the place of a backbone."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from mlic_fast._checks import check_count, check_tensor


class Precomputed(nn.Module):
    """A backbone that has only the width of its features, or that of each of its stages."""

    def __init__(self, in_features: int | Sequence[int]) -> None:
        super().__init__()
        widths: Any = in_features if isinstance(in_features, list | tuple) else [in_features]
        for width in widths or [0]:
            check_count("in_features", width, 1)
        self.widths = [int(width) for width in widths]

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.widths))


def checked_stages(features: Any, widths: list[int]) -> list[Tensor]:
    """The features of each stage, once their types and shapes are known to fit."""
    if len(widths) == 1:
        return [_checked(features, widths[0], (2, 3, 4))]
    if not isinstance(features, list | tuple) or len(features) != len(widths):
        raise ValueError(
            f"features must be a list of {len(widths)} maps [B, D, h, w], one for each "
            f"stage, with D = {', '.join(map(str, widths))}"
        )
    return [_checked(*pair, (4,)) for pair in zip(features, widths, strict=True)]


def _checked(features: Tensor, width: int, ranks: tuple[int, ...]) -> Tensor:
    check_tensor("features", features)
    if (
        features.ndim not in ranks
        or features.shape[1 if features.ndim == 4 else -1] != width
        or 0 in features.shape[1:]
    ):
        shapes = {2: f"[B, {width}]", 3: f"[B, P, {width}]", 4: f"[B, {width}, h, w]"}
        raise ValueError(
            f"features must have shape {' or '.join(shapes[rank] for rank in ranks)}, "
            f"got {list(features.shape)}"
        )
    return features
