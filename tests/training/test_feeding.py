from types import SimpleNamespace

import pytest

import mlic_fast as mf
from mlic_fast.inference import hardware
from mlic_fast.training import Recipe, feeding, load_recipe, resolving
from tests.gpu.test_no_waiting import CountedProcesses
from tests.training.common import TINY, stop_before_epoch_2

GIB = 2**30
TUNED = {"freeze_backbone": False}


def test_a_fault_is_raised_at_the_meeting_before_its_step():
    meetings, taken = [], []
    loaded = [*([step] for step in range(19)), ValueError("unreadable"), [20]]
    with pytest.raises(ValueError, match="unreadable"):
        for step in feeding.agreed_steps(loaded, CountedProcesses(0, 2, meetings), lambda: None):
            taken.append(step)
    assert taken == [([step], step % 8 == 7) for step in range(16)]
    assert len(meetings) == 3


def test_workers_are_limited_by_shared_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(feeding, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(feeding.shutil, "disk_usage", lambda _: SimpleNamespace(free=64 * 2**20))
    image = 3 * 224**2
    assert [feeding.workers_that_fit(15, n * image) for n in (1, 16, 64, 256)] == [15, 9, 2, 0]


@pytest.mark.parametrize(
    ("images", "size", "memory", "processes", "expected"),
    [
        (100_000, 224, 80, 1, 64),
        (100_000, 224, 80, 4, 256),
        (100_000, 224, 0, 4, 16),  # no card
        (100_000, 224, 40, 1, 32),
        (100_000, 448, 80, 1, 16),
        (7_000, 224, 80, 1, 32),  # a larger batch would leave too few steps
    ],
)
def test_a_batch_grows_to_suit_the_card(images, size, memory, processes, expected):
    recipe = load_recipe(model="linear", image_size=size, **TUNED)
    grown = resolving.for_card(recipe, images, memory * GIB, processes)
    assert (grown.batch_size, grown.lr) == (
        expected,
        pytest.approx(recipe.lr * (expected / 16) ** 0.5),
    )


@pytest.mark.parametrize(
    "recipe",
    [
        load_recipe(batch_size=16, **TUNED),
        load_recipe(lr=1e-3, **TUNED),
        load_recipe("paper"),
        Recipe(),
    ],
)
def test_a_batch_or_a_rate_that_was_asked_for_stays(recipe):
    assert not recipe.max_batch_size


def test_the_batch_grows_at_the_backbones_own_image_size(squares, tmp_path, monkeypatch):
    monkeypatch.setattr(resolving, "MIN_STEPS", 0.5)
    monkeypatch.setattr(hardware, "card_memory", lambda _: 80 * GIB)
    recipe = load_recipe(backbone="test_resnet", pretrained=False, epochs=1)
    run = mf.training.train(mf.read_labels(squares), tmp_path, recipe)
    assert (recipe.image_size, recipe.batch_size, run.recipe["batch_size"]) == (None, 32, 64)


@pytest.mark.parametrize("chosen", [{}, {"batch_size": 32, "lr": 0.01, "max_batch_size": 64}])
@pytest.mark.parametrize(("first", "then", "size"), [(80, 0, 64), (0, 80, 32)])
def test_a_run_resumes_with_its_batch_on_another_card(
    squares, tmp_path, monkeypatch, first, then, size, chosen
):
    data, recipe = mf.read_labels(squares), load_recipe(model="linear", epochs=2, **TINY, **chosen)
    monkeypatch.setattr(resolving, "MIN_STEPS", 1)
    monkeypatch.setattr(hardware, "card_memory", lambda _: first * GIB)
    with pytest.raises(KeyboardInterrupt):
        mf.training.train(data, tmp_path, recipe, track=stop_before_epoch_2)
    monkeypatch.setattr(hardware, "card_memory", lambda _: then * GIB)
    assert mf.training.train(data, tmp_path, recipe, resume=True).recipe["batch_size"] == size
