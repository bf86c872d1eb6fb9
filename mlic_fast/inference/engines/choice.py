"""Which engine runs a backbone. ``docs/engines.md`` gives the rule."""

import os

import torch

from mlic_fast._checks import check_choice
from mlic_fast._progress import Note
from mlic_fast.data import Preprocessing
from mlic_fast.inference import hardware
from mlic_fast.inference.engines import cache
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.engines.converting import convert
from mlic_fast.models import Model

ENGINES = ("auto", "torch", "onnx", "int8")
"""``torch`` and ``onnx`` compute in float32."""

# Converting takes one core about seven seconds, which ONNX Runtime wins back on so many images.
_IMAGES_PER_THREAD, _FEWEST_IMAGES = 250, 500


def engine_named(name: str) -> str:
    """``name``, checked. The variable ``MLIC_FAST_ENGINE`` takes the place of ``auto``."""
    check_choice("engine", name, ENGINES)
    if name == "auto":
        name = os.environ.get("MLIC_FAST_ENGINE") or name
        check_choice("MLIC_FAST_ENGINE", name, ("auto", "torch", "onnx"))
    return name


def scoring_type(name: str, device: torch.device, half_scoring: bool) -> torch.dtype | None:
    """bfloat16, if a run with this setting is scored in it, whatever the size of the job."""
    wanted = half_scoring and name == "auto" and device.type == "cpu"
    return hardware.half_precision(device) if wanted else None


def is_worth_converting(images: int) -> bool:
    return images >= max(_IMAGES_PER_THREAD * torch.get_num_threads(), _FEWEST_IMAGES)


def converted_backbone(
    model: Model, steps: Preprocessing, source: str, note: Note, *, use_cache: bool
) -> Converted:
    """The float32 graph. Raises ValueError, which says why, for a backbone that does not convert.

    Only a model whose ``source`` says all that it computes may ``use_cache``. The user's code
    could change between two commands while its weights stay the same.
    """
    if not use_cache:
        return convert(model, steps, source)
    if (converted := cache.cached(source, steps.size)) is None:
        cache.keep(converted := convert(model, steps, source), note)
    return converted


def stays_on_torch(error: ValueError) -> str:
    return f"This run stays on torch, as {error}"
