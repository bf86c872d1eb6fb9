"""A user's script, with no `__main__` guard. test_windows.py runs it in a folder of pictures."""

import contextlib
import os
import signal
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import mlic_fast as mf
from mlic_fast import _system
from mlic_fast.cli import main
from mlic_fast.inference import spooling

with Path("started").open("a") as started:
    started.write("once ")
data, parent = mf.read_labels("labels.csv"), os.getpid()
small = {"backbone": "test_resnet", "pretrained": False, "image_size": 32, "batch_size": 8}
recipe = mf.training.load_recipe(epochs=3, **small)


def mirrored(image):
    Path("workers" if os.getpid() != parent else "alone").touch()
    return image.transpose(0)


def stopping(items, title, total):
    for item in items:
        if title.startswith("Epoch 3"):
            signal.raise_signal(signal.SIGINT)
        yield item


def command(*arguments):
    try:
        main(arguments)
    except SystemExit as end:
        assert end.code == 0, arguments


whole = mf.training.train(data, "whole", recipe, transform=mirrored, workers=0)
with contextlib.suppress(KeyboardInterrupt):
    mf.training.train(data, "run", recipe, transform=mirrored, workers=1, track=stopping)
unfinished = mf.load("run")  # it stays open while its files are replaced
assert Path("run/checkpoint.pt").exists() and not unfinished.summary["finished"]
run = mf.training.train(data, "run", recipe, transform=mirrored, workers=1, resume=True)
torch.testing.assert_close(run.logits(data.paths), whole.logits(data.paths), rtol=0, atol=0)

context = _system.worker_context()
(batch,) = DataLoader([torch.ones(9)], None, num_workers=1, multiprocessing_context=context)
assert batch.is_shared()

spooling.is_small = lambda _: False
assert run.lazy_logits(data.paths)[2:5].equal(run.logits(data.paths)[2:5])

command("calibrate", "run")
command("thresholds", "run", "--set", "红=0")
command("audit", "run", "labels.csv")
for kind in ("xmp", "txt", "xmp"):
    command("predict", "run", ".", "--write", kind, "--feature-cache", "cache")
command("predict", "run", "000.png", "--csv")
