"""From the user's choices and the facts of a run to its recipe. Nothing here has side effects."""

import dataclasses
import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any

from mlic_fast.inference.whole_network import WholeNetwork
from mlic_fast.models import list_models, model_options
from mlic_fast.models.registry import is_retired
from mlic_fast.training import losses
from mlic_fast.training.recipe import LOSS_FIELDS, SETTINGS, Choices, Recipe, checked
from mlic_fast.training.sampling import lengthened

BUILT_IN = ("default", "paper")

MANY_LABELS = 200
"""From this many labels on, the default recipe's ``many_labels`` tables apply."""

NAMES_BACKBONE = "hf-hub:google/siglip2-base-patch16-224"
"""The default backbone of a run that starts from its labels' names."""

FEW_IMAGES = 500
"""Below this many training images, by their known targets, its ``few_images`` tables apply."""

SMALL_SET = 2000
"""Up to this many images, every fold is scored, and folds take the place of a validation share."""

_FEW_VALIDATION_IMAGES = 200  # these alone would set thresholds badly, so folds help them
_FOLD_LOGITS = 1 << 24  # a run stores them all, since its own head cannot compute them again

MIN_STEPS = 2000
"""On a GPU, a batch grows only while the run keeps this many steps."""

_BYTES_A_PIXEL = 2**30 / 224**2  # 1 GiB for an image of 224 px, which is ample for any backbone

# A step reads and writes every label's classifier, whatever the batch. So a frozen head's batch
# doubles while an epoch keeps this many steps, and its logits stay within this many numbers.
_STEPS, _LOGITS, _LARGEST_BATCH = 48, 1 << 25, 1024
_SCHEDULE = ("lr", "epochs", "min_steps", "batch_size")
# The case of few images counts on the defaults of these.
_SUITS_FEW_IMAGES = {"lr", "optimizer", "pooling", "standardize"}


@dataclass(frozen=True)
class Facts:
    """What is known of a run besides the user's choices. The defaults say that nothing is.

    Attributes:
        begun: The stored recipe of a run that is resumed, which takes the place of all defaults.
        inherited: Settings that the run's inputs suggest. The user's choices come before them.
        fixed: Settings that its inputs dictate, such as the backbone of a model that is built.
        built: Whether the user built the model.
        label_vectors: Whether the user gave any.
        images: Those of one epoch.
        known: The share of their targets that are known.
        vectors: Whether each image is one vector of precomputed features.
        transform: Whether a transform of the user's makes the batches.
        learned: Whether the backbone is that of an earlier run, which may have tuned it.
        scored: Whether the run will have held-out scores.
    """

    begun: Mapping[str, Any] | None = None
    inherited: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    built: bool = False
    label_vectors: bool = False
    images: int = 0
    labels: int = 0
    known: float = 1.0
    vectors: bool = False
    transform: bool = False
    learned: bool = False
    scored: bool = True


def resolve(choices: Choices, facts: Facts) -> Recipe:
    """Each value is the last of: the defaults, what is inherited, the choices, what is fixed."""
    chosen = dict(choices.values)
    inherited = {} if facts.begun else dict(facts.inherited)
    if chosen.get("tune_stages"):
        inherited.pop("freeze_backbone", None)
    if "loss" in chosen:
        inherited = {k: v for k, v in inherited.items() if k not in ("loss_options", *LOSS_FIELDS)}
    given = inherited | chosen | dict(facts.fixed)
    if given.get("use_names") and not facts.begun and "backbone" not in given:
        given["backbone"] = inherited["backbone"] = NAMES_BACKBONE
    model = _model(choices, facts)
    if choices.base == "default" and not facts.begun and "freeze_backbone" not in given:
        is_named = not (facts.built or given.get("tune_stages"))
        given["freeze_backbone"] = inherited["freeze_backbone"] = is_named and _pretrained(
            model, given
        )
    if not given.get("freeze_backbone"):
        inherited.pop("int8", None)

    values: dict[str, Any]
    if facts.begun:
        values = dict(facts.begun) | ({} if model == facts.begun["model"] else {"options": {}})
        del values["name"]
    elif choices.base == "default":
        values = _defaults(model, given, facts)
    else:
        values = _paper(model) if choices.base else {}
    values |= inherited | {"model": model}
    loss = chosen.get("loss", values.get("loss", Recipe.loss))
    before = values.get("loss_options", {}) if loss == values.get("loss") else {}
    values["loss_options"] = _loss_options(loss, model, chosen, before)

    options = values.pop("options", {}) | checked("options", chosen.pop("options", {}))
    for layer in (values, chosen):
        options |= {key: layer.pop(key) for key in [*layer] if key not in _FIELDS}
    if "options" not in facts.fixed:
        # The default model is known only once the data is.
        is_known = facts.images or "model" in chosen or choices.base != "default"
        _check_options(options, model, loss, [model] if is_known else list_models())
    values |= chosen | {"name": choices.name, "options": options}
    recipe = Recipe(**values | dict(facts.fixed))
    if not facts.images or (facts.begun and "epochs" not in choices.values):
        return recipe
    return dataclasses.replace(recipe, epochs=lengthened(recipe, facts.images))


def with_folds(
    recipe: Recipe, choices: Choices, facts: Facts, shape: tuple[int, int], validation: int
) -> Recipe:
    """``recipe`` with folds and no validation share, or else with no folds.

    ``shape`` is that of the training targets, and ``validation`` counts any images given for that.
    """
    (images, labels), chosen = shape, choices.values
    if facts.begun or not recipe.folds:
        return recipe
    if validation:
        wanted = validation < _FEW_VALIDATION_IMAGES and images <= SMALL_SET
    elif "val_fraction" in chosen:
        wanted = not recipe.val_fraction
    else:
        wanted = images <= SMALL_SET
    wanted |= "folds" in chosen and not chosen.get("val_fraction")
    repeatable = recipe.freeze_backbone and not (facts.built or facts.transform or facts.learned)
    logits = images * labels * scored_folds(recipe, images) / recipe.folds
    if wanted and repeatable and not recipe.patience and logits <= _FOLD_LOGITS:
        return dataclasses.replace(recipe, val_fraction=0.0)
    return dataclasses.replace(recipe, folds=0)


def scored_folds(recipe: Recipe, images: int) -> int:
    """One fold of a large set has images enough."""
    return recipe.folds if images <= SMALL_SET else min(recipe.folds, 1)


def for_card(recipe: Recipe, images: int, memory: int, processes: int) -> Recipe:
    """``recipe`` with the batch that suits a card of this ``memory``, if it can spare the steps.

    This needs the image size, which a recipe may leave to the model. By custom, the rate grows as
    the batch does for SGD, and as its root for Adam.
    """
    fitting = min(recipe.max_batch_size, memory / _BYTES_A_PIXEL / (recipe.image_size or 1) ** 2)
    spared = images * recipe.epochs / recipe.accumulate / MIN_STEPS
    size = _doubled(recipe.batch_size, min(fitting * processes, spared))
    growth = size / recipe.batch_size
    rate = recipe.lr * (growth if recipe.optimizer == "sgd" else math.sqrt(growth))
    return dataclasses.replace(recipe, batch_size=size, lr=rate, max_batch_size=0)


def head_recipe(recipe: Mapping[str, Any], images: int, labels: int) -> Recipe:
    """For fitting the head of a run with this recipe alone, by the defaults of a frozen one."""
    kept = ("seed", "balance", "mixed_precision", "half_maps", "cache_gb", "onnx", "closed_form")
    model = recipe["model"] if recipe["model"] in list_models() else "linear"
    values = {key: recipe[key] for key in kept} | {"model": model, "freeze_backbone": True}
    values |= {"folds": 0, "use_names": recipe.get("use_names", False)}
    return resolve(Choices("default", "default", values), Facts(images=images, labels=labels))


_FIELDS = (*SETTINGS, "loss_options")


def _model(choices: Choices, facts: Facts) -> str:
    """The model whose defaults apply."""
    if "model" in choices.values:
        if (name := choices.values["model"]) not in list_models() and choices.base:
            raise ValueError(f"unknown model {name!r}; the models are {', '.join(list_models())}")
        return name
    name = (facts.begun or facts.fixed).get("model")
    if choices.base == "paper" and not facts.begun:
        return name if name in _built_in("paper") else "ml_gcn"
    if name or not choices.base:
        return name or Recipe.model
    # The default is the first of these that has a use for the options and vectors that were given.
    usual = ["linear", "ml_gcn", "neighbours"]
    usual = ["neighbours", "ml_gcn"] if facts.labels >= MANY_LABELS else usual
    usual = [name for name in usual if name != "linear" or not facts.label_vectors]
    given = {key for name in usual for key in model_options(name) if key in choices.values}
    return next((name for name in usual if given <= model_options(name).keys()), usual[0])


def _built_in(name: str) -> dict[str, Any]:
    file = resources.files(__package__) / "recipes" / f"{name}.toml"
    return tomllib.loads(file.read_text("utf-8"))


def _paper(model: str) -> dict[str, Any]:
    if model not in (papers := _built_in("paper")):
        raise ValueError(f"{model} has no paper recipe; these have: {', '.join(papers)}")
    return papers[model]


def _defaults(model: str, given: Mapping[str, Any], facts: Facts) -> dict[str, Any]:
    """The default recipe's values for this data, but for any that would clash with a choice."""
    cases = ["vectors"] * facts.vectors + ["many_labels"] * (facts.labels >= MANY_LABELS)
    named = ["names"] * bool(given.get("use_names"))
    cases = [] if named else cases
    is_calibrated = facts.scored and given.get("loss") != "missing_labels"
    is_plain = is_calibrated and not (cases or facts.built or given.keys() & _SUITS_FEW_IMAGES)
    few = ["few_images"] * (is_plain and 0 < facts.images * facts.known < FEW_IMAGES)
    usual = _from_tables(model, given, few + named)
    if model == WholeNetwork.name or given.get("model") == WholeNetwork.name:
        usual["lr"] = _built_in("default")["all"]["lr"]  # the low rate is for a fitted head
    if facts.built or not cases:
        return usual
    suited = _from_tables(model, given, cases)
    wanted = suited | given.get("options", {}) | given
    stays = ["pooling"] * bool(given.keys() & {"grid", "peak_share"})
    stays += ["batch_size"] * facts.transform  # its batches are of images
    if not wanted["closed_form"] or wanted.get("residual") is False:
        stays += _SCHEDULE  # the short schedule and its rate count on a start in closed form
    suited = {k: v for k, v in suited.items() if k not in stays}
    if suited.get("batch_size", usual["batch_size"]) != usual["batch_size"]:
        largest = min(facts.images / _STEPS, _LOGITS / facts.labels, _LARGEST_BATCH)
        suited["batch_size"] = _doubled(suited["batch_size"], largest)
    return usual | suited


def _from_tables(model: str, given: Mapping[str, Any], cases: Sequence[str]) -> dict[str, Any]:
    """The values for all runs, then for this way of training, this model and this backbone.

    The tables of each of the ``cases`` follow, in the same order.
    """
    tables = _built_in("default")

    def of(table: dict[str, Any], way: str) -> dict[str, Any]:
        return {k: v for k, v in table.items() if not isinstance(v, dict)} | table.get(way, {})

    if given.get("freeze_backbone"):
        way = "frozen"
    else:
        way = "fine_tune" if _pretrained(model, given) else "scratch"
    values: dict[str, Any] = {}
    known = {*SETTINGS, *_options_of(model)}
    for layer in [tables, *(tables[case] for case in cases)]:
        values |= layer.get("all", {}) | layer.get(way, {}) | of(layer["model"].get(model, {}), way)
        for pattern, table in layer.get("backbone", {}).items():
            if fnmatchcase(str(given.get("backbone", values["backbone"])), pattern):
                values |= {key: value for key, value in of(table, way).items() if key in known}
    return values


def _pretrained(model: str, given: Mapping[str, Any]) -> bool:
    return {**_built_in("default")["model"].get(model, {}), **given}.get("pretrained", True)


def _options_of(model: str) -> dict[str, Any]:
    return model_options(model) if model in list_models() else {}


def _check_options(options: Mapping[str, Any], model: str, loss: str, models: list[str]) -> None:
    """Refuse an option that none of ``models`` has."""
    for key in options:
        if not (is_retired(key) or any(key in _options_of(name) for name in models)):
            others = [name for name in list_models() if key in model_options(name)]
            if others:
                hint = " or ".join(f"--model {name}" for name in others)
                raise ValueError(f"{model} has no option {key!r}, which needs {hint}")
            raise ValueError(
                f"unknown setting {key!r}. Options of {model}: {', '.join(_options_of(model))}. "
                f"Options of the loss {loss}: {', '.join(losses.loss_options(loss)) or 'none'}. "
                f"Training settings: {', '.join(SETTINGS)}."
            )


def _loss_options(
    loss: str, model: str, chosen: dict[str, Any], before: Mapping[str, Any]
) -> dict[str, Any]:
    """The recipe's ``loss_options``. Whatever goes into them is taken out of ``chosen``."""
    has_fields = loss in ("asymmetric", "cost_sensitive")
    options = {} if has_fields else losses.loss_options(loss) | dict(before)
    table = checked("loss_options", chosen.pop("loss_options", {}))
    for key in [key for key in options if key in chosen and key not in table]:
        if key in _options_of(model) or (key in SETTINGS and key not in LOSS_FIELDS):
            raise ValueError(
                f"{key} is both a setting of this run and an option of the loss {loss}: give the "
                f"loss's value as loss_options={{{key!r}: ...}}, and {key} then means the other"
            )
        options[key] = chosen.pop(key)
    return options | dict(table)


def _doubled(size: int, largest: float) -> int:
    while 2 * size <= largest:
        size *= 2
    return size
