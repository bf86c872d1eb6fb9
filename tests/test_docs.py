import json
import re
from pathlib import Path

import pytest

from benchmarks import publish
from benchmarks.accuracy import tables
from benchmarks.imperfect import tables as imperfect
from benchmarks.jobs import tables as jobs
from benchmarks.many_labels import tables as many_labels
from benchmarks.merge import merge
from benchmarks.names import tables as names
from benchmarks.papers import tables as papers
from benchmarks.resolution import tables as resolution
from benchmarks.results import write
from benchmarks.review import tables as review
from benchmarks.small_sets import tables as small_sets

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_published_figures_are_those_of_the_results_file():
    results = publish.read_results()
    for page in ("README.md", "docs/benchmarks.md"):
        text = (ROOT / page).read_text()
        assert publish.fill(text, publish.blocks(results)) == text


def test_a_merged_row_is_published_with_its_own_machine(tmp_path):
    results = publish.read_results()
    rows = [row for row in results["rows"] if "machine" not in row]
    changed = next(row for row in rows if row["section"] == "odd") | {"speedup": 77}
    part, whole = tmp_path / "part.json", tmp_path / "whole.json"
    write(part, results["machine"] | {"device": "Other", "threads": 1}, [changed])
    write(whole, results["machine"], rows)
    merge(part, whole)

    merged = json.loads(whole.read_text("utf-8"))
    assert len(merged["rows"]) == len(rows)
    blocks = publish.blocks(merged)
    (line,) = (line for line in blocks["odd"].splitlines() if "| Other (" in line)
    assert changed["shape"] in line and "77.00×" in line and "1 thread |" in line
    assert "Other" not in blocks["machine"]


def test_the_accuracy_tables_are_those_of_the_runs():
    for page in tables.PAGES:
        text = page.read_text()
        assert publish.fill(text, tables.blocks()) == text
    for own in (jobs, imperfect, names, papers, resolution, review, small_sets):
        for page in own.PAGES:
            assert publish.fill(page.read_text(), own.blocks()) == page.read_text()
    text = many_labels.PAGE.read_text()
    assert publish.fill(text, many_labels.blocks()) == text
