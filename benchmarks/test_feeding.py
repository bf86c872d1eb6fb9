"""Whether whole jobs keep a GPU busy: from JPEG files, and with the input on the card."""

import statistics
import time

import pytest
import torch

import mlic_fast as mf
from benchmarks.test_loader import SIZES, write_photograph
from mlic_fast.data import Preprocessing
from mlic_fast.inference import devices, hardware
from mlic_fast.inference.engines.in_torch import TorchExtractor
from mlic_fast.inference.scoring import image_logits
from mlic_fast.training import load_recipe
from mlic_fast.training.batches import Batches, FeatureBatches, PixelBatches
from mlic_fast.training.feeding import workers_that_fit
from mlic_fast.training.loop import Trainer

LABELS = [f"label{index}" for index in range(80)]


@pytest.fixture(scope="module")
def job(tmp_path_factory, device, quick):
    """A function from a count to labelled photographs of 500 × 375, and the model's settings."""
    if device.type != devices.default_device().type or (device.type == "cpu" and not quick):
        pytest.skip("needs a GPU")
    folder = tmp_path_factory.mktemp("photographs")
    files = [write_photograph(folder / f"{i}.jpg", SIZES["small"], i) for i in range(16)]

    def data(count):
        count = 8 if quick else count
        paths = [folder / f"link{index}.jpg" for index in range(count)]
        for index, path in enumerate(paths):
            if not path.exists():
                path.hardlink_to(files[index % len(files)])
        targets = torch.rand(count, len(LABELS), generator=torch.manual_seed(0)) < 0.1
        return mf.LabelSet.from_targets(paths, targets, LABELS)

    return (data, "test_resnet", 32) if quick else (data, "resnet50", 224)


@pytest.fixture
def record(benchmark, results, device, quick):
    """Times the contenders in turns, after a turn to warm up, and records images a second."""
    wait = torch.get_device_module(device).synchronize

    def seconds(run):
        start = time.perf_counter()
        run()
        wait()
        return time.perf_counter() - start

    def measure(op, shape, images, runs):
        def turns():
            return [{n: seconds(runs[n]) for n in runs} for _ in range(2 if quick else 4)][1:]

        timed = benchmark.pedantic(turns, rounds=1)
        rates = {n: round(images / statistics.median(turn[n] for turn in timed)) for n in runs}
        results.add({"section": "feeding", "op": op, "shape": shape, "images_per_second": rates})

    return measure


class OnTheCard(Batches):
    def __init__(self, data, images):
        self.data, self.images = data, images

    def inputs(self, draw):
        return (self.images[: len(draw.rows)],)


def make_model(name, data, backbone, device, **options):
    counts = mf.ops.cooccurrence(data.targets)
    model = mf.create_model(
        name, LABELS, backbone=backbone, pretrained=False, cooccurrence=counts, **options
    )
    hardware.place(model, device)
    return model


def epoch(model, batches, recipe, workers=0, **options):
    trainer = Trainer(model, batches, recipe, workers, **options)

    def run():
        steps = len(list(trainer.remaining_steps()))
        trainer.end_epoch()
        assert steps == 1 or trainer.captured is None or trainer.captured.recordings

    return run


def noise(count, size, device):
    return torch.randn(count, size, size, 3, device=device).permute(0, 3, 1, 2)


@pytest.mark.parametrize("batch", [16, 64])
def test_fine_tuning(job, record, device, quick, batch):
    if quick and batch != 16:
        pytest.skip("a quick run takes one size of batch")
    make_data, backbone, size = job
    data, workers = make_data(96 * batch), hardware.default_workers(device)
    workers = workers_that_fit(workers, 2 * batch * 3 * size**2)  # two of the runs have loaders
    recipe = load_recipe(
        model="linear", freeze_backbone=False, batch_size=batch, schedule="constant"
    )
    files = PixelBatches(data, Preprocessing(size), recipe.augment)

    def run(batches, workers, **options):
        model = make_model("linear", data, backbone, device)
        return epoch(model, batches, recipe, workers, **options)

    runs = {
        "from files": run(files, workers),
        "from files, no graphs": run(files, workers, cuda_graphs=False),
        "on the card": run(OnTheCard(data, noise(batch, size, device)), 0),
    }
    record("fine-tuning", f"{backbone}, batch {batch}, {workers} workers", len(data), runs)


def test_frozen_head(job, record, device):
    make_data, backbone, size = job
    data = make_data(4096)
    recipe = load_recipe(freeze_backbone=True, schedule="constant")

    def run(where, **options):
        model = make_model(recipe.model, data, backbone, device, **recipe.options)
        row = model.frozen_features(noise(2, size, device)).shape[1:]
        batches = FeatureBatches(data, torch.rand(len(data), *row, device=where))
        return epoch(model, batches, recipe, **options)

    runs = {"on the card": run(device), "from the host, no graphs": run("cpu", cuda_graphs=False)}
    record("frozen training", f"{recipe.model}, batch {recipe.batch_size}", len(data), runs)


@pytest.mark.parametrize("half", [False, True])
def test_scoring(job, record, device, half):
    make_data, backbone, size = job
    data, autocast = make_data(2048), hardware.half_precision(device) if half else None
    model = make_model("linear", data, backbone, device)
    extractor = TorchExtractor(
        model=model, head=model.head, preprocessing=Preprocessing(size), autocast=autocast
    )
    function, images = model.head.fold(), noise(min(len(data), 32), size, device)
    starts = range(0, len(data), len(images))

    runs = {
        "from files": lambda: image_logits(extractor, data.paths, len(data.names)),
        "on the card": lambda: [extractor.apply(function, images) for _ in starts],
    }
    record("scoring", f"{backbone}, {'half precision' if half else 'float32'}", len(data), runs)
