import json

import pytest
import torch

import mlic_fast as mf
from mlic_fast.metrics.tallying import tally
from mlic_fast.runs.evaluation import lazy_evaluation, tally_of
from mlic_fast.training import load_recipe, train
from mlic_fast.training.rare_labels import rare_weight
from tests.training.common import long_tail


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    data, features = long_tail(1500, distinct=0.4)
    folder, rows = tmp_path_factory.mktemp("rare"), range(900)
    run = train(data.subset(rows), folder, load_recipe(val_fraction=0.4), features=features[:900])
    return run, features[900:], data.targets[900:]


def test_the_top_five_name_more_labels_and_keep_their_right_tags(trained):
    run, features, targets = trained
    logits = run.logits(features=features)
    ours = mf.metrics.evaluate(logits, targets, **run.decision_rule(top_k=5))
    plain = mf.metrics.evaluate(logits, targets, threshold=None, top_k=5)
    assert run.rare_weight == json.loads((run.folder / "run.json").read_text())["rare_weight"] > 0
    assert ours["CF1"] > plain["CF1"] and ours["N+"] > plain["N+"]
    assert ours["OF1"] > 0.97 * plain["OF1"] and ours["P@5"] == plain["P@5"]


@pytest.mark.parametrize("weight", [0.0, 0.7])
def test_predict_ranks_by_the_weight_and_shows_the_true_probabilities(trained, weight):
    run, features = mf.load(trained[0].folder), trained[1][:20]
    run.rare_weight, chances = weight, run.probabilities(features=features)
    keys = run.logits(features=features) - weight * run.label_counts.clamp(min=1).log()
    for found, own, best in zip(
        run.predict(features=features, top_k=5), chances, keys.topk(5).indices, strict=True
    ):
        assert found == {run.labels[label]: pytest.approx(own[label].item()) for label in best}
        assert list(found.values()) == sorted(found.values(), reverse=True)


def test_a_weight_that_would_cost_right_tags_is_not_taken():
    """The five common labels are always right, and lead the rare ones by very little."""
    targets, counts = torch.zeros(50, 200), torch.ones(200)
    targets[:, :5], counts[:5] = 1, 1000
    targets[0, :5], targets[0, 5:10] = 0, 1
    assert rare_weight(0.1 * (counts > 1).expand(50, -1), targets, counts) == 0


def test_a_label_below_the_threshold_takes_no_place():
    logits, bonus = torch.tensor([[0.8, -0.2, -5]]), torch.tensor([-1.3, -0.1, -0.1])
    decided = mf.metrics.decide(logits, top_k=1, bonus=bonus)
    assert decided.tolist() == [[True, False, False]]


def test_a_stored_tally_follows_a_changed_weight(trained):
    run = trained[0]
    logits, targets = run.evaluation.logits, run.evaluation.targets
    stale = tally(logits, targets, bonus=-run.label_counts.float())
    scored = lazy_evaluation(logits, targets, [], True, (run.thresholds, stale, 0.5))
    assert tally_of(scored, run.cuts, 0.5, run.label_counts) is stale
    assert tally_of(scored, run.cuts).annotation() == tally(logits, targets).annotation()
