"""The machinery of ``python -m benchmarks.many_labels``, and a bound on memory."""

import pytest

from benchmarks.accuracy.plan import Variant
from benchmarks.many_labels import accuracy, scale, speed
from tests.fixtures import TINY, make_squares


@pytest.fixture
def labels(tmp_path):
    file = make_squares(tmp_path / "images", 80)
    header, *rows = file.read_text().splitlines()
    splits = ["train", "train", "val", "test"] * 20
    file.write_text("\n".join([f"{header},split", *map(",".join, zip(rows, splits, strict=True))]))
    return file


def test_a_run_learns(labels, tmp_path):
    tiny = {"backbone": "test_vit", "pretrained": False, "image_size": 64, "epochs": 20}
    assert accuracy.measure(labels, tmp_path / "cache", "", Variant("linear", tiny), 0)["mAP"] > 0.9


@pytest.mark.slow
def test_a_command_takes_longer_than_its_epochs(labels):
    row = speed.timed(labels, *TINY, "--freeze-backbone")
    assert row["seconds"] > row["epoch_seconds"] > 0


@pytest.mark.slow
def test_no_command_takes_as_much_memory_as_the_logits_would():
    images, labels = 30_000, 10_000
    row = scale.measure(images, labels, width=16, more=["audit"])
    assert max(cost["bytes"] for cost in row["commands"].values()) < 0.6 * 4 * images * labels
    assert row["files"]["evaluation"] < 0.1 * (images // 5) * labels
