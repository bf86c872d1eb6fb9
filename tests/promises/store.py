"""``python -m tests.promises.store`` stores the tiny runs that the current format still lacks.

They stand for what users have kept, so a stored run is never written again.
"""

import contextlib
import json
import signal
from pathlib import Path
from unittest import mock

import mlic_fast as mf
from mlic_fast.runs import evaluation
from mlic_fast.runs.folder import FORMAT_VERSION
from tests.fixtures import make_squares
from tests.models.common import SMALL, image_size

STORED = Path(__file__).with_name("runs")


def recipe(name, **settings):
    backbone = {} if name == "mlcnn_if" else {"backbone": "test_efficientnet"}
    small = {} if "neighbours" in settings else SMALL.get(name, {})
    options = small | backbone | {"image_size": image_size(name), "batch_size": 4}
    options |= {"pretrained": False, "epochs": 25, "val_fraction": 0.0}
    return mf.training.load_recipe(model=name, **options | settings)


def stop_after_an_epoch(line):
    if line.startswith("Epoch"):
        signal.raise_signal(signal.SIGINT)


def main(root=STORED):
    folder = root / f"format{FORMAT_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(folder):
        if not Path("images").exists():
            make_squares(Path("images"), 12, size=12)
        data = mf.read_labels("images/labels.csv")
        store_runs(data)
        if not Path("stopped").exists():
            store_checkpoint(data)


def store_runs(data):
    scores = Path("probabilities.json")
    expected = json.loads(scores.read_text()) if scores.exists() else {}
    runs = {name: recipe(name) for name in mf.list_models()}
    runs["ml_gcn-regions"] = recipe("ml_gcn", pooling="regions")
    runs["dfa-shortcut"] = recipe("dfa", shortcut=True)
    for name in ("ml_gcn", "dfa", "csra"):  # with peaks, and features that are standardised
        runs[f"{name}-frozen"] = recipe(name, freeze_backbone=True)
    for name in ("ml_gcn", "ml_m_gat"):
        runs[f"{name}-neighbours"] = recipe(name, freeze_backbone=True, neighbours=2, p=0.01)
    runs["linear-class-token"] = recipe("linear", backbone="test_vit", class_token=0.5)
    # A model's form is stored once, in the first format that had it. Each format has a linear run.
    earlier = {
        run.name for old in range(1, FORMAT_VERSION) for run in STORED.glob(f"format{old}/*")
    }
    for name in [name for name in runs if name not in {*expected, *earlier - {"linear"}}]:
        # With these limits at 0, a run stores a tally in place of its logits, as a large one does.
        limits = mock.patch.multiple(evaluation, _NARROW=0, _SMALL=0)
        with limits if "neighbours" in name else contextlib.nullcontext():
            run = mf.training.train(data, name, runs[name], resume=True)
        expected[name] = run.probabilities(data.paths).tolist()
        for file in Path(name).glob("*.json"):  # paths are kept relative, to suit any checkout
            file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
        scores.write_text(json.dumps(expected) + "\n")


def stopped_recipe():
    return recipe("ml_gcn", epochs=3, freeze_backbone=True, val_fraction=0.2, ema=0.5)


def store_checkpoint(data):
    try:
        mf.training.train(data, "stopped", stopped_recipe(), note=stop_after_an_epoch)
    except KeyboardInterrupt:
        for path in Path("stopped").iterdir():
            if path.name != "checkpoint.pt":
                path.unlink()


if __name__ == "__main__":
    main()
