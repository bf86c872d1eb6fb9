import copy

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from mlic_fast.data import Preprocessing, eval_transform, read_labels
from mlic_fast.inference.devices import check_compiling
from mlic_fast.models import create_model
from mlic_fast.training import Recipe, loop
from mlic_fast.training.batches import FeatureBatches, ImageBatches
from mlic_fast.training.loop import Trainer
from mlic_fast.training.sampling import Draw
from tests.backends import poisoned


@pytest.fixture(scope="module")
def data(squares):
    return read_labels(squares).subset(list(range(16)))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return create_model("linear", 3, backbone="test_resnet", pretrained=False)


def head_trainer(model, data, **settings):
    features = torch.randn(16, model.head.wrapped.weight.shape[1], generator=torch.manual_seed(1))
    plain = {"optimizer": "sgd", "momentum": 0.0, "lr": 1.0, "batch_size": 16}
    recipe = Recipe(**{"freeze_backbone": True, "mixed_precision": False, **plain, **settings})
    return Trainer(model, FeatureBatches(data, features), recipe)


def run_epoch(trainer):
    steps = len(list(trainer.remaining_steps()))
    return trainer.end_epoch() | {"steps": steps}


@pytest.mark.parametrize(("batch_size", "accumulate"), [(16, 1), (4, 4), (6, 3)])
def test_an_epoch_is_one_gradient_step_with_or_without_accumulation(
    model, data, batch_size, accumulate
):
    head = copy.deepcopy(model.head)
    trainer = head_trainer(model, data, batch_size=batch_size, accumulate=accumulate)
    loss = F.binary_cross_entropy_with_logits(head(trainer.batches.features), data.targets.float())
    loss.backward()
    assert run_epoch(trainer) == {
        "epoch": 1,
        "loss": pytest.approx(loss.item()),
        "lr": 1,
        "steps": 1,
    }
    torch.testing.assert_close(
        model.head.wrapped.weight, head.wrapped.weight - head.wrapped.weight.grad
    )


def test_clipping_bounds_the_step(model, data):
    before = torch.nn.utils.parameters_to_vector(model.head.parameters())
    run_epoch(head_trainer(model, data, clip_norm=0.01))
    step = torch.nn.utils.parameters_to_vector(model.head.parameters()) - before
    assert step.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_ema_averages_the_steps_and_gives_the_raw_weights_back(model, data):
    trainer, steps = head_trainer(model, data, ema=0.9), []
    for _ in range(2):
        run_epoch(trainer)
        steps.append(model.head.wrapped.weight.detach().clone())
    seen = {}
    for kind in trainer.kinds:
        with trainer.weights(kind) as state:
            seen[kind] = state["head.wrapped.weight"]
            assert torch.equal(model.head.wrapped.weight, seen[kind])
    torch.testing.assert_close(seen, {"raw": steps[1], "ema": 0.9 * steps[0] + 0.1 * steps[1]})
    assert torch.equal(model.head.wrapped.weight, steps[1])


def test_a_large_jpeg_is_decoded_at_reduced_size(tmp_path):
    Image.new("RGB", (400, 300)).save(tmp_path / "a.jpg")
    (tmp_path / "labels.csv").write_text("image,labels\na.jpg,cat")
    batches = ImageBatches(read_labels(tmp_path / "labels.csv"), pil_to_tensor, 64)
    assert batches.inputs(Draw([0], [0], 1.0))[0].shape == (1, 3, 75, 100)


@pytest.mark.slow
def test_compiled_training_takes_the_same_steps(model, data):
    plain = head_trainer(copy.deepcopy(model), data, batch_size=8)
    check_compiling()  # the trial must not refuse a machine that can compile
    compiled = Trainer(model, plain.batches, plain.recipe, compile=True)
    traced = []
    model.head.register_forward_hook(lambda *_: traced.append(torch.compiler.is_compiling()))
    assert run_epoch(compiled) == pytest.approx(run_epoch(plain))
    assert traced == [True, True]
    torch.testing.assert_close(compiled.state_dict()["weights"], plain.state_dict()["weights"])


@pytest.mark.parametrize("mixed", [True, False])
def test_bfloat16_is_used_where_the_hardware_has_it(model, data, monkeypatch, mixed):
    monkeypatch.setattr(loop, "half_precision", lambda device: torch.bfloat16)
    seen = []
    model.head.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    batches = ImageBatches(data, eval_transform(Preprocessing(32)), 32)
    run_epoch(Trainer(model, batches, Recipe(mixed_precision=mixed)))
    model(torch.zeros(2, 3, 32, 32))  # the model itself is left without autocast
    assert seen == [torch.bfloat16 if mixed else torch.float32, torch.float32]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_first_step_that_the_loss_scaler_skips_leaves_no_trace(
    model, data, monkeypatch, optimizer
):
    settings = {"optimizer": optimizer, "momentum": 0.9, "lr": 0.1}
    plain = head_trainer(copy.deepcopy(model), data, **settings)
    run_epoch(plain)
    # This is as beside a GPU that has only float16.
    monkeypatch.setattr(loop, "_loss_scaler", lambda device, _: torch.amp.GradScaler(device.type))
    scaled = head_trainer(model, data, **settings)
    with poisoned():
        with model.head.wrapped.weight.register_hook(lambda grad: grad * torch.inf):
            run_epoch(scaled)
        run_epoch(scaled)
    state = scaled.state_dict()
    assert state["scaler"]["scale"] == 2**15
    torch.testing.assert_close(state["weights"], plain.state_dict()["weights"])
