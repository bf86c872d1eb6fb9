"""A long run says early how long all of it will take."""

import pytest

import mlic_fast as mf
from mlic_fast._progress import untracked
from mlic_fast.training import forecast, keeping, train
from mlic_fast.training.forecast import Forecast, Stage, spoken
from tests.fixtures import TINY
from tests.training.common import assert_same_run, tiny_recipe


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(forecast, "time", found := Clock())
    return found


def test_the_estimate_covers_every_stage_and_comes_within_a_minute(clock):
    notes = []
    ahead = Forecast(untracked, lambda text: notes.append((clock.now, text)))
    ahead.expect(
        [Stage("Done", lambda: 1e6), Stage("Epoch", lambda: 1e6, 300), Stage("Later", lambda: 600)]
    )
    for epoch in range(30):
        for _ in ahead.track(range(10), f"Epoch {epoch}", 10):
            clock.now += 2
    assert notes == [(26, "The whole job will take about 20 minutes.")]


def test_a_short_run_tries_nothing_and_says_nothing(clock):
    ahead = Forecast(untracked, pytest.fail)
    ahead.expect([Stage("Now", float), Stage("Later", lambda: pytest.fail("tried"))])
    for _ in ahead.track(range(20), "Now", 20):
        clock.now += 1


def test_a_long_check_before_the_plan_gives_its_own_time(clock):
    ahead = Forecast(untracked, (notes := []).append)
    for _ in ahead.track(range(325), "Checking images", 325):
        clock.now += 1
    assert notes == ["Checking images will take about 5 minutes more, and training then begins."]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (3, "10 seconds"),
        (64, "60 seconds"),
        (100, "2 minutes"),
        (9000, "2.5 hours"),
        (4e5, "111 hours"),
    ],
)
def test_times_are_rough(seconds, text):
    assert spoken(seconds) == text


@pytest.mark.parametrize(
    "settings", [{"freeze_backbone": True}, {"head_first": True, "augment": "crop_flip"}]
)
def test_trying_the_later_stages_changes_no_result(squares, tmp_path, monkeypatch, settings):
    data, recipe, notes = mf.read_labels(squares), tiny_recipe(batch_size=8, **settings), []
    expected = train(data, tmp_path / "a", recipe)
    monkeypatch.setattr(forecast, "AFTER", 0)
    assert_same_run(train(data, tmp_path / "b", recipe, note=notes.append), expected)
    assert sum(note.startswith("The whole job") for note in notes) == 1


def test_a_pipe_gets_the_estimate_and_a_line_for_a_slow_epoch(cli, squares, tmp_path, monkeypatch):
    monkeypatch.setattr(forecast, "AFTER", 0)
    monkeypatch.setattr(keeping, "NOTE_EVERY", 0)
    outcome = cli("train", squares, "--out", tmp_path, "--epochs", 2, "--no-report", *TINY)
    assert "The whole job will take about" in outcome.err and "Epoch 2/2" in outcome.err
