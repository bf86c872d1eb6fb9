"""``python -m tests.promises.store`` stores the tiny runs that the current format still lacks.

They stand for what users have kept, so a stored run is never written again. Each format has a
table of the calls that made its runs, and their paths are relative to that format's folder.
"""

import contextlib
import json
import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch

import mlic_fast as mf
from tests.training.common import stop_before_epoch_2

STORED = Path(__file__).with_name("runs")

# These label files share their pictures. The second and the third each add a label and drop one.
COLOURS, SECOND, THIRD, MANY = (
    f"../inputs/{name}.csv" for name in ("colours", "second", "third", "many")
)
SQUARES = "images/labels.csv"
FEATURES = {"features": "../inputs/features.npy"}
VECTORS = {"embeddings": "../inputs/vectors.txt"}


@dataclass(frozen=True)
class Call:
    """How a run began.

    Attributes:
        model: The name under which it opens today.
        settings: The keywords of ``load_recipe``.
        keywords: Those of ``train``.
    """

    model: str
    settings: dict = field(default_factory=dict)
    labels: str = COLOURS
    keywords: dict = field(default_factory=dict)
    recipe: str = "default"

    def train(self, out, **keywords):
        recipe = mf.training.load_recipe(self.recipe, **self.settings)
        data = mf.read_labels(self.labels)
        return mf.training.train(data, out, recipe, **self.keywords, **keywords)

    def probabilities(self, run):
        if "features" in self.keywords:
            return run.probabilities(features=self.keywords["features"])
        return run.probabilities(mf.read_labels(self.labels).paths)


class FromNames(Call):
    """Its ``settings`` are the keywords of ``from_names``."""

    def train(self, out):
        return mf.from_names(mf.read_labels(self.labels).names, out, **self.settings)


SMALL = {
    "csra": {"heads": 2},
    "dfa": {"dim": 16, "image_layers": 1, "joint_layers": 2},
    "ml_decoder": {"dim": 16, "queries": 3, "heads": 2, "feed_forward": 24},
    "ml_gcn": {"hidden": [24]},
    "ml_m_gat": {"hidden": 24, "label_dim": 8, "heads": 2},
    "mlcnn_if": {"hidden": 16, "blocks": 3, "image_size": 16, "backbone": "", "pretrained": False},
    "sk_fusion": {"width": 8, "reduction_dim": 8, "hidden": [16, 16], "image_size": 104},
}
BRIEF = {"epochs": 6, "batch_size": 8}
HEAD = BRIEF | {"freeze_backbone": True}
# This backbone is timm's test_resnet with a few channels, briefly trained on such pictures.
TUNED = BRIEF | {"backbone": "local-dir:../inputs/backbone", "image_size": 64}
FROZEN = TUNED | HEAD
RANDOM = {"backbone": "test_efficientnet", "pretrained": False, "image_size": 40}


def named(model, base, /, labels=COLOURS, **settings):
    return Call(model, base | {"model": model} | SMALL.get(model, {}) | settings, labels)


def on_squares(model, /, **settings):
    base = RANDOM | {"batch_size": 4, "epochs": 25, "val_fraction": 0.0}
    return named(model, base, SQUARES, **settings)


def with_neighbours(model):
    base = on_squares("linear", freeze_backbone=True).settings
    return Call("neighbours", base | {"model": model, "neighbours": 2, "p": 0.01}, SQUARES)


def going_on(model, init, labels=SECOND):
    return Call(model, HEAD | {"model": model, "lr": 3e-3}, labels, {"init": init})


HEADS = ("csra", "dfa", "linear", "ml_decoder", "ml_gcn", "ml_m_gat", "mlcnn_if", "sk_fusion")
STOPPED_ON_SQUARES = on_squares("ml_gcn", epochs=3, freeze_backbone=True, val_fraction=0.2, ema=0.5)
AUGMENTED = {"augment": "affine_noise", "lr": 2e-3, "ema": 0.5}

# A name that begins with "stopped" is that of a run which was stopped in its second epoch. One that
# ends in "quantized" went through `quantize`, and one in "decided" through `thresholds` and
# `calibrate`. A run that another starts from comes before it.
CALLS = {
    "format1": {
        **{model: on_squares(model) for model in HEADS},
        **{
            f"{model}-frozen": on_squares(model, freeze_backbone=True)
            for model in ("csra", "dfa", "ml_gcn")
        },
        "dfa-shortcut": on_squares("dfa", shortcut=True),
        "ml_gcn-regions": on_squares("ml_gcn", pooling="regions"),
        "ml_gcn-many": named("ml_gcn", HEAD | RANDOM, MANY, lr=3e-3),
        "stopped": STOPPED_ON_SQUARES,
        "stopped-tuned": named("ml_gcn", BRIEF | RANDOM, epochs=14, lr=5e-4),
    },
    "format2": {
        "linear": on_squares("linear"),
        "linear-class-token": on_squares("linear", backbone="test_vit", class_token=0.5),
        "ml_gcn-neighbours": with_neighbours("ml_gcn"),
        "ml_m_gat-neighbours": with_neighbours("ml_m_gat"),
        "ml_m_gat-frozen": named("ml_m_gat", FROZEN, lr=3e-3),
        "sk_fusion-frozen": named("sk_fusion", FROZEN, lr=3e-3),
        "default-many": Call("neighbours", HEAD, MANY, FEATURES),
        "default-quantized": Call("neighbours", HEAD | RANDOM | {"neighbours": 2, "lr": 0.01}),
        "linear-int8": named("linear", FROZEN, int8=True),
        "linear-decided": named("linear", FROZEN),
        "linear-second": going_on("linear", "linear-decided"),
        "ml_gcn-first": named("ml_gcn", FROZEN, lr=3e-3),
        "ml_gcn-second": going_on("ml_gcn", "ml_gcn-first"),
        "dfa-first": named("dfa", FROZEN, lr=3e-3),
        "dfa-second": going_on("dfa", "dfa-first"),
        "dfa-third": going_on("dfa", "dfa-second", THIRD),
        "stopped": STOPPED_ON_SQUARES,
        "stopped-default": Call("ml_gcn", FROZEN, COLOURS, VECTORS),
        "stopped-default-many": Call("neighbours", HEAD, MANY, FEATURES),
        "stopped-ml_gcn-many": Call("neighbours", FROZEN | {"model": "ml_gcn"}, MANY),
        "stopped-int8": named("linear", FROZEN, int8=True),
        "stopped-second": going_on("ml_gcn", "ml_gcn-first"),
        "stopped-tuned": named("ml_gcn", TUNED, **AUGMENTED),
        # A checkpoint lists the optimiser's state in the order of the head's parameters.
        "stopped-csra": named("csra", FROZEN),
        "stopped-dfa": named("dfa", FROZEN, lr=2e-3, dropout=0.0),
        "stopped-ml_decoder": named("ml_decoder", FROZEN, epochs=20, lr=5e-3, dropout=0.0),
        "stopped-ml_m_gat": named("ml_m_gat", FROZEN, lr=3e-3),
        # It began as ml_m_gat, which has lost this option. The changelog gives the new name.
        "stopped-ml_m_gat-neighbours": named("neighbours", FROZEN, neighbours=2, lr=3e-3),
        "stopped-sk_fusion": named("sk_fusion", FROZEN, lr=2e-3, dropout=0.0),
        "stopped-paper": Call(
            "ml_gcn", named("ml_gcn", TUNED, val_fraction=0.25).settings, recipe="paper"
        ),
    },
    "format3": {
        **{
            model: named(model, BRIEF if model == "mlcnn_if" else FROZEN, epochs=25, lr=3e-3)
            for model in HEADS
        },
        "neighbours": named("neighbours", FROZEN, lr=3e-3, neighbours=2, p=0.01),
        "default-many": Call("neighbours", HEAD, MANY, FEATURES),
        "default-quantized": Call("linear", FROZEN),
        "linear-int8": named("linear", FROZEN, int8=True),
        "linear-decided": named("linear", FROZEN),
        "linear-fused": named("linear", FROZEN, backbone="local-dir:../inputs/transformer"),
        "linear-second": going_on("linear", "linear-decided"),
        "names-fused": FromNames("linear", {"backbone": "local-dir:../inputs/siglip"}),
        "names-second-fused": going_on("linear", "names-fused"),
        "dfa-second": going_on("dfa", "dfa"),
        "stopped": Call("linear", FROZEN),
        "stopped-tuned": named("ml_gcn", TUNED, **AUGMENTED),
    },
}


def is_stopped(name):
    return name.startswith("stopped")


@contextlib.contextmanager
def plain_cpu():
    """Hide any GPU and bfloat16, so that every machine computes nearly the same in float32."""
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": False}
    with (
        mock.patch("torch.cpu.get_capabilities", lambda: capabilities),
        mock.patch("torch.accelerator.current_accelerator", lambda check_available=False: None),
        mock.patch.dict(os.environ, MLIC_FAST_DEVICE="cpu"),
    ):
        os.environ.pop("MLIC_FAST_ENGINE", None)
        yield


def current_format():
    """The name of the folder for the runs that this release writes."""
    with tempfile.TemporaryDirectory() as out, contextlib.chdir(STORED / "format1"):
        Call("linear", HEAD | {"epochs": 1}, MANY, FEATURES).train(out)
        return f"format{json.loads(Path(out, 'run.json').read_text())['format_version']}"


def main(root=STORED):
    folder = root / current_format()
    folder.mkdir(exist_ok=True)
    with plain_cpu(), contextlib.chdir(folder):
        for name, call in CALLS[folder.name].items():
            if name not in entries(Path("probabilities.json")):
                shutil.rmtree(name, ignore_errors=True)
                (store_stopped if is_stopped(name) else store_finished)(name, call)


def store_finished(name, call):
    run = call.train(name)
    if name.endswith("quantized"):
        mf.inference.quantize(run, mf.read_labels(call.labels), max_drop=100)
    if name.endswith("decided"):
        scores = mf.analysis.held_out_scores(run, mf.read_labels(call.labels))
        mf.analysis.set_thresholds(run, scores, recall=0.6)
        mf.analysis.calibrate(run, scores)
    make_portable(name)
    add_probabilities(name, call.probabilities(mf.load(name, "cpu")))


def store_stopped(name, call):
    with contextlib.suppress(KeyboardInterrupt):
        call.train(name, track=stop_before_epoch_2)
    make_portable(name)
    store_ending(name, call)


def store_ending(name, call):
    """Resume a copy of a stopped run, and note where it ends."""
    with tempfile.TemporaryDirectory() as temporary:
        run = call.train(shutil.copytree(name, Path(temporary, name)), resume=True)
        add_entry(Path("losses.json"), name, [record["loss"] for record in run.history])
        add_probabilities(name, call.probabilities(run))


def make_portable(name):
    """Paths are kept relative, to suit any checkout."""

    def relative(text):
        return text.replace(f"{Path.cwd()}/", "").replace(f"{Path.cwd().parent}/", "../")

    for file in Path(name).glob("*.json"):
        file.write_text(relative(file.read_text()))
    for file in Path(name).glob("*.pt"):
        checkpoint = torch.load(file)
        torch.save(checkpoint | {"notes": [*map(relative, checkpoint["notes"])]}, file)


def entries(file):
    return json.loads(file.read_text()) if file.exists() else {}


def add_entry(file, name, value):
    file.write_text(json.dumps(entries(file) | {name: value}) + "\n")


def add_probabilities(name, probabilities):
    add_entry(Path("probabilities.json"), name, probabilities.double().round(decimals=6).tolist())


if __name__ == "__main__":
    main()
