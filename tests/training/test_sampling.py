import numpy as np
import pytest

from mlic_fast.data import read_labels
from mlic_fast.inference.processes import Processes
from mlic_fast.training import Recipe
from mlic_fast.training.sampling import MAX_ADDED_EPOCHS, Steps, balanced_rows, lengthened


@pytest.fixture(scope="module")
def data(squares):
    return read_labels(squares).subset(range(33))


def test_an_epoch_holds_each_row_once_and_leaves_no_single_image(data):
    batches = [draw.rows for (draw,) in Steps(data, Recipe(batch_size=16))]
    assert [len(batch) for batch in batches] == [11, 11, 11]
    assert sorted(np.concatenate(batches)) == list(range(33))


def test_the_steps_depend_on_seed_and_epoch_alone(data):
    def order(seed, epoch, first=0):
        steps = Steps(data, Recipe(batch_size=4, accumulate=2, seed=seed))
        steps.epoch, steps.first = epoch, first
        return list(steps)

    assert order(0, 3, first=2) == order(0, 3)[2:]
    assert order(0, 4) != order(0, 3) != order(1, 3)


@pytest.mark.parametrize("count", [2, 5])
def test_processes_share_each_batch(data, count):
    recipe = Recipe(batch_size=4)
    shares = [Steps(data, recipe, Processes(rank, count)) for rank in range(count)]
    for (whole,), *parts in zip(Steps(data, recipe), *shares, strict=True):
        draws = [draw for (draw,) in parts]
        counted = [pair for d in draws if d.weight for pair in zip(d.rows, d.seeds, strict=True)]
        assert sorted(counted) == sorted(zip(whole.rows, whole.seeds, strict=True))
        assert sum(draw.weight for draw in draws) == pytest.approx(1)
        assert all(draw.rows for draw in draws)


@pytest.mark.parametrize(("min_steps", "epochs"), [(0, 3), (31, 11), (10**6, MAX_ADDED_EPOCHS)])
def test_a_small_set_gets_epochs_until_it_has_its_steps(data, min_steps, epochs):
    assert lengthened(Recipe(batch_size=11, epochs=3, min_steps=min_steps), len(data)) == epochs


def test_balancing_repeats_the_images_of_rare_labels(tmp_path):
    labels = ["cat"] * 6 + ["dog"] * 3 + ["owl|bat", ""]
    rows = "".join(f"{index}.jpg,{text}\n" for index, text in enumerate(labels))
    (tmp_path / "labels.csv").write_text(f"image,labels\n{rows}")
    data = read_labels(tmp_path / "labels.csv")
    balanced = balanced_rows(data)
    assert data.rows(balanced).sum(0).tolist() == [6, 6, 6, 6]
    assert set(balanced) == set(range(11))
    assert Steps(data, Recipe(balance=True, batch_size=1)).per_epoch == len(balanced)
