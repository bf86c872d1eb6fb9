"""What earlier releases stored, in today's form. Nothing else knows their forms."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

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
        heads = 0 if name == "ml_gcn" else options.get("heads", 8)
        kept = {k: options[k] for k in ("neighbours", "p", *_POOLING_OPTIONS) if k in options}
        return {**config, "name": "neighbours", "options": kept | {"heads": heads}}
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
