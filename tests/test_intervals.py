import numpy as np
import pytest
import torch
from scipy.stats import norm

from mlic_fast import UNKNOWN
from mlic_fast.metrics.intervals import map_interval
from mlic_fast.metrics.ranking import rank


def ranked(scores, targets):
    return rank("scores", torch.tensor(scores), torch.tensor(targets).to(torch.int8))


def drawn(random, images, rates, lead):
    targets = random.random((images, len(rates))) < rates
    return random.normal(size=targets.shape) + lead * targets, targets


def true_precisions(rates, lead):
    """Each label's AP on endlessly many images."""
    recalls = (np.arange(1000) + 0.5) / 1000
    right = rates[:, None] * recalls
    return (right / (right + (1 - rates[:, None]) * norm.sf(lead + norm.isf(recalls)))).mean(1)


@pytest.mark.parametrize(
    ("images", "rarest", "lead", "copies"),
    [(30, 0.2, 1, 1), (300, 0.2, 2, 1), (100, 0.01, 1.5, 1), (100, 0.02, 4, 1), (100, 0.02, 2, 3)],
)
def test_about_nine_in_ten_intervals_hold_the_true_map(images, rarest, lead, copies):
    random, rates = np.random.default_rng(0), np.geomspace(rarest, 0.4, 10)
    truth, held, widths, errors = true_precisions(rates, lead), [], [], []
    for _ in range(200):
        ranking = ranked(*(each.repeat(copies, 0) for each in drawn(random, images, rates, lead)))
        low, high = map_interval(ranking, np.arange(images).repeat(copies))
        measured = ranking.average_precision()[ranking.scored].mean()
        assert 0 <= low < measured <= high <= 1
        held.append(low <= truth[ranking.scored].mean() <= high)
        widths.append(high - low)
        errors.append(measured - truth[ranking.scored].mean())
    assert np.mean(held) >= 0.85
    assert np.mean(widths) < 2 * 3.29 * np.std(errors)


def test_on_many_images_it_is_the_bootstraps():
    random = np.random.default_rng(0)
    scores, targets = drawn(random, 1000, np.array([0.2, 0.3, 0.5]), 1.5)
    scores = np.tile(scores.round(1), 2)  # ties, and labels that rise and fall together
    targets = np.tile(targets, 2)
    resampled = [
        ranked(scores[rows], targets[rows]).average_precision().mean()
        for rows in random.integers(1000, size=(300, 1000))
    ]
    expected = np.quantile(resampled, [0.05, 0.95])
    assert map_interval(ranked(scores, targets)) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("lead", [1, 50])
def test_copies_in_a_group_add_no_evidence(lead):
    scores, targets = drawn(np.random.default_rng(0), 60, np.array([0.05, 0.2, 0.5]), lead)
    once = map_interval(ranked(scores, targets))
    thrice = ranked(np.tile(scores, (3, 1)), np.tile(targets, (3, 1)))
    assert map_interval(thrice, np.tile(np.arange(60) * 7 - 9, 3)) == pytest.approx(once)
    assert np.ptp(map_interval(thrice)) < 0.7 * np.ptp(once)


def test_a_perfect_score_on_eight_images_proves_little():
    targets = np.arange(8)[:, None] < [4, 2]
    low, high = map_interval(ranked(1.0 * targets, targets))
    assert 0.4 < low < 0.8 and high == 1


def test_labels_that_are_not_scored_take_no_part():
    scores, targets = drawn(np.random.default_rng(0), 50, np.array([0.3, 0, 1, 0]), 1)
    targets = np.where([False, False, False, True], UNKNOWN, targets)
    alone = map_interval(ranked(scores[:, :1], targets[:, :1]))
    assert map_interval(ranked(scores, targets)) == pytest.approx(alone)
    assert map_interval(ranked(scores[:, 1:], targets[:, 1:])) is None


def test_too_few_groups_are_refused():
    with pytest.raises(ValueError, match="groups must hold a number for each image"):
        map_interval(ranked(np.eye(3), np.eye(3)), np.arange(2))
