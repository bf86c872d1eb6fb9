"""What earlier releases stored, in today's form. Nothing else knows their forms."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from mlic_fast._fingerprint import fingerprint, named
from mlic_fast._json import to_json

_POOLING_OPTIONS = ("pooling", "standardize", "grid", "peak_share", "class_token")


def model_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model's config as it would be written today. It needs only ``name`` and ``options``.

    ``neighbours`` was an option of ``ml_gcn`` and ``ml_m_gat``, which above 0 replaced the papers'
    layers. A config that lacks newer options stays so, as their defaults give its model.
    """
    name, options = config["name"], dict(config["options"])
    if name not in ("ml_gcn", "ml_m_gat"):
        return dict(config)
    if options.get("neighbours"):
        heads = {} if name == "ml_gcn" else {"_heads": options.get("heads", 8)}
        kept = {k: options[k] for k in ("neighbours", "p", *_POOLING_OPTIONS) if k in options}
        return {**config, "name": "neighbours", "options": kept | heads}
    dropped = ("neighbours",) if name == "ml_gcn" else ("neighbours", "p")
    return {**config, "options": {k: v for k, v in options.items() if k not in dropped}}


def flat_key(key: str) -> str:
    """The name that a head's tensor had before heads were wrapped. Such a name stays as it is."""
    key = re.sub(r"\bwrapped\.", "", key)
    return re.sub(r"\b(anchor|kept)_(weight|bias|learns|head)\b", r"\1.\2", key)


def renamed_keys(stored: Iterable[str], own: Iterable[str], prefix: str = "") -> dict[str, str]:
    """Today's key for each of the ``stored`` keys that a head has under another name.

    Args:
        stored: The keys of a state dict.
        own: The keys of the head's own state dict.
        prefix: What the head's keys begin with in ``stored``.
    """
    own = set(own)
    by_flat = {flat_key(key): key for key in own}
    keys = (key.removeprefix(prefix) for key in stored if key.startswith(prefix))
    flat = {key: flat_key(key) for key in keys if key not in own}
    return {prefix + key: prefix + by_flat[name] for key, name in flat.items() if name in by_flat}


# The settings that formats 1 and 2 left out of a recipe while they had these values.
_UNSAID = {
    **dict.fromkeys(("half_maps", "head_first", "closed_form", "reduced_decoding"), False),
    **{"onnx": False, "int8": False, "fused": False, "loss_options": {}, "cache_gb": 0.0},
    **{"max_batch_size": 0, "tune_stages": 0, "min_count": 0, "folds": 0, "bias_lr_scale": 1.0},
    **{"backbone_first": False, "use_names": False},
}
_DROPPED = ("edition", "stable_split", "half_scoring")


def run_record(record: dict[str, Any]) -> dict[str, Any]:
    """The description or the checkpoint of a run, in today's format."""
    if record["format_version"] >= 3:
        return record
    then = dict(record["recipe"])
    model = model_config({"name": then["model"], "options": then["options"]})
    recipe = _UNSAID | {key: value for key, value in then.items() if key not in _DROPPED}
    habits = ["ignores groups and named splits", "is not calibrated"]
    habits += ["splits by rows"] * (not then.get("stable_split"))
    base = then["name"] if then["name"] in ("default", "paper") else None
    digests = dict(record.get("digests", {}))
    if "run to start from" in digests:  # it covered the old names of that run's tensors
        digests["run to start from"] = None
    new = {
        "recipe": recipe | {"model": model["name"], "options": model["options"]},
        # A command that asks for any of these is the one that began the run.
        "choices": {"base": base, **then["options"], **then},
        "digests": digests,
        "habits": habits,
    }
    if "trainer" in record:
        habits += ["augments on the host"] * (not record.get("augments_on_device"))
        return {"levels": "full", "notes": [], **record, **new}
    new["model"], new["model_as_stored"] = model_config(record["model"]), record["model"]
    return record | new | {"preprocessing": {"levels": "full", **record["preprocessing"]}}


def int8_source(description: Mapping[str, Any], weights: Mapping[str, Tensor]) -> str:
    """The name by which an int8 backbone of format 1 knows the float one that it was made from."""
    config = description.get("model_as_stored", description["model"])
    described = {key: config.get(key) for key in ("name", "backbone", "options", "timm")}
    described |= {"patches": True} if config.get("patches") else {}
    backbone = {name: weights[name] for name in sorted(weights) if name.startswith("backbone.")}
    return fingerprint(to_json(described), named(backbone))


def dense_scores(
    record: Mapping[str, Any], tensors: Mapping[str, Tensor], shape: tuple[int, int]
) -> tuple[Tensor, Tensor] | None:
    """The logits and the targets of a run of format 1, which stored both whole."""
    if "kept" in record and "logits" not in tensors:
        return None
    for name, dtype in (("logits", torch.float32), ("targets", torch.int8)):
        if name not in tensors or (tensors[name].dtype, tensors[name].shape) != (dtype, shape):
            raise ValueError(f"it has no {name} of {dtype} {list(shape)}")
    return tensors["logits"], tensors["targets"]
