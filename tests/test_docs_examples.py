"""Runs each page's Python and its mlic-fast commands, in order, among the files that they name."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mlic_fast as mf
from mlic_fast.models import backbones
from tests.fixtures import make_squares
from tests.names.common import save_siglip
from tests.test_docs import PAGES, ROOT

QUICK = ("README.md", "ops.md", "tutorial.md")
NAMES = ("dog", "sofa", "person")


def examples(page):
    """Python source as text, and each command as its list of arguments."""
    for language, text in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            yield text
            continue
        lines = text.replace("\\\n", "")
        for line in re.findall(
            r"(?:^mlic-fast |--no-python mlic-fast |^python (?=ex))([^>\n]*)", lines, re.M
        ):
            yield shlex.split(line, comments=True)


def make_voc(folder, data):
    (lists := folder / "ImageSets/Main").mkdir(parents=True)
    (folder / "JPEGImages").mkdir()
    for path in data.paths:
        Image.open(path).save(folder / "JPEGImages" / f"{path.stem}.jpg")
    others = range(8, len(data))
    for split, rows in {"trainval": range(8), "val": others, "test": others}.items():
        stems = [data.paths[row].stem for row in rows]
        (lists / f"{split}.txt").write_text("\n".join(stems))
        for name, column in zip(data.names, data.rows(rows).T.tolist(), strict=True):
            lines = [f"{stem} {2 * y - 1}" for stem, y in zip(stems, column, strict=True)]
            (lists / f"{name}_{split}.txt").write_text("\n".join(lines))


@pytest.fixture
def small_training(monkeypatch, tmp_path_factory):
    """A named backbone that would be downloaded is a tiny random one, and a run is one epoch."""
    create, load_recipe = backbones._create_timm_model, mf.training.load_recipe

    def tiny(name, pretrained, stages):
        if getattr(name, "windows", False):
            return create(name, pretrained, stages)
        return create(name if name == "resnet18" else "test_resnet", False, stages)

    def short(*source, **settings):
        return load_recipe(*source, **settings | {"epochs": 1, "image_size": 104})

    siglip = save_siglip(tmp_path_factory.mktemp("siglip"))
    monkeypatch.setattr("mlic_fast.training.resolving.NAMES_BACKBONE", siglip)
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)  # it would never end
    monkeypatch.setattr(backbones, "_create_timm_model", tiny)
    monkeypatch.setattr(mf.training, "load_recipe", short)
    monkeypatch.setattr("mlic_fast.training.untrained.load_recipe", short)
    monkeypatch.setattr("mlic_fast.training.sources.load_recipe", short)  # for the commands


@pytest.fixture
def users_files(tmp_path, monkeypatch, small_training):
    monkeypatch.chdir(tmp_path)
    data = mf.read_labels(make_squares(tmp_path, 16, names=NAMES))
    shutil.copy("labels.csv", "test.csv")
    make_voc(Path("VOC2007"), data)
    for name in ("photo.jpg", "a.jpg", "b.jpg", "photos/1.jpg", "holiday/1.jpg"):
        Path(name).parent.mkdir(exist_ok=True)
        Image.open(data.paths[0]).save(name)
    np.save("features.npy", np.eye(len(data)))
    Path("vectors.txt").write_text("dog 1 0 0\nperson 0 1 0\nsofa 0 0 1\n")
    mf.training.train(data, "runs/mine", mf.training.load_recipe())
    for name in ("voc", "gcn", "linear"):
        shutil.copytree("runs/mine", f"runs/{name}")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.name in QUICK else [pytest.mark.slow])
        for page in PAGES
        if list(examples(page))
    ],
)
def test_the_examples_run(page, users_files, own_registries, cli):
    logits, targets = torch.randn(4, 6), torch.eye(4, 6)
    given = {"images": torch.randn(2, 3, 104, 104), "logits": logits, "targets": targets}
    namespace = {"mf": mf, "torch": torch, **given}
    for example in examples(page):
        for out in re.findall(r"(?:--out', '|train\(.*\")(runs/[\w-]+)", str(example)):
            shutil.rmtree(out, ignore_errors=True)  # each example starts a run of its own
        if isinstance(example, str):
            exec(example, namespace)
        elif example[0].startswith("examples/"):
            assert subprocess.check_output([sys.executable, ROOT / example[0], *example[1:]])
        else:
            outcome = cli(*example)
            is_goal = {"--recall", "--precision"} & {*example}
            if page.name == "using.md" and is_goal:  # these are 16 images
                assert re.search(r"That promise needs.*'\w+' \(\d+\)", outcome.err, re.S)
                continue
            assert outcome.code == 0 and outcome.out, (example, outcome.err)
