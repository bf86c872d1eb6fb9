import csv
import io
import itertools
import json
import shutil
import statistics
from functools import partial

import numpy as np
import pytest
import safetensors.torch

from tests.training.sets import learnable, on_features

METHODS = {"=slow_": 1e-4, "50%&": 1e-1}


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


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    """A folder with features, their labels, and two seeds each of a slow and a quick method."""
    folder, (data, features) = tmp_path_factory.mktemp("seeds"), learnable(160, strength=1.5)
    np.save(folder / "features.npy", features)
    rows = [
        f"{p},{','.join(map(str, row))}"
        for p, row in zip(data.paths, data.targets.tolist(), strict=True)
    ]
    (folder / "labels.csv").write_text("\n".join(["image,a,b,c,d", *rows]))
    for name, seed in itertools.product(METHODS, (0, 1)):
        settings = {"seed": seed, "lr": METHODS[name], "closed_form": False, "val_fraction": 0.2}
        on_features(
            data.subset(range(100)),
            features[:100],
            folder / f"{name}{seed}",
            min_steps=0,
            **settings,
        )
    return folder


@pytest.fixture
def compared(cli, seeds, monkeypatch):
    monkeypatch.chdir(seeds)
    runs = [f"./{name}{seed}" for seed in (0, 1) for name in METHODS]
    return partial(cli, "compare", *runs, "--data", "labels.csv", "--features", "features.npy")


def test_seeds_are_one_method_with_a_mean_and_a_deviation(compared):
    result = json.loads(compared("--json").out)
    assert 60 <= result["images"] < 80  # those that no run trained on
    for method, name, own in zip(result["methods"], METHODS, (0, 1), strict=True):
        scores = [row["mAP"] for row in result["runs"][own::2]]
        assert (method["method"], method["runs"]) == (f"{name}*", [f"{name}0", f"{name}1"])
        assert method["mean"]["mAP"] == pytest.approx(statistics.mean(scores))
        assert method["deviation"]["mAP"] == pytest.approx(statistics.stdev(scores))
    first, second = (method["mean"]["mAP"] for method in result["methods"])
    _, precision = result["tests"]
    assert precision["difference"] == pytest.approx(first - second)
    assert f"{first:.3f} ± " in compared().out


def test_the_table_for_a_spreadsheet_and_for_a_paper_keeps_names_as_text(compared):
    method = json.loads(compared("--json").out)["methods"][0]
    mean, deviation = (method[part]["mAP"] for part in ("mean", "deviation"))
    row, _ = csv.DictReader(io.StringIO(compared("--csv").out))
    assert (row["method"], row["seeds"]) == ("'=slow_*", "2")
    assert [float(row["mAP mean"]), float(row["mAP deviation"])] == pytest.approx(
        [mean, deviation], abs=1e-6
    )
    lines = compared("--latex").out.splitlines()
    assert lines[4].startswith(
        rf"=slow\_{{*}} & linear & 2 & {100 * mean:.2f} $\pm$ {100 * deviation:.2f} &"
    )
    assert lines[5].startswith(r"50\%\&{*} &") and lines[-1] == r"\end{tabular}"
    assert compared("--csv", "--latex").code == 2


def test_runs_on_two_kinds_of_features_are_each_scored_on_their_own(cli, seeds, tmp_path):
    data, features = learnable(160, strength=1.5)
    np.save(other := tmp_path / "other.npy", turned := features.flip(1))
    settings = {"lr": 0.1, "closed_form": False, "val_fraction": 0.2, "min_steps": 0}
    run = on_features(data.subset(range(100)), turned[:100], tmp_path / "run", seed=1, **settings)
    command = "compare", seeds / "50%&0", run.folder, "--data", seeds / "labels.csv", "--json"
    own = "--features", seeds / "features.npy"
    assert "trained on different features" in " ".join(cli(*command, *own).err.split())
    assert "each of the 2 runs" in cli(*command, *own, *own, *own).err
    result = json.loads(cli(*command, *own, "--features", other).out)
    alike = json.loads(cli("compare", seeds / "50%&0", seeds / "50%&1", *command[3:], *own).out)
    assert result["images"] == alike["images"] < 80
    assert result["runs"][1]["mAP"] == pytest.approx(alike["runs"][1]["mAP"], abs=1e-3)
    assert "another seed may change" in result["notes"][-1]


def test_seeds_alone_are_said_to_be_one_method(cli, seeds):
    given = "--data", seeds / "labels.csv", "--features", seeds / "features.npy"
    assert "seeds of one method" in cli("compare", *seeds.glob("50*"), *given).err


def test_runs_on_other_data_are_other_methods(cli, seeds, tmp_path):
    (data, features), settings = learnable(90, seed=1), {"closed_form": False, "val_fraction": 0.2}
    other = on_features(data, features, tmp_path, seed=1, lr=0.1, min_steps=0, **settings)
    given = "--data", seeds / "labels.csv", "--features", seeds / "features.npy", "--json"
    assert (
        len(json.loads(cli("compare", seeds / "50%&0", other.folder, *given).out)["methods"]) == 2
    )
