"""The machinery of ``python -m benchmarks.review``, on tiny networks."""

import pytest
import torch

import mlic_fast as mf
from benchmarks.review import servers
from benchmarks.review.answers import Person, thinned
from tests.fixtures import make_squares
from tests.inference.common import small_run
from tests.names.common import save_siglip


def test_a_thinned_pool_has_each_rare_label_on_one_picture_in_a_hundred():
    chances = torch.tensor([0.5, 0.05, 0.4, 0.08]).expand(2000, 4)
    targets = chances.bernoulli(generator=torch.Generator().manual_seed(0))
    pool = thinned(mf.LabelSet.from_targets(map(str, range(2000)), targets, list("abcd")), 0)
    assert pool.names == ["b", "d"]
    assert (pool.counts / len(pool)).tolist() == pytest.approx([0.01, 0.01], abs=5e-4)


@pytest.mark.slow
def test_both_orders_teach_a_run_from_names(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "mlic_fast.training.resolving.NAMES_BACKBONE", save_siglip(tmp_path / "net")
    )
    pool, test = (mf.read_labels(make_squares(tmp_path / f"{s}", 60, seed=s)) for s in (0, 1))
    rows = list(Person(pool, test, tmp_path).from_names([120], 0))
    assert [row["order"] for row in rows] == ["review", "random"]
    assert all(row["mAP"] > 0.85 for row in rows)


@pytest.mark.slow
def test_the_servers_are_timed_and_memory_is_level(tmp_path):
    paths = mf.read_labels(labels := make_squares(tmp_path / "squares")).paths
    run = small_run(labels, tmp_path / "run", backbone="test_vit")
    assert servers.rates(run, paths[:16])["requests"] == 16
    sizes = servers.memory(run, paths[0], 1000)["megabytes"]
    assert sizes[-1] - sizes[2] < 15
