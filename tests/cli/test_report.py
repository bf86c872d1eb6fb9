import shutil

import pytest

from tests.fixtures import make_squares
from tests.report.common import Page


def test_the_page_goes_into_the_run_folder(cli, trained_run, tmp_path):
    page = shutil.copytree(trained_run, tmp_path / "run") / "report.html"
    assert cli("report", page.parent).out == f"{page}\n"
    assert "12 validation images" in Page(page).text


def test_other_data_with_a_missing_image(cli, trained_run, tmp_path):
    arguments = trained_run, make_squares(tmp_path, 6), "--out", tmp_path / "page.html"
    (tmp_path / "002.png").unlink()
    outcome = cli("report", *arguments)
    assert outcome.code == 2 and "002.png" in outcome.err
    assert cli("report", *arguments, "--skip-broken", "--trained-too").code == 0
    assert "5 given images" in Page(tmp_path / "page.html").text


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--split", "test"], "--split needs DATA"), (["--out", "labels.csv"], "an .html file")],
)
def test_mistaken_flags(cli, trained_run, flags, message):
    outcome = cli("report", trained_run, *flags)
    assert outcome.code == 2 and message in outcome.err
