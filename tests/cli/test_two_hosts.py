"""``train``, ``evaluate`` and ``predict`` on two hosts, of which only the first has the run."""

import contextlib
import json
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch

from mlic_fast.inference import load
from tests.cli.hosts import start, two_hosts
from tests.cli.test_torchrun import assert_same_text
from tests.fixtures import TINY, make_squares

pytestmark = pytest.mark.slow

TRAIN = [
    "train",
    "data",
    *TINY,
    "--no-report",
    "--model",
    "ml_gcn",
    "--set",
    "hidden=8",
    "--batch-size",
    6,
    "--resume",
]
# Each has enough epochs to be still running when it is killed, after its first.
RUNS = {"frozen": [*TRAIN, "--freeze-backbone", "--epochs", 30], "tuned": [*TRAIN, "--epochs", 8]}
SCORING = {
    "evaluate": ["evaluate", "tuned", "data", "--json", "--trained-too"],
    "predict": ["predict", "tuned", "gone.jpg", "data", "--csv", "--threshold", 0],
}
MISTAKES = {
    "do not see the same labels": ["evaluate", "tuned", "relabelled"],
    "do not see the same images": ["predict", "tuned", "fewer"],
    "This happened in process 1": ["evaluate", "tuned", "first_only"],
}


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(two_hosts(tmp_path_factory.mktemp("hosts")))
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {getattr(error, 'stderr', error)}")
        for host in hosts:
            make_squares(host.folder / "data")
            make_squares(host.folder / "relabelled", 8, seed=host.rank)
            make_squares(host.folder / "fewer", 4 - host.rank)
        shutil.copytree(hosts[0].folder / "data", hosts[0].folder / "first_only")
        yield hosts


def launched(hosts, commands):
    """For each command, what each host saw."""
    cases = {name: {"arguments": list(map(str, words))} for name, words in commands.items()}
    for host in hosts:
        (host.folder / "cases.json").write_text(json.dumps(cases))
    start(hosts, Path(__file__).with_name("in_two_processes.py"), "cases.json")
    for host in hosts:
        outcome = host.wait()
        assert (outcome.code, outcome.out) == (0, ""), outcome.err
    ranks = [json.loads((host.folder / f"rank{host.rank}.json").read_text()) for host in hosts]
    return {name: [seen[name] for seen in ranks] for name in cases}


@pytest.fixture(scope="module")
def outcomes(hosts):
    runs = {name: [*words, "--out", name] for name, words in RUNS.items()}
    return launched(hosts, runs | SCORING | MISTAKES)


@pytest.mark.parametrize("name", RUNS)
def test_only_the_first_host_gets_the_run(hosts, outcomes, name):
    assert [seen["code"] for seen in outcomes[name]] == [0, 0]
    assert [(host.folder / name).exists() for host in hosts] == [True, False]


@pytest.mark.parametrize("name", SCORING)
def test_the_hosts_share_the_images_and_print_what_one_does(
    hosts, outcomes, cli, monkeypatch, name
):
    monkeypatch.chdir(hosts[0].folder)
    (first, second), alone = outcomes[name], cli(*SCORING[name])
    assert len(second["scored"]) == 24 and not {*first["scored"]} & {*second["scored"]}
    assert first["code"] == second["code"] == alone.code
    assert (first["err"], second["out"] + second["err"]) == (alone.err, "")
    assert_same_text(first["out"], alone.out)


@pytest.mark.parametrize("message", MISTAKES)
def test_data_that_differs_between_the_hosts_is_refused_on_both(outcomes, message):
    for seen in outcomes[message]:
        assert (seen["code"], seen["out"], seen["err"].count("Error: ")) == (2, "", 1)
    assert message in outcomes[message][0]["err"]


@pytest.mark.parametrize(("name", "victim"), [("frozen", 1), ("tuned", 0)])
def test_a_killed_host_ends_the_other_and_the_run_resumes_exactly(hosts, outcomes, name, victim):
    command, folder = [*RUNS[name], "--out", f"{name}-killed"], hosts[0].folder / f"{name}-killed"
    start(hosts, "-m", "mlic_fast.cli", *command)
    while not (folder / "run.json").exists():
        assert all(host.job.poll() is None for host in hosts)
        time.sleep(0.01)
    hosts[victim].kill()
    hosts[victim].wait()
    survivor = hosts[1 - victim].wait(60)
    ours, _, torchruns = survivor.err.partition("Error: lost contact with another process")
    assert "Traceback" not in ours and "failed (exitcode: 2)" in torchruns, survivor.err

    assert "Resuming epoch" in launched(hosts, {"resume": command})["resume"][0]["err"]
    resumed, whole = load(folder), load(hosts[0].folder / name)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert torch.equal(resumed.thresholds, whole.thresholds)
    for record, expected in zip(resumed.history, whole.history, strict=True):
        # The logged sum of the losses is rounded once more when it is saved.
        loose = {"seconds": record["seconds"], "loss": pytest.approx(expected["loss"], rel=1e-5)}
        assert record == expected | loose
