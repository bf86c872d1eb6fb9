"""The contract that every model meets."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor, nn

from mlic_fast import _upgrade
from mlic_fast._checks import check_amount, check_choice, check_count, check_flag, check_number
from mlic_fast.graph import Graph
from mlic_fast.models import backbones
from mlic_fast.models._pooling import PEAK_SHARE, POOLINGS, coarsened, merge_regions, pool
from mlic_fast.models._precomputed import Precomputed, checked_stages
from mlic_fast.models._published import Published
from mlic_fast.models._summary import Summary, as_tokens

Features = Any
"""One [B, D, h, w] map, or a list of them for a model that taps several stages."""


@dataclass(frozen=True)
class Spec:
    """The arguments of `create_model`, with every default filled in."""

    labels: list[str]
    backbone: backbones.Source
    pretrained: bool
    cooccurrence: Any
    embeddings: Any
    options: dict[str, Any]


@dataclass(frozen=True)
class OptionGroup:
    """Options that several models share. As a model's argument, each field is an option."""


class Check(partial[None]):
    """In an option's annotation, it is given the name and the value before the model is built."""


Flag = Annotated[bool, Check(check_flag)]
Count = Annotated[int, Check(check_count)]
Size = Annotated[int, Check(check_count, low=1)]
OptionalSize = Annotated[int | None, Check(check_count, low=1)]
Share = Annotated[float, Check(check_number, low=0, high=1, high_included=True)]
Dropout = Annotated[float, Check(check_amount, below=1)]


def hidden_widths(hidden: int | Sequence[int]) -> list[int]:
    """The option ``hidden`` as one width per layer. A single number is one layer."""
    widths: list[Any] = list(hidden) if isinstance(hidden, list | tuple) else [hidden]
    for width in widths:
        check_count("hidden", width, 1)
    return widths


class Head(nn.Module):
    """Everything behind the backbone. Its ``forward`` takes a map [B, D, h, w] to logits [B, C]."""

    form: ClassVar[str]
    """The name of the plain PyTorch version of this head in ``reference.twins``, if it has one."""
    _input_widths: list[int] | None = None  # of the precomputed features that it is built for
    _carried: Mapping[str, Any] = {}  # what the config says of an earlier model that it carries

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A head that was built for precomputed features first checks and adapts them."""
        if self._input_widths is None:
            return super().__call__(*args, **kwargs)
        return super().__call__(adapted(self._input_widths, self, *args, *kwargs.values()))

    @property
    def is_matrix(self) -> bool:
        """Whether `fold` gives pooling and one matrix."""
        return False

    @property
    def signature(self) -> str:
        """Equal for heads whose `compact` gives the same tensor from the same backbone."""
        return "map" if type(self).compact is Head.compact else type(self).__qualname__

    def compact(self, features: Features) -> Tensor:
        """Apply the leading steps that have no parameters; `forward` also takes the result."""
        return features

    def embed(self, features: Features) -> Tensor:
        """The vector [B, D] that describes each image. The default is the mean of the map."""
        return features.mean((2, 3))

    def classifiers(self) -> Tensor | None:
        """Each label's weight vector, [C, D]. None stands for the last such parameter."""
        return None

    def widened(self, cached: Tensor) -> Tensor:
        """What `compact` gave, which may have been cached in float16, for `forward`."""
        return cached.float() if cached.dtype == torch.float16 else cached

    def locate(self, features: Features) -> Tensor:
        """Where each label scores highest, [B, C, 2], as x and y from 0 to 1."""
        raise ValueError(
            "this model cannot say where it saw a label: that needs linear, neighbours, ml_gcn or "
            "ml_m_gat with pooling=peaks, or dfa or sk_fusion with that and shortcut=true"
        )

    def summarized(self, cached: Tensor) -> Tensor:
        """The part of what `compact` gave that `start_from` is told about."""
        return cached

    def start_from(self, summary: Summary) -> None:
        """Suit the untrained weights to the data. The trainer calls this without gradients."""

    def start_biases(self, values: Tensor, *, pooled: bool = False) -> None:
        """Let the biases, if the head has any, add these values [C] to the logits.

        With ``pooled``, each image will be one vector.
        """

    def start_classifiers(self, weights: Tensor) -> None:
        """Give each label its row of ``weights`` [C, D], if it has a linear classifier of its own.

        They are for features as `summarized` gives them. This is called after `start_from`.
        """

    def adapt(self, features: Tensor) -> Tensor:
        """Precomputed vectors, tokens or a map, in a form that ``forward`` takes."""
        if features.ndim == 2:
            raise ValueError(
                "this head needs a map [B, D, h, w] or tokens [B, P, D], not one vector for each "
                f"image; got {list(features.shape)}"
            )
        return backbones.tokens_as_map(features) if features.ndim == 3 else features

    def fold(self) -> "Head":
        """A new head of one matrix with the same logits, or this head if it does not fold."""
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for old, new in _upgrade.renamed_keys(state_dict, self.state_dict(), prefix).items():
            state_dict[new] = state_dict.pop(old)  # torch has made a copy of the caller's dict
        super()._load_from_state_dict(state_dict, prefix, *args)


class PooledHead(Head):
    """A head that pools each image to a vector, or a few. A subclass defines `score` for them."""

    grid: int | None = None
    """With ``peaks``, a larger map is averaged down to this many patches a side."""
    peak_share: float = PEAK_SHARE
    """With ``peaks``, the highest score's share of a logit. The mean score has the rest."""

    def __init__(self, pooling: str = "avg") -> None:
        super().__init__()
        check_choice("pooling", pooling, POOLINGS)
        self.pooling = pooling

    @property
    def signature(self) -> str:
        own_steps = type(self).compact is not PooledHead.compact
        name = "map" if self.pooling == "peaks" else self.pooling
        name += "" if self.grid is None else f" of {self.grid} a side"
        return f"{super().signature} {name}" if own_steps else name

    def forward(self, features: Tensor) -> Tensor:
        if (x := self.compact(features)).ndim == 2:
            return self.score(x)
        x = as_tokens(x)
        logits = self.score(x.flatten(0, 1)).unflatten(0, (-1, x.shape[1]))
        if self.pooling == "regions":
            return merge_regions(logits)
        return torch.lerp(logits.mean(1), logits.amax(1), self.peak_share)

    def score(self, x: Tensor) -> Tensor:
        """The logits [N, C] of vectors [N, D]."""
        raise NotImplementedError

    def compact(self, features: Tensor) -> Tensor:
        return pool(coarsened(features, self.grid), self.pooling)

    def adapt(self, features: Tensor) -> Tensor:
        return features

    def embed(self, features: Tensor) -> Tensor:
        x = self.compact(features)
        return x if x.ndim == 2 else as_tokens(x).mean(1)

    def extra_repr(self) -> str:
        return f"pooling={self.pooling!r}"


class Model(nn.Module):
    """A backbone and a head that map normalised images [B, 3, H, W] to logits [B, C].

    A subclass has a ``name``, takes a `Spec` and its options, as keywords with defaults, and sets
    ``backbone`` and ``head``. It checks its options before it allocates anything.
    """

    name: ClassVar[str]
    default_backbone: ClassVar[str] = "resnet101"
    """Empty for a model that is its own network."""
    uses_graph: ClassVar[bool] = False
    """Whether the model reads ``cooccurrence`` and ``embeddings``."""

    backbone: nn.Module
    head: Head

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.labels = spec.labels
        self.min_image_size = 1
        self._backbone_name = backbones.source_name(spec.backbone)
        self._published = spec.backbone if isinstance(spec.backbone, Published) else None
        self._options = spec.options

    @classmethod
    def label_limit(cls, options: Mapping[str, Any]) -> int | None:
        """The most labels that the model takes with these options, or None for no limit."""
        return None

    @classmethod
    def _maps_read(cls, options: Mapping[str, Any]) -> str:
        """Which of its backbone's maps a built-in model reads with these options."""
        return "last"

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def forward_features(self, images: Tensor) -> Features:
        """The backbone's map [B, D, h, w], or a list of maps if the head taps several."""
        if isinstance(self.backbone, Precomputed):
            return adapted(self.backbone.widths, self.head, images)
        if images.ndim != 4 or images.shape[1] != 3:
            raise ValueError(f"images must have shape [B, 3, H, W], got {list(images.shape)}")
        self._check_sides(*images.shape[2:])
        # The user's module may call `view`, which fails on a channels-last batch.
        return self.run_backbone(
            self.backbone, images.contiguous() if self.own_backbone else images
        )

    @staticmethod
    def run_backbone(backbone: nn.Module, images: Tensor) -> Features:
        """How this model calls its backbone. The twin does the same with its own copy."""
        return backbones.feature_maps(backbone, images)[-1]

    def forward_head(self, features: Features) -> Tensor:
        """The logits [B, C], from `forward_features` or `frozen_features`."""
        return self.head(features)

    def frozen_features(self, images: Tensor) -> Tensor:
        """One tensor [B, ...] to cache while the backbone is frozen, for `forward_head`."""
        features = self.forward_features(images)
        return features if self.in_features else self.head.compact(features)

    def embed(self, images: Tensor) -> Tensor:
        """A vector [B, D] for each image, to search for similar ones."""
        return self.head.embed(self.forward_features(images))

    def classifiers(self) -> Tensor:
        """Each label's weight vector as it is now, [C, D], detached."""
        with backbones.evaluating(self.head):
            weights = self.head.classifiers()
            if weights is None:
                matrices = (p.flatten(1) for p in [*self.head.parameters()][::-1] if p.ndim > 1)
                weights = next((m for m in matrices if len(m) == len(self.labels)), None)
            if weights is None:
                raise NotImplementedError(
                    f"{type(self.head).__name__} has no matrix with a row for each label; "
                    "define its classifiers()"
                )
            return weights.clone()

    def for_inference(self) -> "Model":
        """An eval-mode copy, with the head folded into one matrix where it folds.

        The copy shares no memory with the model, so take a new one after more training. The
        model's own head stays unfolded.
        """
        head = self.head.fold()
        # The memo makes the copy take the folded head in place of this one.
        memo = {} if head is self.head else {id(self.head): head}
        return copy.deepcopy(self, memo).eval().requires_grad_(False)

    def set_grid(self, grid: int) -> None:
        """Change the option ``grid`` of a model that has it. No weight depends on it."""
        self._options["grid"] = grid
        for part in self.head.modules():
            if isinstance(part, PooledHead):
                part.grid = grid

    def check_image_size(self, size: int) -> None:
        """Raise ValueError unless the model can take square images of this side."""
        if self.in_features:
            raise ValueError(f"this {self.name} takes precomputed features, not images")
        self._check_sides(size, size)
        images = next(self.parameters()).new_zeros(1, 3, size, size)
        try:
            with backbones.evaluating(self):
                self.frozen_features(images)
        except backbones.SIZE_ERRORS as error:
            raise ValueError(
                f"{self._backbone_name or self.name} cannot take image size {size} "
                f"({self.data_config['image_size']} works): {error}"
            ) from error

    def check_features(self, features: Features) -> None:
        """Raise ValueError or TypeError unless the model can take these precomputed features."""
        if not self.in_features:
            raise ValueError(f"this {self.name} takes images, not precomputed features")
        self.forward_features(features)

    def _check_sides(self, height: int, width: int) -> None:
        if min(height, width) < self.min_image_size:
            raise ValueError(
                f"images of {height} × {width} are too small for this {self.name}: "
                f"the smallest image size that works is {self.min_image_size}"
            )

    @property
    def in_features(self) -> int | list[int] | None:
        """The width of the precomputed features that it takes in place of images, or None."""
        if not isinstance(self.backbone, Precomputed):
            return None
        widths = self.backbone.widths
        return widths[0] if len(widths) == 1 else list(widths)

    @property
    def own_backbone(self) -> bool:
        """Whether the backbone is the user's module, which `restore_model` must be given."""
        return self._backbone_name.startswith(backbones.OWN_MODULE)

    @property
    def is_built_in(self) -> bool:
        """Whether no code of the user's is in it, so that its config and weights say all."""
        return type(self).__module__.startswith(f"{__package__}.") and not self.own_backbone

    @property
    def can_freeze(self) -> bool:
        """Whether the head can be trained alone, on features that stay fixed."""
        return bool(self.default_backbone or self.in_features)

    @property
    def label_graph(self) -> Graph | None:
        """The graph that the head passes messages over, if it has one."""
        return None

    @property
    def data_config(self) -> dict[str, Any]:
        """The ``mean``, ``std``, ``interpolation`` and ``image_size`` that suit the backbone."""
        return backbones.data_config(self.backbone)

    @property
    def config(self) -> dict[str, Any]:
        """What `restore_model` needs besides the state dict, as JSON values."""
        config: dict[str, Any] = {
            "name": self.name,
            "labels": list(self.labels),
            "backbone": self._backbone_name or None,
            "options": copy.deepcopy(self._options),
        }
        if self._published:
            config["timm"] = self._published.config
        if backbones.reads_patches(self.backbone):
            config["patches"] = True
        if self.in_features:
            config["in_features"] = self.in_features
        return config | copy.deepcopy(dict(self.head._carried))


def adapted(widths: list[int], head: Head, features: Features) -> Features:
    """Check precomputed features, and give them the form and the dtype that ``head`` takes."""
    if len(widths) > 1 and isinstance(features, Tensor) and features.ndim == 3:
        return features  # `compact` has packed the stages
    weight = next(head.parameters())
    stages = [head.adapt(stage).to(weight.dtype) for stage in checked_stages(features, widths)]
    return stages[0] if len(stages) == 1 else stages
