"""``audit``, ``suggest``, and training on labels that may be missing."""

import json
import math
import shutil

import pytest
import torch

import mlic_fast as mf
from mlic_fast.analysis import write_audit_table
from mlic_fast.analysis.suggestions import doubts, typical
from mlic_fast.analysis.suspects import surest_disagreements
from mlic_fast.analysis.vectors import near_pairs
from mlic_fast.metrics import matrices
from mlic_fast.training.losses.missing_labels import MissingLabels
from tests.data.common import labels_of
from tests.fixtures import TINY, make_squares
from tests.inference.common import small_run
from tests.report.common import Page

NAMES = ("=red", "<b>green, pale", "blue")


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    """A run on labels in which 005.png has its blue wrong, and a copy of 007.png has too."""
    folder = tmp_path_factory.mktemp("audit")
    data = mf.read_labels(make_squares(folder, 120))
    copy, targets = shutil.copy(data.paths[7], folder / "copy.png"), data.rows([*range(120), 7])
    targets[[5, 120], 0] ^= 1
    data = mf.LabelSet.from_targets([*data.paths, copy], targets, NAMES[::-1])
    write_audit_table(folder / "faulty.csv", data, {"suspects": [], "duplicates": []})
    return small_run(folder / "faulty.csv", folder / "run", epochs=40, lr=0.03), data


def test_an_audit_finds_the_faults_and_writes_a_table_to_correct(cli, audited):
    run, data = audited
    outcome = cli("audit", run, run.with_name("faulty.csv"), "--json", "--similarity", 0.9999)
    found = json.loads(outcome.out)
    first = {(s["image"].split("/")[-1], s["label"], s["given"]) for s in found["suspects"][:4]}
    assert {(data.paths[r].name, "blue", data.targets[r, 0].item()) for r in (5, 120)} <= first
    (pair,) = found["duplicates"]
    assert pair["images"] == [str(data.paths[r]) for r in (7, 120)] and pair["disagree"] == ["blue"]

    table = mf.read_labels(run / "audit.csv")
    assert labels_of(table) == labels_of(data)
    first = found["suspects"][0]
    remark = f"{'doubtful' if first['given'] else 'perhaps missing'}: {first['label']} ("
    assert remark in (run / "audit.csv").read_text("utf-8").splitlines()[1]
    assert str(table.paths[0]) == found["suspects"][0]["image"]
    page = Page(run / "report.html")
    assert "Audit of the labels" in page.text and "only one has 'blue'" in page.text
    assert "copy.png" in [image["alt"] for image in page.photographs]
    (run / "audit.json").write_text('{"suspects": 1}')
    assert "audit.json is damaged" in Page(mf.report.write_report(mf.load(run))).text


def test_a_copy_across_the_split_is_listed(trained_run, squares, tmp_path):
    run, data = mf.load(trained_run), mf.read_labels(squares)
    row = next(at for at, path in enumerate(data.paths) if path not in run.evaluation.paths)
    mf.load_image(data.paths[row]).save(copy := tmp_path / "copy.bmp")
    copies, notes = mf.LabelSet.from_targets([copy], data.rows([row]), data.names), []
    found = mf.analysis.audit(run, data + copies, similarity=1, folds=2, note=notes.append)
    (pair,) = found["duplicates"]
    assert pair["cross_split"] and not pair["disagree"] and "a frozen backbone" in notes[0]


def test_new_images_are_audited_by_the_run_itself(audited, tmp_path):
    (folder, data), new = audited, mf.read_labels(make_squares(tmp_path, 12, seed=3))
    run = mf.load(folder)
    paths = [*new.paths, data.paths[0], shutil.copy(data.paths[0], tmp_path / "same.png")]
    targets = torch.cat([new.targets, data.rows([0, 0])])
    found = mf.analysis.audit(run, mf.LabelSet.from_targets(paths, targets, data.names))
    assert "2 images got scores from 5 folds, and 12 others from the run itself" in found["basis"]
    assert found["duplicates"][0]["cross_split"]
    assert [path.name for path in found["duplicates"][0]["images"]][1] == "same.png"


def test_the_table_keeps_unknown_targets(tmp_path):
    targets = torch.tensor([[1, mf.UNKNOWN, 0], [mf.UNKNOWN, 0, 1], [1, 1, 0]])
    data = mf.LabelSet.from_targets([tmp_path / f"{n}.jpg" for n in "abc"], targets, NAMES)
    doubts = [{"image": p, "label": "blue", "given": 0, "probability": 0.9} for p in data.paths]
    write_audit_table(tmp_path / "t.csv", data, {"suspects": doubts[::-1], "duplicates": []})
    again = mf.read_labels(tmp_path / "t.csv")
    assert again.names == data.names and again.targets.tolist() == targets.flip(0).tolist()
    assert ",=" not in (tmp_path / "t.csv").read_text()
    found = {"suspects": doubts[::-1], "duplicates": [], "on_features": True}
    write_audit_table(tmp_path / "t.csv", data, found)
    assert mf.read_labels(tmp_path / "t.csv").targets.tolist() == targets.tolist()


def test_the_searches_do_not_depend_on_their_blocks(monkeypatch):
    torch.manual_seed(0)
    truth = torch.randint(2, (50, 7))
    logits = 5 * (2 * truth - 1) + torch.randn(50, 7)
    targets = (truth ^ (torch.rand(50, 7) < 0.1)).where(torch.rand(50, 7) > 0.2, mf.UNKNOWN)
    units = torch.nn.functional.normalize(torch.randn(50, 3))
    monkeypatch.setattr(matrices, "READ_AT_ONCE", 120)
    missing, wrong = logits - math.log(0.8 / 0.2), math.log(0.05 / 0.95) - logits
    against = missing * (targets == 0) + wrong * (targets == 1)
    found = surest_disagreements(logits, targets, 9, calibrate=False)
    assert [7 * row + label for row, label, *_ in found] == against.flatten().topk(9)[1].tolist()
    assert all(p == pytest.approx(logits[r, c].sigmoid()) for r, c, _, p in found)
    expected = ((units @ units.T).triu(1) >= 0.97).nonzero().tolist()
    assert expected and sorted([a, b] for a, b, _ in near_pairs(units, 0.97)) == expected


def test_each_group_of_doubtful_images_gives_its_central_one():
    angles = torch.tensor([-0.1, 0, 0.1, 1.9, 2, 2.1, 4])
    units = torch.stack([angles.cos(), angles.sin()], 1)
    weights = torch.tensor([1, 1, 1, 2, 2, 2, 1e-9])
    assert typical(weights, units, 2) == [4, 1]
    assert sorted(typical(weights, units, 9)) == list(range(7))
    assert sorted(typical(torch.ones(3), torch.zeros(3, 2), 3)) == [0, 1, 2]


def test_a_label_that_is_seldom_in_doubt_counts_as_much_as_any():
    entropies = torch.tensor([[0.6, 0], [0.6, 0], [0.1, 0]])
    labels = torch.tensor([[0, 7], [0, 7], [7, 0]])
    assert doubts(entropies, labels).tolist() == [0.5, 0.5, 1]


def test_suggest_lists_only_new_images(cli, audited, tmp_path):
    run, data = audited
    new = make_squares(tmp_path / "new", 8, seed=5).parent
    (new / "broken.png").write_text("no picture")
    lists = []
    for flags in ([], ["--feature-cache", tmp_path / "cache"]):
        outcome = cli("suggest", run, new, *data.paths[:30], "--top-k", 20, "--json", *flags)
        assert "broken.png" in outcome.err and "Passed over 30 images" in outcome.err
        lists.append(json.loads(outcome.out)["images"])
    assert sorted(lists[0]) == [str(new / f"{n:03}.png") for n in range(8)]
    assert lists[0][0] == lists[1][0]
    chances = mf.load(run).probabilities(lists[0])
    entropies = torch.distributions.Bernoulli(chances).entropy()
    assert (entropies / entropies.sum(0)).sum(1).argmax() == 0
    assert "no new image to label" in cli("suggest", run, data.paths[0]).err


def test_an_absent_tag_says_less_in_a_crowded_image(backend):
    """The rows are a plain image, a crowded one, one with no tag, and one that is far out."""
    logits = [[0.0, -40, -40, 40], [0, 40, 40, 40], [0, -40, -40, 40], [200, -200, -200, -200]]
    targets = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 1], [0, 0, 0, mf.UNKNOWN], [0, 0, 0, 1]])
    logits = torch.tensor(logits, device=backend.device, requires_grad=True)
    MissingLabels(least_tagged=0.2)(logits, targets.to(backend.device, torch.int8)).backward()
    # The slope of -log(1 - e·p) is e·p·(1 - p) / (1 - e·p), and e is 1/2, 1/4, 1/2 and 1/2.
    expected = torch.zeros(4, 4)
    expected[:3, 0], expected[3, 3] = torch.tensor([1 / 6, 1 / 14, 1 / 6]), -1
    torch.testing.assert_close(4 * logits.grad.cpu(), expected)


def test_the_chance_of_a_tag_has_a_floor():
    targets = torch.zeros(1, 1000).index_fill(1, torch.tensor(0), 1)
    loss = MissingLabels(least_tagged=0.3)(torch.full((1, 1000), 40.0), targets)
    assert float(loss) == pytest.approx(-math.log(0.3) - 999 * math.log(0.7), rel=1e-5)


def test_the_flag_chooses_that_loss(cli, squares, tmp_path):
    flags = "--missing-labels", "--freeze-backbone", "--epochs", 1, "--no-report", *TINY
    assert cli("train", squares, "--out", tmp_path, *flags, "--set", "least_tagged=0.4").code == 0
    recipe = mf.load(tmp_path).recipe
    assert (recipe["loss"], recipe["loss_options"]["least_tagged"]) == ("missing_labels", 0.4)
