"""``train``, ``evaluate`` and ``predict`` in two real processes, against one."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from mlic_fast.inference import load
from tests.fixtures import TINY, make_squares
from tests.training.common import assert_same_run

COMMON = [
    *TINY,
    "--epochs",
    2,
    "--no-report",
    "--model",
    "ml_gcn",
    "--set",
    "hidden=8",
    "--set",
    "ema=0.5",
]
# Without batch statistics, sharing a batch changes only the order of sums. Some batches hold one
# image, which leaves the second process with none.
FROZEN = [*COMMON, "--freeze-backbone", "--set", "mixed_precision=false", "--set", "optimizer=sgd"]
FROZEN += ["--lr", 0.1, "--batch-size", 2, "--set", "accumulate=2", "--val-fraction", 5 / 48]
WHOLE = [*COMMON, "--batch-size", 2, "--resume"]  # 19 steps an epoch
FORMS = {"table": [], "csv": ["--csv"], "json": ["--json"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    for count in (1, 5):
        make_squares(folder / str(count), count, seed=3)
    make_squares(folder / "broken", 4).with_name("001.png").unlink()
    return folder


def predictions(folder, trained_run):
    """Commands whose images fail at the start, in a whole batch of one process, and at the end."""
    images = ["gone.jpg", folder / "1", "lost.jpg", folder / "5", "last.jpg"]
    sources = {form: [*images, *flags] for form, flags in FORMS.items()}
    sources["features"] = ["--features", folder / "features.npy", "--csv"]
    sources["single"] = [folder / "1"]
    return {name: ["predict", trained_run, *s, "--batch-size", 2] for name, s in sources.items()}


def assert_same_text(text, expected):
    """The last digit of a probability may depend on the batch that its image was in."""
    number = re.compile(r"\d\.\d+")
    assert number.sub("", text) == number.sub("", expected)
    found, wanted = (list(map(float, number.findall(each))) for each in (text, expected))
    assert found == pytest.approx(wanted, abs=1e-5)


@pytest.fixture(scope="module")
def outcomes(folder, squares, trained_run):
    """For each case, what each of the two processes saw."""
    run = load(trained_run)
    pixels = torch.randn(7, 3, 32, 32, device=run.device)
    np.save(folder / "features.npy", run.model.frozen_features(pixels).numpy(force=True))
    commands = predictions(folder, trained_run) | {
        "1": ["evaluate", trained_run, folder / "1", "--json"],
        "5": ["evaluate", trained_run, folder / "5", "--json"],
        "broken": ["evaluate", trained_run, folder / "broken"],
        "frozen": ["train", squares, "--out", folder / "frozen", *FROZEN],
        "taken": ["train", squares, "--out", folder / "frozen", *FROZEN],
        "whole": ["train", squares, "--out", folder / "whole", *WHOLE],
        "stopped": ["train", squares, "--out", folder / "resumed", *WHOLE],
        "resumed": ["train", squares, "--out", folder / "resumed", *WHOLE],
    }
    return launched(folder, commands, stopped={"stop_at": [2, 2]})


def launched(folder, commands, **options):
    cases = {name: {"arguments": list(map(str, words))} for name, words in commands.items()}
    cases = {name: case | options.get(name, {}) for name, case in cases.items()}
    (folder / "cases.json").write_text(json.dumps(cases))
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    script = Path(__file__).with_name("in_two_processes.py")
    subprocess.run(
        [*launch, "--local-addr=127.0.0.1", script, folder / "cases.json"], check=True, timeout=600
    )
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    return {name: [seen[name] for seen in ranks] for name in cases}


@pytest.mark.slow
def test_only_the_first_process_prints(outcomes):
    for first, second in outcomes.values():
        assert first["out"] + first["err"] and not second["out"] + second["err"]


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.slow
def test_each_image_is_scored_once_with_the_metrics_of_one_process(
    cli, outcomes, folder, trained_run, count
):
    first, second = outcomes[str(count)]
    assert sorted(first["scored"] + second["scored"]) == [f"{i:03}.png" for i in range(count)]
    assert len(second["scored"]) == count // 2
    assert first["out"] == cli("evaluate", trained_run, folder / str(count), "--json").out


@pytest.mark.parametrize("case", [*FORMS, "features", "single"])
@pytest.mark.slow
def test_predict_prints_what_one_process_does(cli, outcomes, folder, trained_run, case):
    first, second = outcomes[case]
    alone = cli(*predictions(folder, trained_run)[case])
    assert first["code"] == second["code"] == alone.code == (2 if case in FORMS else 0)
    assert first["err"] == alone.err
    assert_same_text(first["out"], alone.out)


def test_two_processes_train_and_predict_as_one_does(cli, squares, tmp_path):
    predict = ["predict", tmp_path / "two", "gone.jpg", squares.parent, "--csv", "--threshold", 0]
    train = ["train", squares, "--out", tmp_path / "two", *FROZEN]
    seen = launched(tmp_path, {"two": train, "predict": predict})
    (first, second), alone = seen["predict"], cli(*predict)
    assert [len(first["scored"]), len(second["scored"])] == [25, 24]
    assert (first["code"], first["err"], second["out"] + second["err"]) == (2, alone.err, "")
    assert_same_text(first["out"], alone.out)

    assert "2 processes" in seen["two"][0]["err"]
    cli("train", squares, "--out", tmp_path / "one", *FROZEN)
    one, two = load(tmp_path / "one"), load(tmp_path / "two")
    torch.testing.assert_close(two.model.state_dict(), one.model.state_dict(), atol=1e-5, rtol=1e-5)
    for alone, shared in zip(one.history, two.history, strict=True):
        for name in alone.keys() - {"seconds", "weights"}:
            assert shared[name] == pytest.approx(alone[name], rel=1e-4)


@pytest.mark.slow
def test_the_saved_model_is_the_one_that_both_scored(outcomes, folder):
    run = load(folder / "whole")
    torch.testing.assert_close(run.logits(run.evaluation.paths), run.evaluation.logits)


@pytest.mark.slow
def test_a_signal_to_one_stops_both_and_the_run_resumes_exactly(outcomes, folder):
    assert [seen["code"] for seen in outcomes["stopped"]] == [143, 143]
    assert "Resuming epoch 2 after 8 steps" in outcomes["resumed"][0]["err"]  # the next meeting
    runs = [load(folder / name) for name in ("resumed", "whole")]
    for run in runs:  # the logged sum is rounded once more when it is saved
        for record in run.history:
            record["loss"] = round(record["loss"], 4)
    assert_same_run(*runs)


@pytest.mark.parametrize(
    ("case", "message"), [("broken", "001.png: file not found"), ("taken", "never overwritten")]
)
@pytest.mark.slow
def test_a_fault_in_one_ends_both(outcomes, case, message):
    assert [seen["code"] for seen in outcomes[case]] == [2, 2]
    assert outcomes[case][0]["err"].count(message) == 1
