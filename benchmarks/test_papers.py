"""The papers' script on generated pictures, and its rules. The script itself takes hours."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import mlic_fast as mf
from benchmarks.papers import arms, features
from benchmarks.papers.__main__ import missing
from benchmarks.papers.claims import CLAIMS, Claim, arms_of
from benchmarks.papers.plots import plot
from benchmarks.papers.runs import Runner, recipe_of, retrieval
from benchmarks.papers.sets import COCO, Sets
from benchmarks.papers.tables import NOT_RUN, Results
from benchmarks.papers.verdicts import FAILS, HOLDS, UNTOLD, difference
from tests.fixtures import make_squares

GCN = arms.GCN[COCO]


def rows(arm, scores):
    return [arm.key(False) | {"seed": seed, "mAP": s / 100} for seed, s in enumerate(scores)]


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ([51.0, 51.1, 51.2], HOLDS),
        ([50.0, 50.1, 50.05], FAILS),
        ([49.0, 51.0, 53.0], UNTOLD),
        ([60.0, 60.0], NOT_RUN),
    ],
)
def test_a_gain_must_clear_the_bar_and_the_seeds_doubt(scores, verdict):
    plain = GCN.but("linear")
    results = Results(rows=rows(GCN, scores) + rows(plain, [50.0, 50.05, 50.1]))
    assert results.judged(Claim("", "", [GCN], [plain]))[1] == verdict


def test_the_doubt_is_welchs_interval():
    first, second = [31.0, 28.5, 33.7], [25.1, 25.9, 26.2]
    gap, doubt = difference(first, second)
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert (gap - doubt, gap + doubt) == pytest.approx(tuple(expected))


def test_runs_that_lack_a_file_are_left_out_and_a_wrong_pattern_is_refused(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(Results, "of", lambda *_: [])
    make_squares(tmp_path / "coco", 8)
    runner = Runner(Sets(tmp_path, tmp_path), full=True)
    found = {arm.name for arm, _ in missing(runner, "ml_gcn COCO")}
    assert found == {"linear", "ml_gcn one_hot=True", "ml_gcn vectors=random"}
    assert capsys.readouterr().err.count("coco_glove.npy is missing") == 1
    with pytest.raises(ValueError, match="no run matches"):
        missing(runner, "ml-gcn")


def test_a_published_score_is_never_judged_on_another_backbone():
    assert (
        Results(rows=rows(GCN, [99] * 3))
        .judged(Claim("", "", [GCN], level=83))[1]
        .startswith(UNTOLD)
    )


def test_a_curve_is_drawn_only_when_it_has_all_its_runs(tmp_path):
    own = arms.SHORT_GCN[COCO]
    deeper = [own.but(hidden=[1024] * layers) for layers in (2, 3)]
    found = [row for arm in (own, *deeper) for row in rows(arm, [50, 51, 52])]
    for count, drawn in ((8, False), (9, True)):
        plot(Results(rows=found[:count]), "ml_gcn", tmp_path / "plot.png")
        assert (tmp_path / "plot.png").exists() == drawn


@pytest.mark.parametrize("paper", CLAIMS)
def test_every_run_has_a_recipe_and_a_full_one_is_the_papers(paper):
    for full in (False, True):
        recipes = [recipe_of(arm, 0, full=full) for arm in arms_of(paper, full=full)]
        assert not (full and any(recipe.freeze_backbone for recipe in recipes))
    assert recipes[0].as_dict() | {"val_fraction": 0, "test_fraction": 0} == (
        mf.training.load_recipe("paper", model=paper).as_dict()
        | {"val_fraction": 0, "test_fraction": 0}
    )


def test_retrieval_is_the_overlap_of_labels_with_the_nearest_others():
    targets = torch.tensor([[1, 1, 0]] * 3 + [[0, 1, 1]] * 3)
    assert retrieval(targets.float(), targets) == pytest.approx((2 + 3 / 3) / 5)


@pytest.mark.parametrize("arm", [GCN, arms.GAT[COCO]], ids=lambda arm: arm.name)
def test_a_run_on_frozen_features_learns(tmp_path, monkeypatch, arm):
    header, *lines = (file := make_squares(tmp_path / "coco", 80)).read_text().splitlines()
    lines = [f"{line},{'train' if row % 4 else 'test'}" for row, line in enumerate(lines)]
    file.write_text("\n".join([f"{header},split", *lines]))
    sets = Sets(tmp_path, tmp_path)
    np.save(sets.vectors(COCO, "glove"), np.eye(3, 8))
    targets = torch.cat([part.targets for part in sets.pair(COCO)])
    np.save(
        tmp_path / f"{COCO}.npy", (4.0 * targets[:, None] - 2 + torch.randn(80, 3, 3) / 2).half()
    )
    assert features.frozen(sets, COCO, "max")[1].shape == (20, 3)
    short = replace(arm.budget, settings={**arm.budget.settings, "epochs": 20, "batch_size": 4})
    row = Runner(sets).measure(replace(arm, budget=short), 1)
    assert row["mAP"] > 0.85 and row.items() >= (arm.key(False) | {"seed": 1}).items()
