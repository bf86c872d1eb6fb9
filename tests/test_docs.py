import re
from pathlib import Path

import pytest

from benchmarks import publish
from benchmarks.accuracy import tables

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


def test_the_accuracy_tables_are_those_of_the_runs():
    text = tables.PAGE.read_text()
    assert publish.fill(text, tables.blocks()) == text
