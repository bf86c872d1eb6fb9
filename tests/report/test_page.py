import dataclasses
import json
import os
import shutil
import subprocess

import pytest
import torch

from mlic_fast import metrics
from mlic_fast.data import read_labels
from mlic_fast.inference import load
from mlic_fast.metrics.intervals import map_interval
from mlic_fast.metrics.ranking import rank
from mlic_fast.report import curves, write_report
from tests.report.common import Page, scored_run, untrained_run, with_positives


@pytest.fixture
def paths(squares):
    return sorted(squares.parent.glob("*.png"))


def test_the_page_holds_the_runs_figures_and_needs_no_other_file(trained_run, tmp_path):
    run = load(trained_run)
    page = Page(write_report(run, tmp_path / "new" / "page.html"))
    scored = run.evaluation
    columns = metrics.per_label(scored.logits, scored.targets, threshold=run.thresholds)
    columns["threshold"] = run.thresholds
    for name, positives, *figures in page.rows:
        label = run.labels.index(name)
        assert int(positives) == columns["positives"][label]
        expected = [int(positives) / 12]
        expected += [columns[k][label] for k in ("AP", "precision", "recall", "F1", "threshold")]
        assert figures == [f"{value:.3f}" for value in expected]
    assert len(page.rows) == 3
    assert f"{run.summary['metrics']['mAP']:.3f}mean over 3 labels" in page.text
    assert "12 validation images" in page.text
    assert [image["alt"] for image in page.find("img")[:2]] == ["Loss", "Validation score"]
    assert len(page.photographs) >= 3
    links = [value for _, tag in page.tags for key, value in tag.items() if key in ("src", "href")]
    assert all(link.startswith(("data:", "#")) for link in links)


def test_other_data_is_scored_in_place_of_the_stored(trained_run, squares, tmp_path):
    data = read_labels(squares)
    page = Page(write_report(load(trained_run), tmp_path / "page.html", data=data))
    assert {row[0]: int(row[1]) for row in page.rows} == dict(
        zip(data.names, data.counts.tolist(), strict=True)
    )
    assert "48 given images" in page.text


def test_users_text_stays_text(tmp_path, paths):
    names = ["<b>", "=1+1", "</script><i>", 'Pig\'s "organ" soup & 猫', "{{ 7 * 7 }}", "N/A"]
    files = [tmp_path / name for name in ('<u> "a".png', os.fsdecode(b"caf\xe9.png"))]
    for file in files:
        shutil.copy(paths[0], file)
    run = untrained_run(tmp_path / "<em>", names, files * 6)
    run.summary["notes"] = ["Left out: <s>"]
    page = Page(write_report(run))
    assert sorted(row[0] for row in page.rows) == sorted(names)
    assert not {"i", "u", "em", "s"} & {tag for tag, _ in page.tags}
    assert {image["alt"] for image in page.photographs} == {files[0].name, r"caf\udce9.png"}


def test_top_five_annotation(tmp_path, paths):
    run = untrained_run(tmp_path, list("abcdefgh"), paths[:8])
    scores = metrics.evaluate(
        run.evaluation.logits, run.evaluation.targets, threshold=None, top_k=5
    )
    expected = "P {CP:.3f}, R {CR:.3f}, F1 {CF1:.3f} and N+ {N+}".format(**scores)
    assert expected in Page(write_report(run)).text


def test_moved_pictures_and_training_scores_are_pointed_out(tmp_path):
    run = untrained_run(tmp_path, ["only"], [tmp_path / "gone.png"] * 4)
    run.evaluation = dataclasses.replace(run.evaluation, held_out=False)
    page = Page(write_report(run))
    assert "Some pictures cannot be read" in page.text and not page.photographs
    assert "These scores come from training images" in page.text
    assert "interval" not in page.text and "to judge" not in page.text


def test_a_run_with_folds_names_no_epoch_and_shows_its_stored_interval(tmp_path, monkeypatch):
    run = scored_run(tmp_path, *with_positives(40, 3), intervals={"mAP": [0.123, 1.0]})
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"epoch": 1, "loss": 0.5}) + "\n")
    monkeypatch.setattr(curves.Axes, "axvline", lambda *_, **__: pytest.fail("a kept epoch"))
    page = Page(write_report(run))
    assert "100 images, each by a head that did not see it" in page.text
    assert "learned from all of them" in page.text and "from epoch" not in page.text
    assert "90% interval 0.123 to 1.000" in page.text
    charts = [image["alt"] for image in page.find("img")]
    assert charts[:2] == ["Loss", "Labels by average precision"]
    assert "have them. Add examples: 'tag 1' (+7)." in page.text
    assert [cell["data-remark"] for cell in page.find("th") if "data-remark" in cell] == [
        "too rare, add 7"
    ]
    assert "reads too low" not in page.text and "No label draws" in page.text


def test_an_older_run_gets_an_interval_from_its_scores(tmp_path):
    logits, targets = with_positives(40, 3)
    test = {"test_images": 50, "test_metrics": {"mAP": 0.7, "CF1": 0.6, "OF1": None}}
    page = Page(write_report(scored_run(tmp_path, logits, targets, folds=0, **test)))
    low, _ = map_interval(rank("logits", logits, targets))
    assert f"90% interval {low:.3f} to 1.000" in page.text and "from epoch 1" in page.text
    assert "Test set (50), at threshold 0.5: mAP 0.700, CF1 0.600, OF1 -." in page.text


def test_confused_labels_are_named_as_text(tmp_path):
    targets = torch.eye(4, dtype=torch.int8).repeat(20, 1)
    logits = 4.0 * targets - 2
    logits[:32:4, :2] *= -1
    run = scored_run(tmp_path, logits, targets, names=["<i>wolf", "<u>dog", "c", "d"])
    run.recipe["loss"] = "missing_labels"
    page = Page(write_report(run))
    assert "<i>wolf is given <u>dog in 8 of 20 images, where chance gives 2.7." in page.text
    assert "In 8 of those, <i>wolf was missed." in page.text
    assert not page.find("i") and not page.find("u")
    assert "Precision reads too low" in page.text


def test_a_run_without_scores_or_history(tmp_path, paths):
    run = untrained_run(tmp_path, ["a", "b"], paths)
    run.evaluation, run.summary["finished"] = None, False
    page = Page(write_report(run))
    assert "holds no scores" in page.text and "has not finished" in page.text
    assert len(page.find("circle")) == 2 and not page.rows


def test_labels_without_positives_show_dashes(tmp_path, paths):
    run = untrained_run(tmp_path, ["a", "b"], paths[:2])
    run.evaluation.targets.zero_()
    page = Page(write_report(run))
    assert page.rows[0] == ["a", "0", "0.000", "–", "–", "–", "–", "0.500"]
    assert "nan" not in page.text.lower()


def test_only_a_page_is_ever_replaced(tmp_path, paths):
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(ValueError, match=r"must name an \.html file"):
        write_report(untrained_run(tmp_path, ["a"], paths), tmp_path / "run.json")
    assert (tmp_path / "run.json").read_text() == "{}"
    with pytest.raises(TypeError, match="run must be"):
        write_report(tmp_path)


@pytest.mark.slow
def test_ten_thousand_labels_give_a_light_page(tmp_path, paths):
    path = write_report(untrained_run(tmp_path, [f"tag {i}" for i in range(10_000)], paths * 20))
    page = Page(path)
    assert len(page.rows) == 10_000
    assert sum("hidden" not in row for row in page.find("tr")) == 1 + 25
    assert len(page.find("circle")) <= 1 + 60 + 200
    assert path.stat().st_size < 4e6


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["ml_gcn", "ml_m_gat", "dfa", "mlcnn_if", "sk_fusion", "csra", "ml_decoder"]
)
def test_every_model_has_a_report(cli, squares, tmp_path, model):
    backbone = [] if model == "mlcnn_if" else ["--backbone", "resnet10t", "--no-pretrained"]
    flags = ["--model", model, *backbone, "--image-size", 128, "--epochs", 1, "--no-report"]
    assert cli("train", squares, "--out", tmp_path, *flags).code == 0
    page = Page(write_report(load(tmp_path)))
    assert len(page.rows) == 3 and len(page.photographs) >= 3


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize("action", ["sort", "search", "next"])
def test_the_table_in_a_browser(tmp_path, paths, action):
    names = [f"tag {i}" for i in range(60)]
    run = untrained_run(tmp_path, names, paths)
    path = write_report(run)
    rows = Page(path).rows
    script, expected = {
        "sort": (
            "document.querySelectorAll('thead button')[2].click()",
            sorted(rows, key=lambda row: row[2])[:25],
        ),
        "search": (
            "byId('search').value = 'TAG 5'; byId('search').dispatchEvent(new Event('input'))",
            [row for row in rows if row[0].startswith("tag 5")],
        ),
        "next": ("byId('next').click(); byId('next').click()", rows[50:]),
    }[action]
    path.write_text(path.read_text("utf-8") + f"<script>{script}</script>", "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", path.as_uri()]
    path.write_bytes(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout)
    assert Page(path).rows == expected
