import math
import tracemalloc

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn import metrics as sk

from mlic_fast import UNKNOWN, metrics
from mlic_fast._sparse import to_csr
from mlic_fast.metrics import matrices, ranking


def sample(images=200, labels=7, *, ties=False, unknown=0.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    targets = (torch.rand(images, labels, generator=generator) < 0.3).to(torch.int8)
    logits = torch.randn(images, labels, generator=generator) + 1.5 * targets - 1
    targets[torch.rand(images, labels, generator=generator) < unknown] = UNKNOWN
    return (logits.round() if ties else logits), targets


def by_label(function, values, targets):
    known = targets != UNKNOWN
    return [
        function(targets[known[:, c], c].numpy(), values[known[:, c], c].numpy())
        for c in range(targets.shape[1])
    ]


def column(*values):
    return torch.tensor(values)[:, None]


@pytest.fixture(params=["one block", "many blocks"])
def blocks(request, monkeypatch):
    if request.param == "many blocks":
        monkeypatch.setattr(matrices, "_BLOCK", 100)
        monkeypatch.setattr(matrices, "READ_AT_ONCE", 450)
        monkeypatch.setattr(ranking, "_STRIP", 1)
        monkeypatch.setattr(ranking, "_TILE", 1)


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("unknown", [0.0, 0.2])
def test_average_precision_equals_scikit_learn(blocks, ties, unknown):
    logits, targets = sample(labels=35, ties=ties, unknown=unknown)
    expected = by_label(sk.average_precision_score, logits, targets)
    assert metrics.average_precision(logits, targets).tolist() == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("method", "expected"), [("step", 29 / 36), ("11-point", 37 / 44), ("envelope", 5 / 6)]
)
def test_methods_on_a_worked_example(method, expected):
    result = metrics.average_precision(column(4.0, 3, 2, 1), column(1, 0, 1, 1), method=method)
    assert result.item() == pytest.approx(expected)


def test_eleven_point_counts_a_recall_of_exactly_three_tenths():
    targets = column(*[1] * 3, *[0] * 10, *[1] * 7)
    result = metrics.average_precision(-torch.arange(20.0)[:, None], targets, method="11-point")
    assert result.item() == pytest.approx((4 * 1 + 7 * 0.5) / 11)


def test_large_and_infinite_scores_keep_their_order():
    scores = column(math.inf, 50, 40, -math.inf, -math.inf)
    result = metrics.average_precision(scores, column(0, 1, 0, 1, UNKNOWN))
    assert result.item() == pytest.approx((1 / 2 + 2 / 4) / 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int64])
@pytest.mark.parametrize("target_dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16])
def test_dtypes(dtype, target_dtype):
    logits, targets = sample(ties=True)
    result = metrics.evaluate(logits.to(dtype), targets.to(target_dtype))
    assert result == metrics.evaluate(logits, targets)


def test_layouts_and_arrays_give_one_result_and_are_not_written():
    logits, targets = sample()
    expected = metrics.evaluate(logits, targets)
    transposed = logits.T.contiguous().T.requires_grad_()
    assert metrics.evaluate(transposed, targets) == expected
    assert torch.equal(transposed, logits)
    assert metrics.evaluate(logits.numpy()[::-1], targets.numpy()[::-1]) == expected


def test_curve_points_lie_on_scikit_learns_curve():
    logits, targets = sample(ties=True, unknown=0.1)
    curves = metrics.precision_recall_curve(logits, targets)
    expected = by_label(sk.precision_recall_curve, logits, targets)
    for (precision, recall), (all_precision, all_recall, _) in zip(curves, expected, strict=True):
        points = set(zip(precision.tolist(), recall.tolist(), strict=True))
        assert points <= set(zip(all_precision, all_recall, strict=True))
        assert recall[-1] == 1


def test_decision_metrics_equal_scikit_learn(blocks):
    logits, targets = sample(unknown=0.2)
    threshold = torch.linspace(0.2, 0.8, 7)
    said, known = logits.sigmoid() > threshold, targets != UNKNOWN
    precision = np.mean(by_label(sk.precision_score, said, targets))
    recall = np.mean(by_label(sk.recall_score, said, targets))
    pooled = targets[known].numpy(), said[known].numpy()
    result = metrics.evaluate(logits, targets, threshold=threshold)
    assert result.pop("labels_without_positives") == []
    assert {key: value for key, value in result.items() if "@" not in key} == pytest.approx(
        {
            "mAP": np.mean(by_label(sk.average_precision_score, logits, targets)),
            "CP": precision,
            "CR": recall,
            "CF1": 2 * precision * recall / (precision + recall),
            "OP": sk.precision_score(*pooled),
            "OR": sk.recall_score(*pooled),
            "OF1": sk.f1_score(*pooled),
            "accuracy": sk.accuracy_score(*pooled),
            "N+": 7,
        }
    )
    f1 = metrics.per_label(logits, targets, threshold=threshold)["F1"]
    assert f1.tolist() == pytest.approx(by_label(sk.f1_score, said, targets))


def test_labels_without_positives_or_predictions():
    logits = torch.tensor([[2.0, -1, 3], [-2, -3, 3]])
    result = metrics.evaluate(logits, torch.tensor([[1, 1, 0], [0, 0, 0]]))
    assert (result["mAP"], result["CP"], result["CR"], result["N+"]) == (1, 0.5, 0.5, 1)
    assert result["OP"] == pytest.approx(1 / 3)
    assert result["labels_without_positives"] == [2]


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (2, 3)])
def test_nothing_known_is_nan(shape):
    logits, targets = torch.zeros(shape), torch.full(shape, UNKNOWN)
    result = metrics.evaluate(logits, targets, top_k=2)
    assert all(math.isnan(result[key]) for key in ("mAP", "CF1", "OP", "OF1", "accuracy"))
    assert metrics.tune_thresholds(logits, targets).tolist() == [0.5] * shape[1]


def test_thresholds_are_probabilities_and_strict():
    logits = torch.tensor([[0.2, 0.0, -200, 200]])
    assert metrics.decide(logits).tolist() == [[True, False, False, True]]
    assert metrics.decide(logits, threshold=0).all()
    assert not metrics.decide(logits, threshold=1).any()


def test_a_threshold_in_logits_is_exact_where_a_probability_is_not():
    logits = torch.tensor([[50.0, -900], [50.1, -899]])
    cuts = metrics.Cuts([50, -900])
    assert metrics.decide(logits, threshold=cuts).tolist() == [[False, False], [True, True]]
    assert metrics.evaluate(logits, torch.tensor([[0, 0], [1, 1]]), threshold=cuts)["OF1"] == 1
    for wrong, message in [(math.nan, "NaN"), ([1, 2, 3], r"\[2\]")]:
        with pytest.raises(ValueError, match=message):
            metrics.decide(logits, threshold=metrics.Cuts(wrong))


@pytest.mark.parametrize("name", ["evaluate", "per_label", "tune_thresholds", "decide"])
def test_scores_that_look_like_probabilities_must_be_declared(name):
    logits, targets = sample(20, 5)
    chances, rest = logits.sigmoid(), [] if name == "decide" else [targets]
    function, lazy = getattr(metrics, name), metrics.LazyMatrix((20, 5), lambda r: chances[r])
    for given in (chances, chances.numpy(), chances.bfloat16(), lazy, 0.1 + 0.8 * targets):
        with pytest.raises(ValueError, match=r"probabilities=True.*probabilities=False"):
            function(given, *rest)
    expected = function(logits, *rest)
    torch.testing.assert_close(
        function(chances, *rest, probabilities=True), expected, atol=1e-5, rtol=0
    )
    assert len(function(chances, *rest, probabilities=False)) == len(expected)


def test_few_or_equal_scores_and_decisions_pass_as_logits():
    logits, targets = sample(20, 5)
    late = logits.sigmoid()
    late[-1, -1] = 1.5
    for given in (logits.sigmoid()[:19], torch.full((20, 5), 0.3), targets, targets.float(), late):
        assert metrics.decide(given).equal(given > 0)


def test_one_row_shows_that_scores_are_logits():
    (logits, _), asked = sample(), []
    metrics.decide(metrics.LazyMatrix(logits.shape, lambda r: asked.append(r) or logits[r]))
    assert sum(rows.stop - rows.start for rows in asked) == len(logits) + 1


def test_top_k_breaks_ties_toward_the_lower_index(blocks):
    logits, _ = sample(ties=True)
    order = logits.argsort(dim=1, descending=True, stable=True)
    expected = torch.zeros_like(logits, dtype=torch.bool).scatter(1, order[:, :3], True)
    assert torch.equal(metrics.decide(logits, threshold=None, top_k=3), expected)
    assert torch.equal(metrics.decide(logits, top_k=3), expected & (logits > 0))
    assert metrics.decide(logits, threshold=None, top_k=99).all()


def test_top_k_drops_unknown_labels_afterwards():
    logits, targets = torch.tensor([[3.0, 2, 1]]), torch.tensor([[UNKNOWN, 1, 1]])
    result = metrics.evaluate(logits, targets, threshold=None, top_k=2)
    assert (result["OP"], result["OR"]) == (1, 0.5)


@pytest.mark.parametrize("ties", [False, True])
def test_tuned_thresholds_reach_the_best_f1(ties):
    logits, targets = sample(ties=ties, unknown=0.1)
    logits += torch.linspace(-4, 4, 7)
    best = [
        (2 * p * r / np.maximum(p + r, 1e-12)).max()
        for p, r, _ in by_label(sk.precision_recall_curve, logits, targets)
    ]
    thresholds = metrics.tune_thresholds(logits, targets)
    f1 = metrics.per_label(logits, targets, threshold=thresholds)["F1"]
    assert f1.tolist() == pytest.approx(best)


def test_rare_labels_share_a_threshold_that_ignores_their_outliers():
    logits, targets = sample(400)
    logits -= 3
    targets[:, :2] = 0
    targets[0, 0], logits[0, 0] = 1, 9.0
    targets[:, 2] = 1
    thresholds = metrics.tune_thresholds(logits, targets)
    assert thresholds[0] == thresholds[1] == thresholds[2]
    assert -4 < thresholds[0].logit() < -2


def test_rare_labels_borrow_the_threshold_of_their_own_band():
    logits, targets = sample(60, 40)
    targets[:, 20:] = torch.eye(60, 20)  # one positive each, far below the others' threshold
    logits[:, 20:] = -8.0 + 2 * targets[:, 20:]
    counts = torch.tensor([500] * 20 + [4] * 20)
    found = [
        metrics.per_label(logits, targets, threshold=metrics.tune_thresholds(logits, targets, **k))
        for k in ({}, {"counts": counts})
    ]
    assert [set(each["F1"][20:].tolist()) for each in found] == [{0.0}, {1.0}]


def test_a_band_with_a_handful_of_positives_borrows_from_all_labels():
    logits, targets = sample(100, 4)
    targets[:, 3] = torch.arange(100) == 0
    banded = metrics.tune_thresholds(logits, targets, counts=torch.tensor([500, 500, 500, 2]))
    assert banded[3] == metrics.tune_thresholds(logits, targets)[3] != 0.5


def test_figures_of_the_best_labels_on_a_worked_example():
    logits = -torch.arange(6.0).expand(3, 6)
    targets = torch.tensor([[1, 0, 1, 0, 0, 1], [UNKNOWN, 0, 1, 0, 0, 1], [0] * 6])
    result = metrics.evaluate(logits, targets)
    gain = [1 / math.log2(rank + 1) for rank in range(1, 6)]
    ndcg = (gain[0] + gain[2]) / sum(gain[:3]), (gain[1] + gain[4]) / sum(gain[:2])
    found = [result[key] for key in ("P@1", "P@3", "P@5", "nDCG@5")]
    assert found == pytest.approx([1 / 3, (2 / 3 + 1 / 3) / 3, (2 / 5 + 2 / 5) / 3, sum(ndcg) / 2])


@pytest.mark.parametrize("labels", [3, 12])
def test_figures_of_the_best_labels_equal_a_plain_sort_and_scikit_learn(blocks, labels):
    logits, targets = sample(labels=labels, ties=True)
    logits[0] = -math.inf
    order = logits.argsort(dim=1, descending=True, stable=True)
    result = metrics.evaluate(logits, targets)
    for k in (1, 3, 5):
        assert result[f"P@{k}"] == pytest.approx(targets.gather(1, order[:, :k]).double().mean())
    some = targets.any(1).bool()
    expected = sk.ndcg_score(targets[some], -order.argsort(1)[some], k=5)
    assert result["nDCG@5"] == pytest.approx(expected)


def test_bands_go_by_the_training_counts():
    logits, targets = sample(labels=6)
    precisions = metrics.average_precision(logits, targets)
    result = metrics.evaluate(logits, targets, counts=[0, 10, 11, 100, 101, 9000])
    found = [result[f"mAP_{band}"] for band in ("rare", "middling", "frequent")]
    assert found == pytest.approx(precisions.view(3, 2).mean(1).tolist())
    assert math.isnan(metrics.evaluate(logits, targets, counts=[500] * 6)["mAP_rare"])


@pytest.mark.parametrize("top_k", [None, 2])
@pytest.mark.parametrize(
    "form", [torch.Tensor.to_sparse, to_csr, lambda targets: sparse.coo_array(targets.numpy())]
)
def test_lazy_scores_and_sparse_targets_give_exactly_the_dense_result(blocks, form, top_k):
    logits, targets = sample(labels=35, ties=True, unknown=0.1)
    largest = []

    def read(rows):
        largest.append(logits[rows].numel())
        return logits[rows]

    lazy, counts = metrics.LazyMatrix(logits.shape, read), torch.arange(35) * 4
    options = {"top_k": top_k, "counts": counts}
    expected = metrics.evaluate(logits, targets, **options)
    assert metrics.evaluate(lazy, form(targets), **options) == expected
    assert torch.equal(
        metrics.tune_thresholds(lazy, form(targets), counts=counts),
        metrics.tune_thresholds(logits, targets, counts=counts),
    )
    assert torch.equal(metrics.decide(lazy, top_k=top_k), metrics.decide(logits, top_k=top_k))
    assert max(largest) <= matrices.READ_AT_ONCE


def test_a_handful_of_positives_keeps_one_half():
    assert metrics.tune_thresholds(column(-3.0, -4, -5), column(1, 0, 0)).tolist() == [0.5]


def test_memory_is_a_few_blocks_at_ten_thousand_labels(monkeypatch):
    monkeypatch.setattr(matrices, "_BLOCK", 1 << 16)
    monkeypatch.setattr(ranking, "_STRIP", 1 << 16)
    logits, targets = torch.randn(300, 10_000), (torch.rand(300, 10_000) < 0.002).to(torch.int8)
    tracemalloc.start()  # sees numpy's allocations, which are the ranking's
    metrics.average_precision(logits, targets)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < logits.nbytes / 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": torch.tensor([[0, 0], [math.nan, 0]])}, ValueError, r"logits\[1, 0\] is NaN"),
        ({"logits": torch.zeros(2)}, ValueError, r"logits must be \[images, labels\]"),
        ({"logits": "high"}, TypeError, "logits must be a tensor"),
        ({"targets": torch.zeros(2, 3)}, ValueError, r"targets is \[2, 3\]"),
        ({"targets": torch.tensor([[0, -1], [0, 0]])}, ValueError, r"targets\[0, 1\] is -1"),
        ({"targets": torch.full((2, 2), 0.5)}, ValueError, "0, 1 or UNKNOWN"),
        ({"logits": torch.eye(2).to_sparse()}, TypeError, "logits must be dense"),
        ({"targets": torch.eye(3).to_sparse()}, ValueError, r"targets is \[3, 3\]"),
        ({"targets": sparse.csr_array([[0, 2], [0, 0]])}, ValueError, r"targets\[0, 1\] is 2"),
        ({"counts": [1, 2, 3]}, ValueError, "for each of 2 labels"),
        ({"counts": [1, -2]}, ValueError, "0 or more"),
        ({"counts": "many"}, TypeError, "counts must be"),
        ({"threshold": 50}, ValueError, "threshold is a probability"),
        ({"threshold": math.nan}, ValueError, "threshold is a probability"),
        ({"threshold": [0.5] * 3}, ValueError, r"threshold must be a number or \[2\]"),
        ({"threshold": "half"}, TypeError, "threshold must be a number"),
        ({"threshold": None}, ValueError, "both None"),
        ({"top_k": 0}, ValueError, "top_k"),
        ({"top_k": 1.5}, TypeError, "top_k"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        metrics.evaluate(**{"logits": torch.zeros(2, 2), "targets": torch.eye(2), **change})


def test_average_precision_refuses_nan_and_unknown_methods():
    with pytest.raises(ValueError, match=r"scores\[1, 0\] is NaN"):
        metrics.average_precision(column(0, math.nan), column(1, 0))
    with pytest.raises(ValueError, match="step, envelope, 11-point"):
        metrics.average_precision(column(0.0), column(1), method="voc")
