"""Which extractor runs a backbone. ``docs/using.md`` gives the rule."""

import os
from typing import Any

import torch

from mlic_fast._checks import check_choice
from mlic_fast.data import Preprocessing
from mlic_fast.inference.devices import default_device
from mlic_fast.inference.engines import graph_cache
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.engines.converting import convert
from mlic_fast.inference.engines.engine import Engine
from mlic_fast.inference.engines.extractor import Extractor
from mlic_fast.inference.engines.in_fused import FusedExtractor
from mlic_fast.inference.engines.in_onnx import OnnxExtractor
from mlic_fast.inference.engines.in_torch import TorchExtractor

CPU_ENGINES = ("onnx", "int8", "fused")
ENGINES = ("auto", "torch", *CPU_ENGINES)
"""``torch`` and ``onnx`` compute in float32."""

# Converting takes one core about seven seconds, which ONNX Runtime wins back on so many images.
_IMAGES_PER_THREAD, _FEWEST_IMAGES = 250, 500


def engine_named(name: str) -> str:
    """``name``, checked. The variable ``MLIC_FAST_ENGINE`` takes the place of ``auto``."""
    check_choice("engine", name, ENGINES)
    if name == "auto":
        name = os.environ.get("MLIC_FAST_ENGINE") or name
        check_choice("MLIC_FAST_ENGINE", name, ("auto", "torch", "onnx", "fused"))
    return name


def extracts_on_cpu() -> bool:
    """Whether training does. Beside a GPU it does so only if ``MLIC_FAST_ENGINE`` asks for it."""
    return engine_named("auto") in CPU_ENGINES or default_device().type == "cpu"


def choose_extractor(
    engine: Engine,
    steps: Preprocessing,
    count: int,
    autocast: torch.dtype | None = None,
    **fields: Any,
) -> Extractor:
    """The extractor for a job of ``count`` images. ``fields`` are those of `Extractor`."""
    if autocast is None and _wants_a_stand_in(engine, steps, count):
        if engine.fused is not None:
            fields |= {"fused": engine.fused, "source": engine.key}
            return FusedExtractor(head=engine.outline().head, preprocessing=steps, **fields)
        try:
            engine.converted = engine.converted or float_graph(engine, steps)
        except ValueError as error:
            engine.note(f"This run stays on torch, as {error}")
            engine.name = "torch"
        else:
            fields |= {"converted": engine.converted, "built_in": engine.is_built_in}
            return OnnxExtractor(head=engine.outline().head, preprocessing=steps, **fields)
    fields |= {"model": (model := engine.model()), "autocast": autocast}
    return TorchExtractor(head=model.head, preprocessing=steps, **fields)


def is_worth_converting(images: int) -> bool:
    return images >= max(_IMAGES_PER_THREAD * torch.get_num_threads(), _FEWEST_IMAGES)


def float_graph(engine: Engine, steps: Preprocessing) -> Converted:
    """Raises ValueError, which says why, for a backbone that does not convert."""
    if not engine.is_built_in or engine.lent:
        return convert(engine.model(), steps, engine.key)
    if (converted := graph_cache.cached(engine.key, steps.size)) is None:
        graph_cache.keep(converted := convert(engine.model(), steps, engine.key), engine.note)
    return converted


def _wants_a_stand_in(engine: Engine, steps: Preprocessing, count: int) -> bool:
    if not engine.insists:
        pays = engine.converted is not None or is_worth_converting(count)
        as_stored = (
            engine.name in ("auto", "fused") and not engine.lent and not engine.change(steps)
        )
        return pays and as_stored and engine.is_built_in
    why = engine.change(steps)
    if why and engine.name == "int8":
        raise ValueError(f"this run cannot use its int8 backbone: {why}")
    if why and why != engine.set_aside:
        engine.note(f"This run goes on in torch, as {why}.")
    engine.set_aside = why
    return not why
