"""Training on from the labels' names."""

import time

import pytest
import torch

import mlic_fast as mf
from mlic_fast.data.tags.answers import Answer, Answers
from mlic_fast.training import load_recipe, train
from mlic_fast.training.trust import trust_in
from tests.fixtures import COLOURS, TINY, make_squares
from tests.training.common import assert_same_run, stop_before_epoch_2

pytestmark = pytest.mark.usefixtures("knows_colours")
BRIEF = {"epochs": 3, "min_steps": 0}


@pytest.fixture
def data(squares):
    return mf.read_labels(squares)


@pytest.mark.parametrize("seed", range(3))
def test_a_name_is_trusted_as_far_as_it_is_right(seed):
    random = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(2000, 3, generator=random) - 3
    chances = (logits * torch.tensor([1.0, 0.5, 0.0]) + torch.tensor([1.0, 0, -2])).sigmoid()
    targets = chances.bernoulli(generator=random)
    targets[::2][logits[::2] > -3] = mf.UNKNOWN
    factors, shifts = trust_in(logits, targets)
    torch.testing.assert_close(factors, torch.tensor([1.0, 0.5, 0.0]), atol=0.2, rtol=0)
    torch.testing.assert_close(shifts, torch.tensor([1.0, 0, -2]), atol=0.4, rtol=0)


def test_the_names_count_before_any_step(data, tmp_path):
    def score(**settings):
        recipe = load_recipe(**BRIEF, lr=1e-9, **settings)
        return train(data, tmp_path / next(iter(settings)), recipe).summary["metrics"]["mAP"]

    backbone = load_recipe(use_names=True).backbone
    assert score(use_names=True) > max(0.85, score(backbone=backbone) + 0.1)


def test_names_that_mean_nothing_are_learned_all_the_same(tmp_path):
    data = mf.read_labels(make_squares(tmp_path / "squares", names=("x_1", "x_2", "x_3")))
    run = train(data, tmp_path / "run", load_recipe(use_names=True))
    assert run.summary["metrics"]["mAP"] > 0.95 and run.summary["folds"] == 5


def test_init_from_names_is_the_same_run(data, tmp_path):
    named = mf.from_names(data.names, tmp_path / "names")
    first = train(data, tmp_path / "a", load_recipe(**BRIEF), init=named.folder)
    second = train(data, tmp_path / "b", load_recipe(**BRIEF, use_names=True))
    assert_same_run(first, second)
    assert first.calibration is not None and not first.by_name


def test_a_label_with_no_example_keeps_its_names_answers(cli, data, tmp_path):
    named = mf.from_names(list(COLOURS), tmp_path / "names")
    two, notes = data.aligned(["red", "green"]), []
    run = train(two, tmp_path / "a", load_recipe(**BRIEF), init=named.folder, note=notes.append)
    later = train(two, tmp_path / "b", load_recipe(**BRIEF), init=run.folder)
    assert any("go by name: 'blue'" in note for note in notes)
    for each in (run, later):
        assert each.by_name == ["blue"] and each.thresholds[2] == named.thresholds[2]
        found, expected = each.logits(data.paths), named.logits(data.paths)
        torch.testing.assert_close(found[:, 2], expected[:, 2], atol=1e-3, rtol=0)
        assert (found - expected)[:, 0].abs().max() > 0.1
    assert "The scores of 'blue'" in cli("predict", run.folder, data.paths[0]).err
    assert not train(data, tmp_path / "c", load_recipe(**BRIEF), init=later.folder).by_name


def test_a_validation_set_says_nothing_of_a_name_that_it_lacks(data, tmp_path):
    named, two = mf.from_names(list(COLOURS), tmp_path / "names"), data.aligned(["red", "green"])
    first, held = two.subset(range(30)), two.subset(range(30, 48))
    run = train(first, tmp_path / "a", load_recipe(**BRIEF), validation=held, init=named.folder)
    assert (run.evaluation.targets[:, 2] == mf.UNKNOWN).all()


def test_a_second_round_of_review_starts_from_the_names_again(
    cli, data, squares, tmp_path, monkeypatch
):
    named = mf.from_names(data.names, tmp_path / "names")
    table = Answers(tmp_path / "table.csv", data.names, [data], [], print)
    table.save([Answer(0, 0, 1)])
    run = train(mf.read_labels(table.file), tmp_path / "a", load_recipe(**BRIEF), init=named.folder)
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: time.sleep(1))
    flags = "--table", table.file, "--feature-cache", tmp_path / "cache"
    outcome = cli("review", run.folder, squares.parent, *flags)
    assert f"--init {named.folder} --feature-cache {tmp_path / 'cache'} " in outcome.out


def test_so_does_one_that_is_negative_in_every_picture(data, tmp_path):
    without = data.subset((data.aligned(["blue"]).targets[:, 0] == 0).nonzero()[:, 0].tolist())
    run = train(without, tmp_path / "run", load_recipe(**BRIEF, use_names=True))
    named, blue = mf.from_names(data.names, tmp_path / "names"), data.names.index("blue")
    assert run.by_name == ["blue"]
    found, expected = (each.probabilities(data.paths)[:, blue] for each in (run, named))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_label_that_is_not_among_the_names_is_added(data, tmp_path):
    named = mf.from_names(["red"], tmp_path / "names")
    run = train(data, tmp_path / "run", init=named.folder)
    assert run.labels == ["red", "blue", "green"] and run.summary["metrics"]["mAP"] > 0.95


def test_a_stopped_run_resumes_without_its_flag(data, tmp_path):
    recipe = load_recipe(**BRIEF, use_names=True)
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "a", recipe, track=stop_before_epoch_2)
    assert_same_run(train(data, tmp_path / "a", resume=True), train(data, tmp_path / "b", recipe))


def test_a_stored_recipe_trains_again_and_goes_on(data, tmp_path):
    run = train(data, tmp_path / "a", load_recipe(**BRIEF, use_names=True))
    assert_same_run(train(data, tmp_path / "b", mf.training.Recipe(**run.recipe)), run)
    assert train(data, tmp_path / "c", load_recipe(**BRIEF), init=run.folder).labels == run.labels


def test_the_backbone_can_be_tuned_from_there(data, tmp_path):
    recipe = load_recipe(**BRIEF, use_names=True, freeze_backbone=False)
    assert train(data, tmp_path / "run", recipe).summary["metrics"]["mAP"] > 0.85


def test_audit_works_on_such_a_run(cli, squares, tmp_path):
    assert cli("train", squares, "--use-names", "--out", tmp_path / "run").code == 0
    outcome = cli("audit", tmp_path / "run", squares)
    assert outcome.code == 0, outcome.err


@pytest.mark.parametrize(
    ("flags", "said"),
    [(["--model", "ml_gcn"], "default model"), (TINY, "pretrained SigLIP")],
)
def test_what_names_cannot_start_is_refused(cli, squares, tmp_path, flags, said):
    outcome = cli("train", squares, "--use-names", "--out", tmp_path / "run", *flags)
    assert outcome.code == 2 and said in outcome.err


def test_a_plain_run_on_a_small_set_suggests_it(cli, siglip, squares, tmp_path):
    command = "train", squares, "--backbone", siglip, "--epochs", 1, "--no-report", "--out"
    assert "try --use-names" in " ".join(cli(*command, tmp_path / "a").out.split())
    assert "--use-names" not in cli(*command, tmp_path / "b", "--use-names").out
