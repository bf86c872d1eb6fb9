"""The report in a real browser."""

import json
import re
import shutil

import pytest
import torch

import mlic_fast as mf
from benchmarks.pictures import browse
from mlic_fast.runs.audits import write_audit
from tests.report.common import untrained_run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed"),
]

# It uses the table as a reader would, and leaves what it saw in the title.
PROBE = """<script>addEventListener("load", () => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const shown = () => all("tbody tr").filter((row) => row.offsetHeight);
  const seen = {rows: shown().length};
  all("thead button")[3].click();
  seen.ap = shown().map((row) => parseFloat(row.cells[3].textContent)).filter((v) => v >= 0);
  const search = document.getElementById("search");
  search.value = "needle";
  search.dispatchEvent(new Event("input"));
  seen.found = shown().length;
  seen.sections = all("h2").filter((h) => h.nextElementSibling.offsetHeight).map((h) => h.id);
  seen.broken = all("img").filter((image) => !image.naturalWidth || !image.width).length;
  seen.overflow = document.documentElement.scrollWidth > innerWidth;
  document.title = JSON.stringify(seen);
})</script>"""


@pytest.mark.parametrize("count", [5, 3000])
def test_the_page_works_and_each_section_shows(squares, tmp_path, count):
    names = ["needle </script>", *(f"label {number}" for number in range(1, count))]
    paths = list(mf.read_labels(squares).paths)
    run = untrained_run(tmp_path, names, paths)
    data = mf.LabelSet.from_targets(paths, torch.rand(48, count) < 0.1, names)
    write_audit(tmp_path, mf.analysis.audit(run, data, similarity=0.5))
    page = mf.report.write_report(run)
    page.write_text(page.read_text("utf-8").replace("</body>", f"{PROBE}</body>"), "utf-8")

    done = browse(page, "--dump-dom", "--window-size=1200,900")
    assert ":CONSOLE" not in done.stderr
    seen = json.loads(re.search("<title>(.*?)</title>", done.stdout)[1])
    sections = "curves labels confusions relations heat mistakes audit settings"
    assert " ".join(seen["sections"]) == sections
    assert (seen["rows"], seen["found"]) == (min(count, 25), 1)
    assert seen["ap"] and seen["ap"] in (sorted(seen["ap"]), sorted(seen["ap"])[::-1])
    assert not seen["broken"] and not seen["overflow"]


def test_a_script_error_would_be_seen(tmp_path):
    (tmp_path / "page.html").write_text("<script>missing()</script>")
    assert ":CONSOLE" in browse(tmp_path / "page.html", "--dump-dom").stderr
