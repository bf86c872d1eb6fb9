"""Ordinary networks, settings and mishaps, none of which may end in a crash or a traceback."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mlic_fast as mf
from mlic_fast.inference import exporting, hardware
from mlic_fast.models import dfa
from mlic_fast.models.registry import backbone_description
from tests.fixtures import TINY
from tests.inference.common import small_run

COMMAND = [sys.executable, "-m", "mlic_fast.cli"]


def python(script, *arguments):
    subprocess.run([sys.executable, "-c", script, *map(str, arguments)], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["mobileone_s0", "fastvit_t8"])
def test_a_backbone_with_a_strided_pointwise_stem_trains(squares, tmp_path, backbone):
    flags = ["--backbone", backbone, "--no-pretrained", "--image-size", "64", "--epochs", "1"]
    subprocess.run(
        [*COMMAND, "train", squares, "--out", tmp_path / "run", "--no-report", *flags], check=True
    )
    assert mf.load(tmp_path / "run").summary["finished"]


def test_such_a_stem_computes_what_timms_does():
    import timm

    ours = mf.create_model("linear", 2, backbone="mobileone_s0", pretrained=False).backbone.eval()
    theirs, images = (
        timm.create_model("mobileone_s0", num_classes=0).eval(),
        torch.randn(2, 3, 33, 32),
    )
    theirs.load_state_dict(ours.state_dict())
    hardware.place(ours, torch.device("cpu"))
    assert type(ours.stem.conv_scale.conv) is not torch.nn.Conv2d
    torch.testing.assert_close(ours.stem(images), theirs.stem(images))


def test_dfa_with_dropout_keeps_no_square_of_scores(monkeypatch):
    monkeypatch.setattr(dfa, "_MOST_SCORES", 2000)
    parts = [torch.randn(2, 2, 100, 4, dtype=torch.float64, requires_grad=True) for _ in "qkv"]
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, lambda x: x
    ):
        out = dfa._attend(*parts, 0.5)
    assert sum(sizes) < 2 * 2 * 100 * 100
    # The output is linear in the values, so this holds only if backward drops the same scores.
    torch.testing.assert_close(
        (torch.autograd.grad(out.sum(), parts)[2] * parts[2]).sum(), out.sum()
    )
    torch.testing.assert_close(dfa._attend(*parts, 1e-12), dfa._attend(*parts, 0.0))


@pytest.mark.parametrize("exhaust", [lambda: torch.empty(2**50), lambda: bytearray(2**50)])
def test_running_out_of_memory_is_one_message(cli, trained_run, squares, monkeypatch, exhaust):
    monkeypatch.setattr(
        "mlic_fast.inference.engines.in_torch.TorchExtractor.apply", lambda *_: exhaust()
    )
    outcome = cli("predict", trained_run, squares.parent)
    assert outcome.code == 2 and outcome.err.count("Error: out of memory") == 1


def test_a_lack_of_memory_is_no_broken_image(cli, trained_run, squares, monkeypatch):
    monkeypatch.setattr("mlic_fast.data.images.as_rgb", lambda *_: bytearray(2**50))
    outcome = cli("evaluate", trained_run, squares, "--skip-broken")
    assert outcome.code == 2 and "out of memory" in outcome.err and "broken" not in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.pt2", "model.onnx"])
def test_an_export_that_cannot_be_written(trained_run, tmp_path, name):
    limited = ["sh", "-c", 'ulimit -f 200; exec "$@"', "sh", *COMMAND]
    done = subprocess.run(
        [*limited, "export", trained_run, tmp_path / name], capture_output=True, text=True
    )
    assert done.returncode == 2 and f"cannot write {tmp_path / name}" in done.stderr
    assert not any(tmp_path.iterdir())


def test_sigterm_leaves_nothing_half_written(cli, trained_run, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "_write_program", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert cli("export", trained_run, tmp_path / "model.pt2").code == 143
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_ends_a_command_quietly(squares, flags):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [*COMMAND, "inspect", squares, *flags], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (
        done.returncode == 141 and b"Error" not in done.stderr and b"Exception" not in done.stderr
    )


@pytest.mark.slow
def test_a_full_disk_under_the_output_is_one_message(squares):
    with Path("/dev/full").open("wb") as full:
        done = subprocess.run([*COMMAND, "inspect", squares], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2 and b"Exception" not in done.stderr
    assert done.stderr.count(b"No space left") == 1


def test_a_size_past_the_limit_is_refused_before_the_backbone_runs(
    cli, squares, tmp_path, monkeypatch
):
    monkeypatch.delattr(mf.models.Model, "check_image_size")
    outcome = cli("train", squares, "--out", tmp_path / "run", *TINY[:3], "--image-size", 9000)
    assert outcome.code == 2 and "up to 8192" in outcome.err


@pytest.mark.slow
def test_a_head_on_an_early_stage_trains_in_two_processes(squares, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    flags = [
        "--model",
        "dfa",
        "--set",
        "stage=-2",
        "--set",
        "dim=16",
        "--epochs",
        "2",
        "--no-report",
    ]
    flags += ["--backbone", "test_efficientnet", *TINY[2:], "--out", tmp_path / "run"]
    subprocess.run([*launch, *COMMAND[1:], "train", squares, *flags], check=True)
    assert mf.load(tmp_path / "run").summary["finished"]


@pytest.mark.slow
def test_the_users_own_accelerator_works_before_and_after(squares, tmp_path):
    script = """
import sys
from accelerate import Accelerator
from tests.inference.common import small_run
small_run(sys.argv[1], sys.argv[2] + "/before")
assert Accelerator(cpu=True, mixed_precision="bf16").mixed_precision == "bf16"
small_run(sys.argv[1], sys.argv[2] + "/after")
"""
    python(script, squares, tmp_path)


def test_the_recipe_alone_decides_the_steps(squares, tmp_path, monkeypatch):
    plain = mf.load(small_run(squares, tmp_path / "plain", optimizer="sgd"))
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    other = mf.load(small_run(squares, tmp_path / "other", optimizer="sgd"))
    assert torch.equal(other.model.head.wrapped.weight, plain.model.head.wrapped.weight)


def test_torch_func_sees_through_a_graph_its_head_and_the_loss():
    targets = torch.tensor([[1, 1, 0], [1, 0, 1], [0, 1, mf.UNKNOWN]])
    head = mf.create_head(
        "ml_gcn", 3, 5, cooccurrence=mf.ops.cooccurrence(targets), hidden=4
    ).eval()
    weights, x = dict(head.named_parameters()), torch.randn(3, 5)

    def loss(weights, row, target):
        return mf.ops.asymmetric_loss(
            torch.func.functional_call(head, weights, row[None]), target[None]
        )

    each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, targets)
    expected = torch.autograd.grad(loss(weights, x[2], targets[2]), list(weights.values()))
    torch.testing.assert_close([gradient[2] for gradient in each.values()], list(expected))
    graph = mf.Graph.from_dense(matrix := torch.rand(5, 5))
    torch.testing.assert_close(torch.func.vmap(lambda row: graph @ row)(x), x @ matrix.T)


@pytest.mark.parametrize("clip", [1e-40, 1e-45, 1e-300])
def test_the_reference_loss_is_finite_at_a_tiny_clip(clip):
    logits = torch.linspace(-200, 200, 401).requires_grad_()
    loss = mf.reference.asymmetric_loss(logits, torch.zeros(401), clip=clip)
    assert loss.isfinite() and torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_a_negative_weight_is_refused():
    weight, x = torch.tensor([1.0, -1.0]), torch.zeros(1, 2)
    with pytest.raises(ValueError, match="must not be negative"):
        mf.AsymmetricLoss(weight=weight)
    with pytest.raises(ValueError, match="must not be negative"):
        mf.ops.asymmetric_loss(x, x, weight=weight)


def test_no_images_have_no_vectors(trained_run, squares):
    run = mf.load(trained_run)
    assert run.embed([]).shape == (0, run.embed(squares.with_name("000.png")).shape[1])


def test_a_run_folder_whose_name_is_not_utf8(cli, trained_run, squares, tmp_path):
    folder = shutil.copytree(trained_run, tmp_path / os.fsdecode(b"caf\xe9"))
    image = squares.with_name("000.png")
    assert torch.equal(mf.load(folder).logits(image), mf.load(trained_run).logits(image))
    assert cli("evaluate", folder, squares).code == 0


@pytest.mark.parametrize("backbone", ["pit_ti_224", "pit_ti_distilled_224"])
def test_pit_gives_its_map_unless_it_was_stored_without(backbone):
    model = mf.create_model("linear", 2, backbone=backbone, pretrained=False).eval()
    images, config, weights = torch.randn(1, 3, 224, 224), model.config, model.state_dict()
    assert model.forward_features(images).shape == (1, 256, 7, 7)
    assert torch.equal(mf.models.restore_model(config, weights)(images), model(images))
    del config["patches"]
    older = mf.models.restore_model(config, weights)
    token = model.backbone.forward_features(images)[:, -1]
    assert torch.equal(older.forward_features(images).flatten(1), token)
    assert older.config == config and backbone_description(config) != backbone_description(
        model.config
    )


@pytest.mark.parametrize("distributed", [False, True])
def test_a_graph_that_is_edited_before_backward_gives_no_wrong_gradient(monkeypatch, distributed):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: distributed)
    graph, scores = mf.Graph.from_dense(torch.rand(9, 9).triu()), torch.randn(9, 2)
    values = torch.randn(9, 2, 3, requires_grad=True)
    out = mf.ops.graph_attention(values, scores, scores, graph).square().sum()
    expected = torch.autograd.grad(out, values, retain_graph=True)
    graph.columns.index.zero_()
    if distributed:
        torch.testing.assert_close(torch.autograd.grad(out, values), expected)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.backward()
