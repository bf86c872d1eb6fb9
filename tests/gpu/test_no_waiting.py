"""A training step and a scoring batch never wait for the device, and leave nothing on the CPU.

Without a GPU the device is torch's meta device, whose tensors have no values to wait for.
"""

import warnings
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mlic_fast as mf
from mlic_fast.data import Preprocessing
from mlic_fast.inference import hardware
from mlic_fast.inference.engines import extractor, in_torch
from mlic_fast.inference.processes import Processes
from mlic_fast.training import Recipe, load_recipe, loop
from mlic_fast.training.batches import FeatureBatches, PixelBatches
from mlic_fast.training.feeding import MEET_EVERY
from tests.models.common import MODELS, SMALL, image_size, small_model

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("meta")
READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}


class Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_device = any(not x.is_cpu for x in tensors)
        if func.overloadpacket is aten._to_copy and "device" in kwargs:
            crosses = (kwargs["device"].type == "cpu") == on_device
            assert not crosses or kwargs.get("non_blocking"), "the host waits for a copy"
        elif on_device:
            assert func.overloadpacket not in READS, f"the host waits in {func}"
            assert not any(x.is_cpu and x.dim() for x in tensors), f"{func} got a CPU tensor"
        return func(*args, **kwargs)


@contextmanager
def watched():
    """On a GPU, torch's own check also sees the waits inside an op."""
    set_mode = torch.cuda.set_sync_debug_mode if DEVICE.type == "cuda" else lambda _: None
    with warnings.catch_warnings(action="ignore"):
        set_mode("error")
    try:
        with Watcher():
            yield
    finally:
        set_mode("default")


class CountedProcesses(Processes):
    """The first of two processes, whose collectives on the host are counted and not made."""

    def gather(self, value):
        self.group.append(value)
        return [value] * self.count


@pytest.fixture(autouse=True)
def no_generator_and_no_group(monkeypatch):
    monkeypatch.setattr(loop, "_shared", lambda *_: None)
    if DEVICE.type == "meta":
        monkeypatch.setattr(loop, "seed_device", lambda *_: None)


def make_model(name, data, frozen=False):
    """Behind a frozen backbone, it has the options of the default recipe."""
    options = load_recipe(model=name, freeze_backbone=True).options if frozen else {}
    model = small_model(name, data.names, data.targets, **{**options, **SMALL[name]})
    model.check_image_size(image_size(name))
    hardware.place(model, DEVICE)
    return model


def take_steps(squares, name, frozen, plant=None):
    """The second step of a run is watched. Like most, it has no meeting of the processes."""
    data, size = mf.read_labels(squares), image_size(name)
    model, collectives = make_model(name, data, frozen), []
    batches = PixelBatches(data, Preprocessing(size), "affine_noise")
    if frozen:
        with torch.no_grad():
            images = torch.zeros(len(data), 3, size, size, device=DEVICE)
            batches = FeatureBatches(data, model.frozen_features(images))
    recipe = Recipe(freeze_backbone=frozen, batch_size=4, ema=0.9, clip_norm=1.0)
    processes = CountedProcesses(0, 2, collectives)
    trainer = loop.Trainer(model, batches, recipe, processes=processes)
    steps = trainer.remaining_steps()
    next(steps)
    if plant:
        model.head.register_forward_hook(lambda _, __, logits: plant(logits, processes))
    collectives.clear()
    with watched():
        next(steps)
    assert not collectives, "a collective on the host"
    assert trainer.step == 2 < MEET_EVERY and not trainer.meeting


@pytest.mark.parametrize(
    ("name", "frozen"),
    [(n, frozen) for n in MODELS for frozen in (False, True) if (n, frozen) != ("mlcnn_if", True)],
)
def test_a_training_step(squares, name, frozen):
    take_steps(squares, name, frozen)


@pytest.mark.parametrize("name", MODELS)
def test_a_scoring_batch(squares, monkeypatch, name):
    data = mf.read_labels(squares)
    model = make_model(name, data)
    monkeypatch.setattr(extractor, "fetched", list)  # it is the one place that waits for results
    steps = Preprocessing(image_size(name))
    in_use = in_torch.TorchExtractor(model=model, head=model.head, preprocessing=steps)
    function, finish = model.head.fold(), in_torch.split_transform(steps)
    finish[1].to(DEVICE)
    monkeypatch.setattr(in_torch, "split_transform", lambda _: finish)  # sent once, beforehand
    with watched():
        ((_, logits),) = in_use.outputs(function, data.paths, range(4))
    assert (logits.device, logits.shape) == (DEVICE, (4, 3))


@pytest.mark.parametrize(
    ("plant", "report"),
    [
        (lambda logits, _: logits * logits.sum().item(), "waits in"),
        (lambda logits, _: logits * torch.ones(3).to(DEVICE), "waits for a copy"),
        (lambda logits, _: logits * torch.ones(3), "got a CPU tensor"),
        (lambda logits, processes: processes.gather(None) and logits, "collective"),
    ],
)
def test_a_planted_fault_is_seen(squares, plant, report):
    with pytest.raises(AssertionError, match=report):
        take_steps(squares, "linear", True, plant)
