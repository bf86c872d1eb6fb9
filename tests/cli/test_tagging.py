"""``predict`` on a library: sidecars, the table, and a second run."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing

import openpyxl
import pytest
import torch

import mlic_fast as mf
from mlic_fast.inference.engines.extractor import Extractor
from tests.data.common import labels_of


@pytest.fixture
def library(squares, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for path in sorted(squares.parent.glob("*.png"))[:12]:
        shutil.copy(path, folder)
    return folder


def predicted(run, library):
    return {path.name: set(labels) for path, labels in mf.load(run).stream(library)}


@pytest.mark.parametrize("kind", ["xmp", "txt"])
def test_sidecars_hold_the_prediction(cli, trained_run, library, kind):
    dry = cli("predict", trained_run, library, "--write", kind, "--dry-run")
    assert dry.out.count("Would create") == len(list(library.iterdir())) == 12
    assert cli("predict", trained_run, library, "--write", kind).out == "Sidecars: 12 created.\n"
    assert labels_of(mf.read_labels(library, predicted=True)) == predicted(trained_run, library)


@pytest.mark.parametrize("flags", ["--write xmp", "--write txt", "--table {}/tags.csv"])
def test_tagging_twice_changes_nothing_that_is_said_of_a_folder(cli, trained_run, library, flags):
    for at, path in enumerate(sorted(library.iterdir())):
        (folder := library / mf.load(trained_run).labels[at % 2]).mkdir(exist_ok=True)
        path.rename(folder / path.name)
    said = lambda: (cli("inspect", library), cli("evaluate", trained_run, library))  # noqa: E731
    before = said()
    for _ in range(2):
        assert cli("predict", trained_run, library, *flags.format(library).split()).code == 0
    assert said() == before and [each.code for each in before] == [0, 0]


def test_only_and_exclude_choose_the_labels_that_compete(cli, trained_run, library):
    first, second, *_ = (run := mf.load(trained_run)).labels
    every = run.predict(library, threshold=0.0)
    found = run.predict(library, top_k=1, exclude=[first.upper()])
    assert [list(own) for own in found] == [[n for n in own if n != first][:1] for own in every]
    out = cli("predict", trained_run, library, "--json", "--top-k", 2, "--only", second).out
    assert [list(row["labels"]) for row in json.loads(out)] == [[second]] * 12
    assert "no label 'unicorn'" in cli("predict", trained_run, library, "--only", "unicorn").err


def test_a_bad_sidecar_is_named_and_the_others_are_written(cli, trained_run, library):
    (library / "003.png.xmp").write_text("<x")
    outcome = cli("predict", trained_run, library, "--write", "xmp", "--json")
    assert outcome.code == 2 and "003.png.xmp is left as it was" in outcome.err
    assert len(json.loads(outcome.out)) == len(list(library.glob("*.xmp"))) == 12


@pytest.mark.parametrize(
    "flags",
    [
        ["--write", "iptc"],
        ["--write", "xmp", "--existing", "replace"],
        ["--dry-run"],
        ["--table", "t.xlsx"],
        ["--where", "--feature-cache", "cache"],
    ],
)
def test_flags_that_do_not_go_together(cli, trained_run, library, flags):
    assert cli("predict", trained_run, library, *flags).code == 2
    assert len(list(library.iterdir())) == 12


def test_predict_correct_in_a_spreadsheet_and_train(cli, trained_run, library, tmp_path):
    assert cli("predict", trained_run, library, "--table", tmp_path / "tags.csv").code == 0
    expected = predicted(trained_run, library)
    assert labels_of(mf.read_labels(tmp_path / "tags.csv")) == expected

    book = openpyxl.Workbook()
    for row in csv.reader((tmp_path / "tags.csv").read_text("utf-8-sig").splitlines()):
        book.active.append(row)
    book.active["B2"], expected["000.png"] = "red | light blue", {"red", "light blue"}
    book.save(corrected := tmp_path / "corrected.xlsx")
    assert labels_of(mf.read_labels(corrected)) == expected

    flags = ["--init", trained_run, "--freeze-backbone", "--epochs", 1, "--no-report"]
    assert cli("train", corrected, "--out", tmp_path / "next", *flags).code == 0
    assert mf.load(tmp_path / "next").labels == ["blue", "green", "red", "light blue"]


def test_a_second_run_does_only_what_is_new(trained_run, library, tmp_path, monkeypatch):
    run, read, extracted = mf.load(trained_run), [], []
    key_of, compute = Extractor._key_of, Extractor._computed

    def computed(self, function, images, indices, *others):
        extracted.extend(images[index].name for index in indices if self.cache is not None)
        return compute(self, function, images, indices, *others)

    monkeypatch.setattr(Extractor, "_key_of", lambda self, p: read.append(p) or key_of(self, p))
    monkeypatch.setattr(Extractor, "_computed", computed)

    def again():
        read.clear(), extracted.clear()
        faults = []
        pairs = run.stream(
            library, threshold=0, feature_cache=tmp_path / "c", on_error=faults.append
        )
        paths, rows = zip(*((p, [row[n] for n in run.labels]) for p, row in pairs), strict=True)
        torch.testing.assert_close(torch.tensor(rows), run.probabilities(paths), atol=2e-3, rtol=0)
        return len(set(read)), list(extracted), len(faults)

    assert again()[0] == 12 and again() == (0, [], 0)
    (library / "001.png").rename(library / "moved.png")
    mf.load_image(library / "002.png").rotate(90).save(library / "002.png")
    (library / "003.png").write_text("broken")
    assert again() == (3, ["002.png", "003.png"], 1)

    with closing(sqlite3.connect(tmp_path / "c/cache.sqlite")) as database, database:
        database.execute("UPDATE entries SET value = ZEROBLOB(16) WHERE LENGTH(value) = 16")
    assert again() == (12, ["003.png"], 1) and again()[0] == 1
    with torch.no_grad():
        next(run.model.head.parameters()).mul_(2)
    assert again() == (12, ["003.png"], 1)
