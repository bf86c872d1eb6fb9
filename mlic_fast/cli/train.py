"""``mlic-fast train``."""

import ast
import functools
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from mlic_fast.cli import console
from mlic_fast.cli.labelled import renew_report
from mlic_fast.cli.options import FeatureCache, FeatureFile, LabelReader, SkipBroken


def train(
    data: Annotated[
        list[Path], Argument(help="A label file or a data set's folder; several are joined.")
    ],
    out: Annotated[Path, Option(help="The new run folder.")],
    model: Annotated[
        str | None,
        Option(
            help="linear (the default), neighbours (the default from 200 labels), ml_gcn, "
            "ml_m_gat, dfa, mlcnn_if, sk_fusion, csra or ml_decoder."
        ),
    ] = None,
    backbone: Annotated[
        str | None, Option(help="A timm model name, also with hf-hub: or local-dir:.")
    ] = None,
    pretrained: Annotated[
        bool | None, Option(help="Start from the backbone's published weights (the default).")
    ] = None,
    freeze_backbone: Annotated[
        bool | None,
        Option(help="Train only the head (the default), or tune the backbone too: far slower."),
    ] = None,
    split: Annotated[
        str | None,
        Option(
            help="The splits to train on, as train,val; with no --val flag, on all their images."
        ),
    ] = None,
    val: Annotated[Path | None, Option(help="Labels of a validation set.")] = None,
    val_split: Annotated[
        str | None, Option(help="The split to validate on, of --val or else of DATA.")
    ] = None,
    val_fraction: Annotated[
        float | None,
        Option(help="The share of DATA to hold out (default 0.2, or none with folds)."),
    ] = None,
    embeddings: Annotated[
        str | None,
        Option(
            help="Label vectors: a GloVe, word2vec or .npy file, or a sentence-transformers name."
        ),
    ] = None,
    recipe: Annotated[str, Option(help="default, paper, or a TOML file.")] = "default",
    settings: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="KEY=VALUE", help="A setting, or a model or loss option; repeatable."
        ),
    ] = None,
    image_size: Annotated[int | None, Option(help="Images are squashed to this square.")] = None,
    epochs: Annotated[int | None, Option(help="By default, more for a smaller set.")] = None,
    batch_size: Annotated[int | None, Option(help="Images per batch, at most.")] = None,
    lr: Annotated[float | None, Option(help="The head's learning rate.")] = None,
    seed: Annotated[int | None, Option(help="For the split, the weights and the order.")] = None,
    patience: Annotated[
        int | None, Option(help="Stop after this many epochs without a better validation score.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --out, or start it if there is none.")
    ] = False,
    checkpoint_every: Annotated[
        float, Option(metavar="SECONDS", help="The longest time between two checkpoints.")
    ] = 120.0,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Also log to the run's tensorboard folder.")
    ] = False,
    feature_cache: FeatureCache = None,
    skip_broken: SkipBroken = False,
    workers: Annotated[
        int | None, Option(min=0, help="Processes that load training images.")
    ] = None,
    compile: Annotated[
        bool, Option("--compile", help="Use torch.compile: a slower start, and faster steps.")
    ] = False,
    report: Annotated[bool, Option(help="Write report.html into the run folder.")] = True,
    features: FeatureFile = None,
    val_features: Annotated[
        Path | None,
        Option(metavar="FILE.npy", help="The same for a validation set from another label file."),
    ] = None,
    cuda_graphs: Annotated[
        bool, Option(help="On a GPU, replay each step's kernels from a CUDA graph.")
    ] = True,
    tune_stages: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Tune only the backbone's last N stages or blocks."),
    ] = None,
    min_count: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Leave out the labels that fewer than N images have."),
    ] = None,
    int8: Annotated[
        bool,
        Option("--int8", help="Extract a frozen convolutional backbone's features in int8."),
    ] = False,
    init: Annotated[
        Path | None,
        Option(metavar="RUN", help="Start from this run, with its model, backbone and labels."),
    ] = None,
    missing_labels: Annotated[
        bool, Option("--missing-labels", help="A label that an image lacks may still be true.")
    ] = False,
    absent: Annotated[
        str,
        Option(help="What a label is for a source that lacks it: unknown or negative."),
    ] = "unknown",
    use_names: Annotated[
        bool, Option("--use-names", help="Start from what the labels' names mean, on SigLIP.")
    ] = False,
    *,
    read: LabelReader,
) -> None:
    """Train a model on labelled images."""
    from mlic_fast import training
    from mlic_fast._progress import Stopped
    from mlic_fast.cli.closing import print_closing
    from mlic_fast.cli.opening import joined
    from mlic_fast.training.sources import read_sets, recipe_for_named_sets

    processes = joined()
    flags = {
        "model": model,
        "backbone": backbone,
        "pretrained": pretrained,
        "freeze_backbone": freeze_backbone,
        "val_fraction": val_fraction,
        "image_size": image_size,
        "epochs": epochs,
        "batch_size": batch_size,
        "lr": lr,
        "seed": seed,
        "patience": patience,
        "tune_stages": tune_stages,
        "min_count": min_count,
        "int8": int8 or None,
        "use_names": use_names or None,
        "loss": "missing_labels" if missing_labels else None,
    }
    chosen = _chosen(flags, settings or [])
    if features is not None:
        if chosen.keys() & {"backbone", "image_size"} or chosen.get("freeze_backbone") is False:
            raise ValueError("with --features there is no backbone to choose or tune, and no image")
        chosen["freeze_backbone"] = True
    with processes.together():
        resolved = recipe_for_named_sets(
            recipe,
            chosen,
            split=split is not None,
            validation=val is not None or val_split is not None,
            note=console.note,
        )
        read_one = functools.partial(read, locate=features is None)
        labelled, validation = read_sets(read_one, data, split, val, val_split, absent)
    console.note(*labelled.notes)

    try:
        run = training.train(
            labelled,
            out,
            resolved,
            validation=validation,
            features=features,
            validation_features=val_features,
            embeddings=embeddings,
            resume=resume,
            checkpoint_every=checkpoint_every,
            tensorboard=tensorboard,
            feature_cache=feature_cache,
            skip_broken=skip_broken,
            workers=workers,
            compile=compile,
            cuda_graphs=cuda_graphs,
            init=init,
            track=console.track,
            note=console.note,
        )
    except Stopped as stop:
        raise Exit(128 + stop.args[0]) from None  # as a shell reports that signal
    print_closing(run)
    if report and processes.is_main and (page := renew_report(run)):
        console.result(f"Report: {page}")


def _chosen(flags: dict[str, Any], settings: list[str]) -> dict[str, Any]:
    """What the flags and ``--set`` say, which must agree."""
    chosen = dict(map(_setting, settings))
    for key, value in flags.items():
        if value is not None and chosen.setdefault(key, value) != value:
            raise ValueError(f"{key} is given twice: {value!r}, and {chosen[key]!r} by --set")
    return chosen


def _setting(text: str) -> tuple[str, Any]:
    """``KEY=VALUE``, where the value is a number, a list, true, false or a word."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise ValueError(f"--set takes KEY=VALUE, not {text!r}")
    key = key.replace("-", "_")
    try:
        return key, ast.literal_eval({"true": "True", "false": "False"}.get(value.lower(), value))
    except (ValueError, SyntaxError):
        return key, value
