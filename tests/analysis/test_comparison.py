import math

import pytest
import torch
from scipy import stats

from mlic_fast import UNKNOWN
from mlic_fast.analysis import compare_runs, paired_t_test
from mlic_fast.analysis.comparison import _holm, _over_seeds, _paired
from mlic_fast.analysis.methods import _name
from mlic_fast.data import read_labels
from mlic_fast.inference import load
from mlic_fast.metrics.tallying import tally
from tests.report.common import untrained_run


def test_equals_scipys_paired_test_without_the_nan_pairs():
    first, second = torch.rand(2, 30, generator=torch.Generator().manual_seed(0)).double()
    first[3] = second[7] = math.nan
    kept = ~(first + second).isnan()
    expected = stats.ttest_rel(first[kept], second[kept])
    test = paired_t_test(first, second)
    assert test.pairs == 28
    assert (test.t, test.p) == pytest.approx((expected.statistic, expected.pvalue))
    assert test.interval == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.parametrize(
    ("first", "p", "note"),
    [([1.0], math.nan, "too few"), ([0.0, 0], 1, "equal"), ([1.0, 1], math.nan, "same difference")],
)
def test_pairs_without_spread_say_so(first, p, note):
    test = paired_t_test(torch.tensor(first), torch.zeros(len(first)))
    assert test.p == pytest.approx(p, nan_ok=True) and note in test.note


def test_methods_whose_seeds_differ_widely_get_welchs_test_of_those_seeds():
    items = torch.randn(500, generator=torch.Generator().manual_seed(0)).double() / 1e4
    first, second = torch.tensor([[0.5, 0.9, 0.7], [0.6, 0.55, 0.62]]).double()
    test = _over_seeds(first[:, None] + items, second[:, None].expand(3, 500))
    expected = stats.ttest_ind(first, second, equal_var=False)
    assert test.p == pytest.approx(expected.pvalue, rel=1e-3) and test.p > 0.05
    assert test.interval == pytest.approx(tuple(expected.confidence_interval()), rel=1e-3)


@pytest.mark.parametrize(
    ("folders", "name"),
    [
        (["seed1/gcn", "seed2/gcn", "seed1/plain"], "seed*/gcn"),
        (["gcn_1", "gcn_11", "plain"], "gcn_1*"),
        (["a", "b"], "a, b"),
        (["gcn1", "gcn2", "gcn_wide"], "gcn1, gcn2"),
    ],
)
def test_a_methods_name_fits_its_own_runs_and_no_others(folders, name):
    assert _name(folders, [0, 1]) == name


def test_holm_on_a_worked_example():
    adjusted = _holm([0.04, 0.01, math.nan, 0.03, 0.9])
    assert adjusted == pytest.approx([0.09, 0.04, math.nan, 0.09, 0.9], nan_ok=True)


def test_an_images_accuracy_counts_only_its_known_labels():
    targets = torch.tensor([[1, 0, UNKNOWN], [1, 1, 1], [UNKNOWN] * 3])
    accuracy = _paired(tally(torch.ones(3, 3), targets, 0.5))["accuracy"]
    assert accuracy.tolist() == pytest.approx([0.5, 1, math.nan], nan_ok=True)


def test_runs_are_compared_by_label_name(trained_run, squares, tmp_path):
    run, data = load(trained_run), read_labels(squares)
    other = untrained_run(tmp_path, ["RED", "grey", "blue"], [])
    result = compare_runs([run, other], data)
    assert result["labels"] == 2 and "'green', 'grey'" in result["notes"][0]

    targets = data.aligned(["red", "blue"]).targets
    own = [run.labels.index("red"), run.labels.index("blue")]
    first = (run.probabilities(data.paths) > run.thresholds)[:, own] == targets
    second = (other.probabilities(data.paths) > 0.5)[:, [0, 2]] == targets
    expected = stats.ttest_rel(first.double().mean(1), second.double().mean(1))
    accuracy, precision = result["tests"]
    assert (accuracy["t"], accuracy["p"]) == pytest.approx((expected.statistic, expected.pvalue))
    assert precision["difference"] == pytest.approx(
        result["runs"][0]["mAP"] - result["runs"][1]["mAP"]
    )


def test_runs_that_cannot_be_compared(squares, tmp_path):
    runs = [untrained_run(tmp_path, [name], []) for name in ("red", "blue")]
    with pytest.raises(ValueError, match="no label in common"):
        compare_runs(runs, read_labels(squares))
    with pytest.raises(ValueError, match="at least two"):
        compare_runs(runs[:1], read_labels(squares))
