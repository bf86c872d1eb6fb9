import json
import shutil

import pytest
import safetensors.torch


@pytest.fixture
def spoiled_run(trained_run, tmp_path):
    """The trained run with every logit negated."""
    folder = shutil.copytree(trained_run, tmp_path / "spoiled")
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    weights["head.wrapped.layers.1.weight"] *= -1
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return folder


def test_the_better_run_is_found(cli, trained_run, spoiled_run, squares):
    result = json.loads(
        cli("compare", spoiled_run, trained_run, "--data", squares, "--trained-too", "--json").out
    )
    scores = json.loads(cli("evaluate", trained_run, squares, "--trained-too", "--json").out)
    assert all(result["runs"][1][key] == scores[key] for key in ("mAP", "OF1", "thresholds"))
    assert [(test["measure"], test["pairs"]) for test in result["tests"]] == [
        ("accuracy", 48),
        ("AP", 3),
    ]
    assert all(test["difference"] < 0 and test["p"] < 0.05 for test in result["tests"])


def test_three_runs_give_every_pair(cli, trained_run, spoiled_run, squares):
    runs = trained_run, spoiled_run, trained_run
    out = cli("compare", *runs, "--data", squares, "--threshold", 0.5).out
    verdicts = "first is better", "equal on every pair", "second is better"
    lines = out.split("Paired t-test")[1].splitlines()[3:6]
    assert all(verdict in line for verdict, line in zip(verdicts, lines, strict=True))
    assert "p (Holm)" in out


def test_one_run_or_a_bad_threshold_is_refused(cli, trained_run, squares):
    outcome = cli("compare", trained_run, "--data", squares)
    assert outcome.code == 2 and "at least two runs" in outcome.err
    outcome = cli("compare", trained_run, trained_run, "--data", squares, "--threshold", 50)
    assert outcome.code == 2 and "threshold is a probability" in outcome.err
