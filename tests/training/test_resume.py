"""Stops and faults, within this process. ``tests/cli/test_train_killed.py`` kills real ones."""

import errno
import itertools
import multiprocessing
import os
import shutil
import signal
import time

import pytest
import torch

from mlic_fast.data import read_labels
from mlic_fast.runs.writer import RunWriter
from mlic_fast.training import keeping, load, load_recipe, train
from mlic_fast.training.loop import Trainer
from tests.fixtures import make_squares
from tests.training.common import assert_same_run, stop_in_epoch_2, tiny_recipe

SETTINGS = {
    "model": "ml_gcn",
    "hidden": 8,
    "augment": "crop_flip",
    "ema": 0.5,
    "batch_size": 4,
    "accumulate": 2,
    "val_fraction": 0.25,
    "epochs": 3,
}  # with 16 images, two steps an epoch


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return make_squares(tmp_path_factory.mktemp("resume"), 16)


def run(labels, folder, settings=None, **options):
    return train(read_labels(labels), folder, tiny_recipe(**SETTINGS | (settings or {})), **options)


def at(title, index, action):
    """A progress bar that calls ``action`` before item ``index`` of the first bar of this title."""
    waiting = [action]

    def track(items, description, total):
        for position, item in enumerate(items):
            if description.startswith(title) and position == index and waiting:
                waiting.pop()()
            yield item

    return track


def stop(labels, folder, title="Epoch 2", index=1, number=signal.SIGINT, settings=None, **options):
    with pytest.raises(KeyboardInterrupt):
        track = at(title, index, lambda: signal.raise_signal(number))
        run(labels, folder, settings, track=track, **options)


@pytest.fixture(scope="module")
def unbroken(labels, tmp_path_factory):
    return run(labels, tmp_path_factory.mktemp("unbroken"), resume=True)


@pytest.fixture(scope="module")
def stopped_once(labels, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    stop(labels, folder)
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return shutil.copytree(stopped_once, tmp_path / "run")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_run_that_is_stopped_again_and_again_ends_the_same(labels, unbroken, tmp_path):
    folder, handler, notes = tmp_path / "run", signal.getsignal(signal.SIGTERM), []
    stop(labels, folder, "Checking", 0)
    assert not folder.exists()
    for title, index in [("Epoch 1", 1), ("Images", 0), ("Epoch 3", 0), ("Epoch 3", 1)]:
        stop(labels, folder, title, index, signal.SIGTERM, resume=True, note=notes.append)
    assert not load(folder).summary["finished"]
    assert_same_run(run(labels, folder, resume=True, note=notes.append), unbroken)
    assert [text for text in notes if text.startswith("Resuming")] == [
        "Resuming epoch 1 after 1 step.",
        "Resuming epoch 1 after 2 steps.",
        "Resuming epoch 3.",
        "Resuming epoch 3 after 1 step.",
    ]
    assert contents(folder).keys() == contents(unbroken.folder).keys()
    assert not list(folder.glob("checkpoint*")) and signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "dfa", "dim": 8, "image_layers": 1, "joint_layers": 1, "freeze_backbone": True},
        {"model": "linear", "optimizer": "sgd", "schedule": "one_cycle", "val_fraction": 0},
    ],
    ids=["dropout", "one_cycle"],
)
def test_other_kinds_of_state_survive(labels, tmp_path, monkeypatch, settings):
    monkeypatch.delitem(SETTINGS, "hidden")
    stop(labels, tmp_path / "a", settings=settings)
    resumed = run(labels, tmp_path / "a", settings, resume=True)
    assert_same_run(resumed, run(labels, tmp_path / "b", settings))


def test_the_first_epoch_is_saved_however_long_saving_takes(labels, tmp_path, monkeypatch):
    stop(labels, tmp_path, "Epoch 1", 1)
    monkeypatch.setattr(keeping, "_SAVING_SHARE", 1e-12)
    save, epochs = keeping.Keeper._save, []

    def run_after_a_save(self, run=keeping.Keeper.run):  # as within a long first epoch
        save(self)
        run(self)

    monkeypatch.setattr(keeping.Keeper, "run", run_after_a_save)
    track = at("Epoch 3", 0, lambda: epochs.append(load(tmp_path).summary["epoch"]))
    run(labels, tmp_path, resume=True, track=track)
    assert epochs == [1]


def test_a_finished_run_is_left_as_it_is(labels, unbroken):
    before = contents(unbroken.folder)
    assert_same_run(run(labels, unbroken.folder, resume=True), unbroken)
    with pytest.raises(ValueError, match="epochs was 3 and is now 4"):
        run(labels, unbroken.folder, {"epochs": 4}, resume=True)
    assert contents(unbroken.folder) == before


def test_other_settings_and_data_are_refused_but_moved_data_is_not(
    labels, stopped, unbroken, tmp_path
):
    before = contents(stopped)
    moved = shutil.copytree(labels.parent, tmp_path / "moved") / labels.name
    relabelled = moved.with_name("other.csv")
    relabelled.write_text(moved.read_text().replace("red|green", "green", 1))
    with pytest.raises(ValueError, match=r"already holds a run.*--resume"):
        run(labels, stopped)
    with pytest.raises(ValueError, match=r"tau was 0\.4 and is now 0\.3; lr was .* now 0\.5"):
        run(labels, stopped, {"lr": 0.5, "tau": 0.3}, resume=True)
    with pytest.raises(ValueError, match="other data in the"):
        run(relabelled, stopped, resume=True)
    with pytest.raises(ValueError, match="seed was 0 and is now 1") as refusal:
        run(labels, stopped, {"seed": 1}, resume=True)
    assert "other data" not in str(refusal.value)  # though this seed splits it otherwise
    assert contents(stopped) == before
    assert_same_run(run(moved, stopped, resume=True), unbroken)


def test_a_resumed_run_needs_none_of_its_settings_again(labels, stopped, unbroken):
    with pytest.raises(ValueError, match="recipe was 'default' and is now 'paper'"):
        train(read_labels(labels), stopped, load_recipe("paper"), resume=True)
    with pytest.raises(ValueError, match="model was 'ml_gcn' and is now 'linear'"):
        train(read_labels(labels), stopped, load_recipe(model="linear"), resume=True)
    assert_same_run(train(read_labels(labels), stopped, resume=True), unbroken)


def test_a_paper_run_keeps_its_name_and_its_base(labels, tmp_path):
    data, file = read_labels(labels), tmp_path / "mine.toml"
    recipe = tiny_recipe("paper", batch_size=4)
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "run", recipe, track=stop_in_epoch_2)
    file.write_text('base = "default"')
    with pytest.raises(ValueError, match="recipe was 'paper' and is now 'default'"):
        train(data, tmp_path / "run", load_recipe(file), resume=True)
    assert train(data, tmp_path / "run", resume=True).recipe["name"] == "paper"
    assert train(data, tmp_path / "run", recipe, resume=True).summary["finished"]


def test_resume_does_not_write_into_a_strangers_folder(labels, tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(ValueError, match="never overwritten"):
        run(labels, tmp_path, resume=True)
    assert contents(tmp_path) == {"model.safetensors": b"mine"}


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(labels, stopped, unbroken):
    flip_a_byte(stopped / "checkpoint.pt")
    notes = []
    assert_same_run(run(labels, stopped, resume=True, note=notes.append), unbroken)
    assert any("checkpoint.pt is damaged" in text for text in notes)


def test_with_no_good_checkpoint_the_model_still_opens(labels, stopped):
    for length, file in enumerate(stopped.glob("checkpoint*")):
        file.write_bytes(file.read_bytes()[: 1000 * length])
    with pytest.raises(ValueError, match=r"checkpoint\.pt is damaged.*from the beginning"):
        run(labels, stopped, resume=True)
    assert load(stopped).summary["epoch"] == 1


@pytest.mark.parametrize("room", [1, 4], ids=["checkpoint", "model"])
def test_a_full_disk_costs_nothing_saved(labels, stopped, unbroken, monkeypatch, room):
    writes = itertools.count()

    def fsync(descriptor):
        if next(writes) >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match=r"cannot write .*No space left.*--resume"):
            run(labels, stopped, resume=True, checkpoint_every=0)
    assert load(stopped).summary["epoch"] == 1 and not list(stopped.glob(".*"))
    assert_same_run(run(labels, stopped, resume=True), unbroken)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_an_image_that_vanishes_is_named_and_can_be_put_back(labels, unbroken, tmp_path, workers):
    own = shutil.copytree(labels.parent, tmp_path / "data")
    held_out = {path.name for path in unbroken.evaluation.paths}
    image = next(path for path in own.glob("*.png") if path.name not in held_out)
    track = at("Epoch 1", 1, image.unlink)
    with pytest.raises(ValueError, match=rf"^\S*{image.name}: file not found$"):
        run(own / labels.name, tmp_path / "run", track=track, workers=workers)
    assert load(tmp_path / "run").summary["epoch"] == 1
    shutil.copy(labels.with_name(image.name), image)
    assert_same_run(run(own / labels.name, tmp_path / "run", resume=True), unbroken)


def test_a_loss_that_is_not_finite_is_never_saved(labels, stopped, unbroken, monkeypatch):
    forward = Trainer._forward
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="diverged in epoch 2"):
        patch.setattr(Trainer, "_forward", lambda self, x: forward(self, x) * torch.nan)
        run(labels, stopped, resume=True, checkpoint_every=0)
    assert load(stopped).logits(unbroken.evaluation.paths).isfinite().all()
    assert_same_run(run(labels, stopped, resume=True), unbroken)


def hold(folder, held, done):
    with RunWriter(folder) as writer:
        writer.open()
        held.set()
        done.wait(60)


@pytest.mark.parametrize("resume", [False, True])
def test_a_second_train_on_the_folder_is_refused(labels, tmp_path, resume):
    context = multiprocessing.get_context("fork")
    held, done = context.Event(), context.Event()
    first = context.Process(target=hold, args=(tmp_path, held, done))
    first.start()
    try:
        assert held.wait(60)
        with pytest.raises(ValueError, match="another train is running"):
            run(labels, tmp_path, resume=resume)
        assert (tmp_path / ".lock").exists()
    finally:
        done.set()
        first.join()


def hold_with_a_worker(folder, worker):
    with RunWriter(folder, resume=True) as writer:
        writer.open()
        if os.fork() == 0:  # as a loader's process, which notices its parent's end only later
            worker.value = os.getpid()
        time.sleep(60)
        os._exit(0)


def test_the_workers_of_a_killed_run_do_not_hold_its_lock(labels, stopped, unbroken):
    context = multiprocessing.get_context("fork")
    worker = context.Value("i", 0)
    first = context.Process(target=hold_with_a_worker, args=(stopped, worker))
    first.start()
    while not worker.value:
        assert first.is_alive()
        time.sleep(0.01)
    try:
        first.kill()
        os.waitpid(first.pid, 0)
        assert_same_run(run(labels, stopped, resume=True), unbroken)
    finally:
        os.kill(worker.value, signal.SIGKILL)  # which fails if it had not outlived the run


def test_a_file_system_without_locks_trains_and_resumes(labels, stopped, unbroken, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", flock)
    (stopped / ".lock").touch()  # as a kill leaves it
    assert_same_run(run(labels, stopped, resume=True), unbroken)
