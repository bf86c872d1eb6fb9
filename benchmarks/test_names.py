"""The machinery of ``python -m benchmarks.names``, on a tiny SigLIP."""

import pytest
import torch

import mlic_fast as mf
from benchmarks.names.measures import Named
from tests.fixtures import make_squares
from tests.names.common import save_siglip


@pytest.fixture
def named(tmp_path, monkeypatch):
    backbone = save_siglip(tmp_path / "siglip")
    monkeypatch.setattr("mlic_fast.training.resolving.NAMES_BACKBONE", backbone)
    return Named("squares", mf.read_labels(make_squares(tmp_path / "test", size=48)), tmp_path)


def test_examples_teach_what_random_names_cannot(named, tmp_path):
    together, alone = named.alone()
    pool = mf.read_labels(make_squares(tmp_path / "train", size=48, seed=1))
    assert together["mAP"] != alone["mAP"]
    assert named.trained(pool, 40, "meaningless", 0)["mAP"] > max(0.9, together["mAP"])


@pytest.mark.slow
def test_the_peer_computes_the_scores_that_we_do(named):
    assert named.speed(len(named.test), 1)["timed"] == len(named.test)
    ours = mf.load(named.run().folder, engine="torch").logits(named.test.paths)
    limit = 0.5 if torch.cpu.get_capabilities().get("avx512_bf16") else 1e-3
    torch.testing.assert_close(torch.load(named.work / "peer.pt"), ours, atol=limit, rtol=0)
