"""The examples run, and do what they say."""

import json
import re
import runpy
import subprocess
import sys
import threading
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mlic_fast as mf
from examples import own_training_loop, serve_onnx
from mlic_fast.inference import export


@pytest.fixture(scope="module")
def model(trained_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "model.onnx"
    export(mf.load(trained_run), path)
    return str(path)


EXAMPLES = Path(serve_onnx.__file__).parent
# The test of the tutorial runs the last.
TESTED_BELOW = {"own_training_loop", "predict_on_arrays", "serve_onnx", "scenes"}


@pytest.mark.parametrize("name", sorted({p.stem for p in EXAMPLES.glob("*.py")} - TESTED_BELOW))
def test_an_example_runs(name, own_registries, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name])
    torch.manual_seed(0)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed and not any(tmp_path.iterdir())
    assert all(float(score) > 0.9 for score in re.findall(r"mAP ([\d.]+)", printed)[-1:])


@pytest.mark.parametrize(("name", "limit"), [("own_head", 40), ("own_loss", 20)])
def test_a_new_part_takes_few_lines(name, limit):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < limit


def test_every_form_of_the_picture_gets_the_same_labels(trained_run, squares, monkeypatch, capsys):
    picture = squares.with_name("001.png")
    monkeypatch.setattr(sys, "argv", ["", str(trained_run), str(picture)])
    runpy.run_path(str(EXAMPLES / "predict_on_arrays.py"))
    answers = [line.split(maxsplit=1)[1] for line in capsys.readouterr().out.splitlines()]
    assert answers == [str(mf.load(trained_run).predict(picture)[0])] * 5


def test_own_training_loop_learns():
    assert own_training_loop.main() > 0.95


def test_serving_needs_no_torch_and_predicts_as_the_run_does(model, trained_run, squares):
    pictures = sorted(map(str, squares.parent.glob("*.png")))[:6]
    script = (
        "import runpy, sys; sys.modules.update(torch=None, mlic_fast=None);"
        f"runpy.run_path({serve_onnx.__file__!r}, run_name='__main__')"
    )
    lines = subprocess.check_output([sys.executable, "-c", script, model, *pictures]).splitlines()
    expected = mf.load(trained_run).predict(pictures)
    assert any(expected)
    assert [json.loads(line)["labels"] for line in lines] == [
        pytest.approx(labels, abs=1e-4) for labels in expected
    ]


def test_the_server_answers_images_and_refuses_the_rest(model, trained_run, squares):
    picture = squares.parent / "001.png"
    with serve_onnx.make_server(serve_onnx.Classifier(model), 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def post(body):
            connection = HTTPConnection(*server.server_address, timeout=30)
            connection.request("POST", "/", body)
            with connection.getresponse() as response:
                return response.status, json.load(response)

        try:
            answers = [post(body) for body in (b"", b"text", picture.read_bytes())]
        finally:
            server.shutdown()
    assert [status for status, _ in answers] == [400, 400, 200]
    (expected,) = mf.load(trained_run).predict(picture)
    assert answers[2][1]["labels"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["rotated", "RGBA", "P", "L", "16-bit"])
def test_serving_opens_images_as_training_does(kind, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 9, 4), dtype=np.uint8)
    image, exif = Image.fromarray(pixels), Image.Exif()
    if kind == "rotated":
        exif[0x0112] = 6
    elif kind == "16-bit":
        image = Image.fromarray(pixels[..., 0].astype(np.uint16) * 200)
    else:
        image = image.convert(kind)
    image.save(tmp_path / "image.png", exif=exif)
    found = serve_onnx.open_image(str(tmp_path / "image.png"))
    assert np.array_equal(found, mf.load_image(tmp_path / "image.png"))
