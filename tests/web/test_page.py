"""The page of ``review`` in a real browser."""

import signal

import pytest
from selenium.webdriver import Keys

import mlic_fast as mf
from benchmarks.review.browser import IS_INSTALLED, browser
from benchmarks.review.servers import running
from tests.fixtures import make_squares
from tests.web.common import NAMES

pytestmark = pytest.mark.skipif(not IS_INSTALLED, reason="needs chromium and chromedriver")


@pytest.fixture
def page():
    with browser() as page:
        yield page


@pytest.fixture
def command(learned, tmp_path):
    folder = make_squares(tmp_path / "pool", 30, seed=1).parent
    for path in folder.glob("*.png"):
        path.rename(path.with_stem(f"<i onclick=x>&amp;{path.stem}"))
    return "review", learned[0], folder, "--table", tmp_path / "table.csv"


def shown(page):
    """What the page says of each picture."""
    label, *texts = page.texts("#question bdi, .answer, .name")
    answers = [{"Yes": 1, "No": 0, "?": mf.UNKNOWN}[text] for text in texts[::2]]
    return {(name, label): y for name, y in zip(texts[1::2], answers, strict=True)}


def known(table):
    data = mf.read_labels(table)
    cells = (data.targets != mf.UNKNOWN).nonzero().tolist()
    return {(data.paths[row].name, data.names[c]): data.targets[row, c].item() for row, c in cells}


def test_flip_accept_undo_reload_kill_and_train(cli, page, command, tmp_path):
    table = command[-1]
    with running(*command) as (process, address):
        page.open(address)
        guesses = shown(page)
        first, second, third = list(guesses)[:3]
        assert len(guesses) == 20 and first[1] in NAMES and first[0].startswith("<i onclick=x>&a")
        page.all(".flip")[0].click()
        page.press(Keys.RIGHT, " ", Keys.RIGHT, "x")
        page.saved(3)
        flips = {key: 1 - guesses[key] for key in (first, second)}
        assert known(table) == flips and shown(page) == guesses | flips | {third: mf.UNKNOWN}

        page.accept()
        page.until(lambda: first not in shown(page))
        expected = {key: y for key, y in (guesses | flips).items() if key != third}
        assert known(table) == expected
        page.press("u")
        page.saved(3)
        assert known(table) == flips and first in shown(page)
        page.accept()
        page.until(lambda: first not in shown(page))

        before = shown(page)
        page.open(address)
        assert shown(page) == before
        assert not page.driver.get_log("browser") and not page.all("i, [onerror]")
        process.kill()
        process.wait()
        page.press(" ")
        page.until(lambda: "not saved" in page.texts("#error")[0])
        assert shown(page) == before and known(table) == expected

    with running(*command) as (process, address):
        page.open(address)
        assert shown(page) == before
        for count in (40, 60):
            expected |= (before := shown(page))
            page.accept()
            page.until(lambda before=before: shown(page).keys() != before.keys())
            page.saved(count)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130 and "60 answers" in process.stdout.read()
    assert known(table) == expected
    outcome = cli("train", table, "--init", command[1], "--no-report", "--out", tmp_path / "next")
    assert outcome.code == 0, outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("size", [(1366, 700), (375, 700)])
def test_the_large_view_answers_for_any_label_and_nothing_overflows(page, command, size):
    with running(*command) as (_, address):
        page.open(address, size)
        assert page.driver.execute_script("return document.documentElement.scrollWidth") <= size[0]
        name = page.texts(".name")[0]
        page.all(".view")[0].click()
        page.until(lambda: page.all("dialog[open]") and page.has_its_pictures())
        labels = page.texts("#labels bdi")
        assert sorted(labels) == sorted(NAMES) and labels[0] in page.texts("#places bdi")
        was_yes = "yes" in page.all("#labels button")[2].get_attribute("class")
        page.all("#labels button")[2].click()
        page.saved(1)
        assert known(command[-1]) == {(name, labels[2]): int(not was_yes)}
        assert not page.driver.get_log("browser") and not page.all("i, [onerror]")
