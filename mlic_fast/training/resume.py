"""Finding where a run stopped, and making sure that it is the same run."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mlic_fast._json import plain
from mlic_fast._progress import Note
from mlic_fast.data import LabelSet
from mlic_fast.inference.extraction import weights_digest
from mlic_fast.inference.features import Features
from mlic_fast.models import list_models, model_options
from mlic_fast.runs import folder as files
from mlic_fast.runs.checkpoints import newest_checkpoint, read_checkpoint
from mlic_fast.training.recipe import Recipe, is_default
from mlic_fast.training.splits import Splits

_ROWS_AT_ONCE = 1024
_SPLITTING = {"seed", "val_fraction", "test_fraction"}


def identity(
    recipe: Recipe,
    splits: Splits,
    vectors: Tensor | None,
    *,
    precomputed: Mapping[LabelSet, Features] | None = None,
    frozen: nn.Module | None = None,
    own: Mapping[str, str] | None = None,
    earlier: str = "",
) -> dict[str, Any]:
    """All that decides a run's weights, as JSON values. Where the files lie is no part of it.

    Args:
        precomputed: The features of each set, if they take the place of its images.
        frozen: A backbone that neither the recipe nor a checkpoint could rebuild.
        own: The descriptions of the user's own loss and transform.
        earlier: The digest of the weights that the run starts from, if they are another run's.
    """
    digests = {}
    for name, data in splits.named().items():
        digests[f"{name} set"] = _digest(data, with_files=not precomputed)
        if precomputed:
            digests[f"{name} features"] = precomputed[data].digest()
    if vectors is not None:
        digests["label vectors"] = hashlib.sha256(vectors.numpy().tobytes()).hexdigest()
    if frozen is not None:
        digests["frozen backbone"] = weights_digest(frozen)
    if earlier:
        digests["run to start from"] = earlier
    return plain({"recipe": recipe.as_dict(), "digests": digests} | ({"own": own} if own else {}))


def is_finished(folder: Path, wanted: Mapping[str, Any]) -> bool:
    """Whether ``folder`` holds this run, trained to its end. Another run there is refused."""
    if not (folder / files.DESCRIPTION).exists():
        return False
    description = files.read_description(folder)
    _check_same(folder, description, wanted)
    return description["summary"]["finished"]


def last_checkpoint(folder: Path, wanted: Mapping[str, Any], note: Note) -> dict[str, Any] | None:
    """The checkpoint to go on from, if there is one. That of another run is refused."""
    return newest_checkpoint(folder, lambda saved: _check_same(folder, saved, wanted), note)


def stored_settings(folder: Path) -> dict[str, Any] | None:
    """Those that the run in ``folder`` began with, if there is one."""
    if (folder / files.DESCRIPTION).exists():
        return _settings(files.read_description(folder))
    whole = filter(None, (read_checkpoint(folder / name) for name in files.CHECKPOINTS))
    return next(map(_settings, whole), None)


def under_its_defaults(recipe: Recipe, begun: Mapping[str, Any] | None) -> Recipe:
    """``recipe``, with the defaults of a run that was ``begun`` under another edition of them."""
    if begun is None or begun.get("edition", 0) == recipe.edition:
        return recipe
    settings, options = {}, dict(recipe.options)
    for key, value in recipe.defaulted.items():
        if key in options:
            options[key] = begun.get(key, value) if options[key] == value else options[key]
        elif is_default(recipe, key):
            settings[key] = begun.get(key, getattr(Recipe, key))
    return dataclasses.replace(recipe, options=options, **settings)


def _check_same(folder: Path, saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    then, now = _settings(saved), _settings(wanted)
    changed = [key for key in then | now if then.get(key) != now.get(key)]
    changes = [f"{key} was {then.get(key)!r} and is now {now.get(key)!r}" for key in changed]
    if _SPLITTING.isdisjoint(changed):  # else the same data gives other sets
        then, now = saved.get("digests", {}), wanted["digests"]
        changes += [f"other data in the {k}" for k in then | now if then.get(k) != now.get(k)]
    if changes:
        raise ValueError(
            f"--resume needs the data and settings that {folder} was started with: "
            + "; ".join(changes)
        )


def _settings(record: Mapping[str, Any]) -> dict[str, Any]:
    recipe = dict(record.get("recipe", {}))
    # A setting that is newer than the record had its neutral value then.
    model = recipe.get("model")
    options = model_options(model) if model in list_models() else {}
    neutral = plain(Recipe(options=options).as_dict())
    settings = neutral.pop("options") | neutral | recipe.pop("options", {}) | recipe
    del settings["name"]  # a recipe file may move
    return settings | {f"your own {name}": text for name, text in record.get("own", {}).items()}


def _digest(data: LabelSet, *, with_files: bool) -> str:
    """Of the label names, the targets and, ``with_files``, each image's file name and size."""
    digest = hashlib.sha256(ascii(data.names).encode())
    for path in data.paths if with_files else ():
        digest.update(ascii((path.name, path.stat().st_size)).encode())
    for start in range(0, len(data), _ROWS_AT_ONCE):
        digest.update(data.rows(range(start, min(start + _ROWS_AT_ONCE, len(data)))).numpy().data)
    return digest.hexdigest()
