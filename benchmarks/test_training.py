"""Full training of a ResNet-50 from JPEG files: our trainer beside two ordinary loops."""

import copy

import numpy as np
import pytest
import timm.data
import timm.optim
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

import mlic_fast as mf
from benchmarks.timing import Case
from mlic_fast.data import Preprocessing
from mlic_fast.inference import devices, hardware
from mlic_fast.training import load_recipe
from mlic_fast.training.batches import PixelBatches
from mlic_fast.training.loop import Trainer

LABELS = 20
RATE = 1e-4


def write_photographs(folder, count):
    """640 × 480 JPEGs of smooth colour and grain, about as large on disk as COCO's."""
    random = np.random.default_rng(0)
    rows = ["image," + ",".join(f"label{index}" for index in range(LABELS))]
    for index in range(count):
        coarse = Image.fromarray(random.integers(0, 200, (6, 8, 3), dtype=np.uint8))
        grain = random.integers(0, 24, (480, 640, 3), dtype=np.uint8)
        Image.fromarray(coarse.resize((640, 480)) + grain).save(folder / f"{index}.jpg", quality=90)
        rows.append(f"{index}.jpg," + ",".join(map(str, random.integers(2, size=LABELS))))
    (folder / "labels.csv").write_text("\n".join(rows))
    return mf.read_labels(folder / "labels.csv")


def answer(model, loss):
    """The first batch norm's mean shows that the same pixels went in."""
    return [torch.as_tensor(loss).cpu(), model.backbone.bn1.running_mean.cpu().clone()]


def our_epoch(model, data, size, batch_size, device):
    settings = {"loss": "bce", "augment": "flip", "schedule": "constant", "warmup": 0.0}
    settings["freeze_backbone"] = False
    recipe = load_recipe(batch_size=batch_size, lr=RATE, backbone_lr_scale=1.0, **settings)
    hardware.place(model, device)
    batches = PixelBatches(data, Preprocessing(size), recipe.augment)
    trainer = Trainer(model, batches, recipe, hardware.default_workers(device))

    def run():
        for _ in trainer.remaining_steps():
            pass
        return answer(model, trainer.end_epoch()["loss"])

    return run


class Files(torch.utils.data.Dataset):
    def __init__(self, data, size):
        self.paths, self.targets = list(data.paths), data.targets.float()
        self.transform = transforms.Compose(
            [
                transforms.Resize((size, size), transforms.InterpolationMode.BICUBIC),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(
                    timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
                ),
            ]
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return self.transform(image.convert("RGB")), self.targets[index]


def ordinary_epoch(model, data, size, batch_size, device, *, tuned):
    """``tuned`` is timm's usual ``--amp --channels-last``, with its optimiser factory."""
    layout = torch.channels_last if tuned else torch.contiguous_format
    half = hardware.half_precision(device) if tuned else None
    model.to(device, memory_format=layout).train()
    if tuned:
        optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=RATE, weight_decay=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), RATE)
    workers = hardware.default_workers(device)
    loader = DataLoader(
        Files(data, size), batch_size, True, num_workers=workers, persistent_workers=workers > 0
    )

    def run():
        total = 0.0
        for images, targets in loader:
            with torch.autocast(device.type, half, enabled=half is not None):
                logits = model(images.to(device, memory_format=layout))
                loss = F.binary_cross_entropy_with_logits(logits, targets.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.detach()
        return answer(model, total / len(loader))

    return run


@pytest.mark.parametrize("peer", ["plain float32 loop", "timm's settings"])
def test_training(race, device, quick, tmp_path, peer):
    if device.type != devices.default_device().type:
        pytest.skip("the trainer takes the GPU when there is one")
    backbone, size, batch_size = ("test_resnet", 64, 8) if quick else ("resnet50", 224, 32)
    data = write_photographs(tmp_path, batch_size * (1 if device.type == "cpu" else 32))
    model = mf.create_model("linear", data.names, backbone=backbone, pretrained=False)
    task = data, size, batch_size, device
    theirs = ordinary_epoch(copy.deepcopy(model), *task, tuned=peer == "timm's settings")
    shape = f"{backbone}, {len(data)} images at {size} px"
    ours = our_epoch(model, *task)
    case = Case("train", shape, ours, {peer: theirs}, tolerance=0.05, repeatable=False)
    race("training", case, images=len(data))
