import numpy as np
import pytest
import torch

from mlic_fast import UNKNOWN
from mlic_fast.data import labelset, split_labels
from mlic_fast.data.summary import strongest_pairs
from tests.data.common import labels_of, notes_of

U = UNKNOWN
TARGETS = [[1, U, U], [0, 1, U], [U, U, 0], [1, 0, U]]


@pytest.fixture
def data(read):
    return read("image,cat,dog,fox / a.jpg,1,, / b.jpg,0,1, / c.jpg,,,0 / d.jpg,1,0,")


def test_every_view_agrees(data):
    assert (data.targets.dtype, data.targets.tolist()) == (torch.int8, TARGETS)
    assert data.positives.layout == torch.sparse_csr
    assert torch.equal(data.positives.to_dense().bool(), data.targets == 1)
    assert (data.counts.tolist(), data.unknown_counts.tolist()) == ([2, 1, 0], [1, 2, 3])
    assert data.rows(torch.tensor([3, 0, 3])).tolist() == [TARGETS[i] for i in (3, 0, 3)]


@pytest.mark.parametrize("indices", [[1, 3], range(1, 4, 2), torch.tensor([0, 1, 0, 1]).bool()])
def test_subset(data, indices):
    assert labels_of(data.subset(indices)) == {"b.jpg": {"dog", "fox?"}, "d.jpg": {"cat", "fox?"}}


def test_bad_indices_are_refused(data):
    with pytest.raises(IndexError, match="below 4"):
        data.rows([4])
    with pytest.raises(TypeError, match="indices"):
        data.subset([0.5])


def test_a_dense_matrix_past_the_limit_is_refused(data, monkeypatch):
    monkeypatch.setattr(labelset, "MAX_DENSE_TARGETS", 11)
    with pytest.raises(ValueError, match=r"use \.positives"):
        _ = data.subset(range(4)).targets


def test_aligned_settles_labels_that_only_one_side_has(read, data):
    aligned = data.aligned(["owl", "Dog", "cat"])
    assert aligned.targets.tolist() == [[U, row[1], row[0]] for row in TARGETS]
    assert "no such label: 'fox'" in notes_of(aligned)
    assert "unknown for all its images: 'owl'" in notes_of(aligned)
    assert read("image,labels / a.jpg,cat").aligned(["owl", "cat"]).targets.tolist() == [[0, 1]]
    with pytest.raises(ValueError, match="none of the file's labels"):
        data.aligned(["owl"])


def from_lists(read, lists):
    return read("\n".join(["image,labels", *(f"{i}.jpg,{text}" for i, text in enumerate(lists))]))


def test_a_split_keeps_rare_labels_on_both_sides(read):
    rare = [f"common|rare{i // 2}" for i in range(16)]
    data = from_lists(read, [*rare, "once", *["common"] * 83])
    seen = set()
    for seed in range(5):
        train, val = split_labels(data, 0.1, seed)
        assert (len(train), len(val)) == (90, 10)
        assert labels_of(train) | labels_of(val) == labels_of(data)
        assert train.counts.min() == 1
        assert [n for n, count in zip(val.names, val.counts, strict=True) if not count] == ["once"]
        assert split_labels(data, 0.1, seed)[1].paths == val.paths
        seen.add(tuple(val.paths))
    assert len(seen) == 5


@pytest.mark.parametrize("fraction", [0.01, 0.99])
def test_neither_side_is_empty(read, fraction):
    assert list(map(len, split_labels(from_lists(read, ["cat", "dog"]), fraction))) == [1, 1]


def test_an_impossible_split_is_refused(data):
    with pytest.raises(ValueError, match="between 0 and 1"):
        split_labels(data, 20)
    with pytest.raises(ValueError, match="at least 2 images"):
        split_labels(data.subset([0]), 0.5)


def test_strongest_pairs_match_a_dense_count(read):
    present = np.random.default_rng(0).random((60, 300)) < 0.2
    data = from_lists(read, ["|".join(map(str, np.flatnonzero(row))) for row in present])
    both = present.T.astype(int) @ present
    either = both.diagonal() + both.diagonal()[:, None] - both
    best = np.argsort(-np.triu(both / (either + 5), 1), axis=None, kind="stable")[:10]
    assert strongest_pairs(data, 10) == [
        (str(i), str(j), both[i, j], both[i, j] / either[i, j])
        for i, j in zip(*np.divmod(best, 300), strict=True)
    ]
