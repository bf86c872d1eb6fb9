import json
import re
from itertools import chain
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


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_published_figures_are_those_of_the_results_files():
    owners = tables, imperfect, jobs, many_labels, names, papers, resolution, review, small_sets
    parts = [publish.blocks(publish.read_results()), *(owner.blocks() for owner in owners)]
    blocks = {name: text for part in parts for name, text in part.items()}
    for page in PAGES:
        assert publish.fill(page.read_text(), blocks) == page.read_text(), page.name
    # Each table stands once in the manual. The README may repeat one, or have a short form.
    shown = [re.findall(r"<!-- (?!end)(\w+) -->", page.read_text()) for page in PAGES]
    in_manual = [name for page in shown[1:] for name in page]
    assert sorted([*in_manual, *set(shown[0]) - set(in_manual)]) == sorted(chain(*parts))


def test_the_readme_repeats_the_accuracy_of_the_results():
    def figure(block, start, column):
        line = next(line for line in block.splitlines() if line.startswith(f"| {start} |"))
        return round(float(line.split("|")[column].split()[0]), 1)

    measured = [
        figure(tables.blocks()["models"], "`linear`", 2),
        figure(names.blocks()["names"], "VOC | The names | 0", 4),
        figure(names.blocks()["names"], "COCO | The names | 0", 4),
        float(many_labels.blocks()["many_speed"].splitlines()[-1].split("|")[4]),
    ]
    shown = PAGES[0].read_text().partition("## Accuracy")[2].partition("<!--")[0]
    assert list(map(float, re.findall(r"\| ([\d.]+) \|$", shown, re.MULTILINE))) == measured


def test_a_merged_row_is_published_with_its_own_machine(tmp_path):
    results = publish.read_results()
    rows = [{k: v for k, v in row.items() if k != "machine"} for row in results["rows"]]
    changed = next(row for row in rows if row["shape"] == "128 × 9,605") | {"speedup": 77}
    part, whole = tmp_path / "part.json", tmp_path / "whole.json"
    write(part, results["machine"] | {"device": "Other", "threads": 1}, [changed])
    write(whole, results["machine"], rows)
    merge(part, whole)

    merged = json.loads(whole.read_text("utf-8"))
    assert len(merged["rows"]) == len(rows)
    blocks = publish.blocks(merged)
    (line,) = (line for line in blocks["ops"].splitlines() if "| Other (" in line)
    assert changed["shape"] in line and "77.00×" in line and "1 thread |" in line
    assert "Other" not in blocks["machine"]
