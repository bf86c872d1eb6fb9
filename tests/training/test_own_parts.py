"""A user's own model, loss, transform and label vectors in the trainer."""

import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.transforms import v2

import mlic_fast as mf
from mlic_fast.inference.whole_network import WholeNetwork
from mlic_fast.models import MissingCode
from mlic_fast.training import Recipe, load_recipe, register_loss, train
from mlic_fast.training.objective import make_loss
from tests.training.common import HOLD_OUT, assert_same_run, stop_in_epoch_2, tiny_recipe

pytestmark = pytest.mark.usefixtures("own_registries")


@pytest.fixture(scope="module")
def data(squares):
    return mf.read_labels(squares).subset(range(12))


class Network(nn.Module):
    def __init__(self, outputs=3, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.data_config = {"image_size": 32}
        self.conv, self.linear = nn.Conv2d(3, 4, 16, 16), nn.Linear(16, outputs)

    def forward(self, images):
        return self.linear(self.conv(images).relu().view(images.shape[0], -1))


class Giving(Network):
    def __init__(self, finish, **attributes):
        super().__init__()
        self.finish = finish
        vars(self).update(attributes)

    def forward(self, images):
        return self.finish(self, super().forward(images))


def with_buffer(buffer):
    network = Network()
    network.register_buffer("kept", buffer)
    return network


def on_own_backbone(labels=3, seed=0):
    return mf.create_model("linear", labels, backbone=Network(8, seed))


class TwoLayers(mf.models.PooledHead):
    def __init__(self, channels, width, labels):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(channels, width), nn.Linear(width, labels))

    def score(self, x):
        return self.layers(x)


class Drifting(nn.Module):
    """A loss with a state, which a checkpoint must hold."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, logits, targets):
        self.calls += self.training
        return F.binary_cross_entropy_with_logits(logits + self.calls, targets)


def jitter(image):
    return image.rotate(random.uniform(0, 30) + np.random.uniform(0, 30) + 30 * torch.rand(()))


@pytest.mark.parametrize(
    ("build", "frozen", "keyword", "module"),
    [(Network, False, "model", Network), (on_own_backbone, True, "backbone", lambda: Network(8))],
    ids=["whole network", "frozen backbone"],
)
def test_a_run_of_own_parts_resumes_reloads_and_exports(
    data, tmp_path, build, frozen, keyword, module
):
    recipe = tiny_recipe(batch_size=4, freeze_backbone=frozen, lr=0.01)

    def run(name, **options):
        parts = {"model": build(), "loss": Drifting(), "transform": jitter}
        return train(data, tmp_path / name, recipe, resume=True, **parts | options)

    with pytest.raises(KeyboardInterrupt):
        run("stopped", track=stop_in_epoch_2)
    with pytest.raises(ValueError, match=r"your own loss was 'Drifting\(\)' and is now None"):
        run("stopped", loss=None)
    if frozen:
        with pytest.raises(ValueError, match="other data in the frozen backbone"):
            run("stopped", model=build(seed=1))
    resumed = run("stopped")
    assert_same_run(resumed, run("unbroken"))
    assert resumed.labels == data.names

    with pytest.raises(MissingCode, match=f"{keyword}="):
        mf.load(resumed.folder)
    with pytest.raises(ValueError, match="does not describe the module that was given"):
        mf.load(resumed.folder, model=Network(5))
    loaded = mf.load(resumed.folder, **{keyword: module()})
    torch.testing.assert_close(loaded.logits(loaded.evaluation.paths), loaded.evaluation.logits)
    assert mf.training.export(loaded, tmp_path / "model.pt2").difference < 1e-4
    assert "Drifting" in mf.report.write_report(loaded).read_text("utf-8")


def test_a_built_model_overrides_the_recipe_and_keeps_its_order_of_labels(data, tmp_path):
    names = data.names[::-1]
    model = mf.create_model("linear", names, backbone="test_resnet", pretrained=False)
    train(data, tmp_path, tiny_recipe(model="ml_gcn", epochs=1, val_fraction=0), model=model)
    run = mf.load(tmp_path)
    assert (run.recipe["model"], run.labels) == ("linear", names)
    assert torch.equal(run.evaluation.targets, data.targets.flip(1))


def test_a_registered_model_resumes_and_needs_its_registration_to_load(data, tmp_path):
    @mf.models.register
    class Mine(mf.models.Model):
        name = "mine"

        def __init__(self, spec, *, width=2):
            super().__init__(spec)
            self.backbone, (channels,) = mf.models.create_backbone(spec.backbone, spec.pretrained)
            self.head = TwoLayers(channels, width, len(spec.labels))

    recipe = tiny_recipe(model="mine", width=5, freeze_backbone=True, batch_size=4)
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "run", recipe, track=stop_in_epoch_2)
    train(data, tmp_path / "run", recipe, resume=True)
    assert_same_run(mf.load(tmp_path / "run"), train(data, tmp_path / "unbroken", recipe))
    del mf.models.registry._MODELS["mine"]
    with pytest.raises(MissingCode, match="mine"):
        mf.load(tmp_path / "run")


def test_a_registered_loss_has_options_of_its_own(data, tmp_path):
    seen = set()

    @register_loss("mine")
    def mine(logits, targets, label_counts, *, gamma=0.5, gamma_neg=7, tau=1):
        seen.add((gamma, gamma_neg, tau, tuple(label_counts.tolist())))
        return F.binary_cross_entropy_with_logits(logits, targets)

    # The default recipe sets gamma_neg, and 2.0 is also the default of the field gamma.
    recipe = tiny_recipe(loss="mine", gamma=2.0, tau=3, val_fraction=0, folds=0, epochs=1)
    run = train(data, tmp_path, recipe, features=torch.eye(12))
    assert seen == {(2.0, 7, 3, tuple(data.counts.tolist()))}
    assert Recipe(**run.recipe).loss_settings() == {"gamma": 2.0, "gamma_neg": 7, "tau": 3}

    with pytest.raises(ValueError, match="tau is both a setting of this run and an option"):
        load_recipe(model="ml_gcn", loss="mine", tau=0.1)
    both = load_recipe(model="ml_gcn", loss="mine", tau=0.1, loss_options={"tau": 5})
    assert (both.options["tau"], both.loss_settings()["tau"]) == (0.1, 5)
    with pytest.raises(ValueError, match="the loss mine has no option 'beta'"):
        Recipe(loss="mine", loss_options={"beta": 1})
    with pytest.raises(ValueError, match="already has a loss named 'bce'"):
        register_loss("bce")(mine)


def test_a_loss_that_would_learn_from_unknown_targets_is_refused(data, tmp_path):
    targets = data.targets.clone()
    targets[3, 1] = mf.UNKNOWN
    partial = mf.LabelSet.from_targets(data.paths, targets, data.names)
    with pytest.raises(ValueError, match="unknown targets"):
        train(partial, tmp_path, tiny_recipe(), features=torch.eye(12), loss=nn.BCEWithLogitsLoss())


@pytest.mark.parametrize("normalised", [False, True])
def test_scoring_normalises_as_the_transform_does(data, tmp_path, normalised):
    mean, std = ((0.5, 0.4, 0.3), (0.2, 0.25, 0.5)) if normalised else ((0, 0, 0), (1, 1, 1))
    steps = [v2.Resize((32, 32)), v2.ColorJitter(0.4, 0.4), v2.ToImage()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)]
    recipe = tiny_recipe(image_size=None, epochs=1)
    run = train(data, tmp_path, recipe, model=Network(), transform=v2.Compose(steps))
    assert run.preprocessing == mf.data.Preprocessing(32, mean, std)


def test_a_mask_of_minus_infinity_is_not_divergence(data, tmp_path):
    mask = torch.full((3, 3), -torch.inf).triu(1)
    run = train(data, tmp_path, tiny_recipe(), model=with_buffer(mask))
    assert torch.equal(run.model.head.network.kept.cpu(), mask)


@pytest.mark.parametrize("keyword", ["model", "backbone"])
def test_a_module_may_keep_a_result_of_its_forward_pass(data, tmp_path, keyword):
    def keep(network, logits):
        if network.training:
            network.penalty = logits.square().mean()
        return logits

    module = Giving(keep)
    model = module if keyword == "model" else mf.create_model("linear", 3, backbone=module)
    run = train(data, tmp_path, tiny_recipe(epochs=1), model=model)
    assert module.penalty.grad_fn is not None
    loaded = mf.load(tmp_path, **{keyword: module})
    assert torch.equal(loaded.logits(data.paths[0]), run.logits(data.paths[0]))


def test_trying_a_network_leaves_its_batch_statistics():
    norm = nn.BatchNorm1d(3)
    WholeNetwork(nn.Sequential(Network(), norm), ["a", "b", "c"]).check_image_size(32)
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()


def test_a_loss_may_write_into_its_logits(data, tmp_path):
    def with_margin(logits, targets):
        logits -= 5 * targets
        return F.binary_cross_entropy_with_logits(logits, targets)

    features, recipe = torch.eye(12), tiny_recipe(epochs=1, **HOLD_OUT)
    run = train(data, tmp_path, recipe, features=features, loss=with_margin)
    rows = [list(data.paths).index(path) for path in run.evaluation.paths]
    assert run.summary["validation_images"] == len(rows) == 2
    torch.testing.assert_close(run.evaluation.logits, run.logits(features=features[rows]))


def test_label_counts_move_with_the_loss():
    register_loss("mine")(lambda logits, targets, label_counts: label_counts)
    loss = make_loss(Recipe(loss="mine"), torch.ones(3)).to("meta")
    assert loss(torch.zeros(1, 3), torch.zeros(1, 3)).is_meta and not loss.state_dict()


def test_an_option_that_a_run_cannot_store_is_refused():
    with pytest.raises(TypeError, match="the option link of mine"):
        register_loss("mine")(lambda logits, targets, link=torch.sigmoid: None)


@pytest.mark.slow
def test_a_users_loss_file_also_works_inside_the_package(tmp_path):
    (tmp_path / "mlic_fast").mkdir()
    package = Path(mf.__file__).parent
    for entry in package.iterdir():
        if entry.name != "training":
            (tmp_path / "mlic_fast" / entry.name).symlink_to(entry)
    folder = shutil.copytree(package / "training", tmp_path / "mlic_fast" / "training")
    (folder / "losses" / "mine.py").write_text(
        "import mlic_fast as mf\nmf.training.register_loss('mine')(lambda x, y: x.mean())"
    )
    code = "import mlic_fast as mf; assert 'mine' in mf.training.list_losses()"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "vectors",
    [
        torch.eye(3, 5, dtype=torch.float64, requires_grad=True),
        torch.eye(3, 5).to_sparse(),
        np.eye(3, 5)[::-1].copy()[::-1],
    ],
)
def test_embeddings_may_be_a_tensor(data, tmp_path, vectors):
    recipe = tiny_recipe(model="ml_gcn", hidden=4, epochs=1)
    run = train(data, tmp_path, recipe, features=torch.eye(12), embeddings=vectors)
    assert torch.equal(run.model.head.wrapped.wrapped.embeddings.cpu(), torch.eye(3, 5))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"model": "ml_gcn"}, "model must be a built"),
        ({"model": Network(5)}, r"must give logits \[2, 3\], got \[2, 5\]"),
        ({"model": Giving(lambda _, x: x.squeeze())}, r"for 1 image .* got \[3\]"),
        ({"model": Giving(lambda m, x: (x, x) if m.training else x)}, "training mode.* got tuple"),
        ({"model": Giving(None, lock=threading.Lock())}, "copying it fails"),
        ({"model": Network().bfloat16()}, r"conv.weight is torch.bfloat16: call model.float"),
        ({"model": with_buffer(torch.eye(3).to_sparse())}, "only dense tensors"),
        ({"model": nn.Flatten()}, "no parameter that can be trained"),
        ({"model": lambda: on_own_backbone(["a", "b", "c"])}, "labels .* are not the data's"),
        ({"embeddings": torch.zeros(3, 2)}, "give embeddings to create_model"),
        ({"model": None, "embeddings": torch.zeros(4, 2)}, r"must be \[3, width\]"),
        ({"loss": "bce"}, r"load_recipe\(loss="),
        ({"loss": nn.BCEWithLogitsLoss}, r"give BCEWithLogitsLoss\(\)"),
        ({"loss": nn.BCEWithLogitsLoss(reduction="none")}, r"one number.*shape \[4, 3\]"),
        ({"loss": lambda logits: logits.sum()}, r"failed on \(logits, targets\)"),
        ({"loss": lambda x, y: x.detach().sum()}, "no gradient"),
        ({"loss": lambda x, y: -(y * x.log()).mean()}, "gave nan for logits"),
        ({"loss": nn.Bilinear(3, 3, 1)}, "the loss has parameters"),
        ({"transform": lambda image: torch.zeros(3, 8, 8)}, r"gave \[3, 8, 8\].*\[3, 32, 32\]"),
        ({"transform": lambda image: {"image": image}}, "must give a Pillow image or a tensor"),
    ],
)
def test_a_wrong_part_is_refused_before_training(data, tmp_path, parts, message):
    parts, notes = {"model": Network()} | parts, []
    if callable(parts["model"]) and not isinstance(parts["model"], nn.Module):
        parts["model"] = parts["model"]()
    with pytest.raises((ValueError, TypeError), match=message):
        train(data, tmp_path / "run", tiny_recipe(), note=notes.append, **parts)
    assert not any(note.startswith("Training") for note in notes) and not any(tmp_path.iterdir())
