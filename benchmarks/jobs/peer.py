"""The peer: what a careful user would write with timm alone. It does not import mlic_fast.

A list is a JSON file of [path, targets] pairs. Every job ends by saving a file.
"""

import argparse
import itertools
import json
import math
import time
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

SIZE = 224


class Files(Dataset):
    def __init__(self, rows: list[Any], transform: Any, draft: bool) -> None:
        self.rows, self.transform, self.draft = rows, transform, draft

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        path, targets = self.rows[index]
        with Image.open(path) as image:
            if self.draft:
                image.draft(None, (SIZE * 3 // 2,) * 2)
            return self.transform(image.convert("RGB")), torch.tensor(targets).float()


def network(given: Any, classes: int = 0) -> Any:
    size = {"img_size": SIZE} if "vit" in given.backbone else {}
    model = timm.create_model(given.backbone, pretrained=True, num_classes=classes, **size)
    return model.to(memory_format=torch.channels_last).eval()


def half(given: Any) -> torch.autocast:
    native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast("cpu", torch.bfloat16, enabled=native and not given.float32)


def over_images(given: Any, model: Any, function: Any, rows: list[Any]) -> Tensor:
    config = timm.data.resolve_model_data_config(model)
    steps = [
        transforms.Resize((SIZE, SIZE), transforms.InterpolationMode(config["interpolation"])),
        transforms.ToTensor(),
        transforms.Normalize(config["mean"], config["std"]),
    ]
    files = Files(rows, transforms.Compose(steps), given.draft)
    loader = DataLoader(files, given.batch_size, num_workers=given.workers)
    with torch.inference_mode(), half(given):
        parts = [function(x.to(memory_format=torch.channels_last)).float() for x, _ in loader]
    return torch.cat(parts)


def patches(model: Any, images: Tensor) -> Tensor:
    out = model.forward_features(images)
    return out[:, model.num_prefix_tokens :] if out.ndim == 3 else out.flatten(2).mT


def predict(given: Any, rows: list[Any]) -> Tensor:
    """With the head of one of our runs, so that both sides compute the same scores."""
    model, (weight, bias, share) = network(given), torch.load(given.head)

    def logits(images: Tensor) -> Tensor:
        scores = F.linear(patches(model, images), weight, bias)
        return torch.lerp(scores.mean(1), scores.amax(1), share)

    return over_images(given, model, logits, rows)


def fit(given: Any, rows: list[Any]) -> dict[str, Tensor]:
    """Extract pooled features, and fit a logistic regression to them."""
    model, targets = network(given), torch.tensor([row[1] for row in rows]).float()
    features = over_images(given, model, model, rows).clone()
    head = nn.Linear(features.shape[1], targets.shape[1])
    optimizer = torch.optim.AdamW(head.parameters(), 1e-3)
    for _ in range(10):
        for batch in torch.randperm(len(rows)).split(32):
            optimizer.zero_grad()
            loss(head(features[batch]), targets[batch]).backward()
            optimizer.step()
    return head.state_dict()


def fine_tune(given: Any, rows: list[Any]) -> dict[str, Any]:
    """timm's training transform and AdamW, with a warm-up and a cosine that last ``seconds``."""
    model = network(given, len(rows[0][1])).train()
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, SIZE, SIZE)}
    files = Files(rows, timm.data.create_transform(**config, is_training=True), draft=False)
    loader = DataLoader(files, 16, shuffle=True, num_workers=given.workers, drop_last=True)
    head = list(model.get_classifier().parameters())
    rest = [p for p in model.parameters() if all(p is not other for other in head)]
    rates = 1e-3, 1e-5
    optimizer = torch.optim.AdamW([{"params": head}, {"params": rest}], weight_decay=0.05)
    started, seen = time.monotonic(), 0
    for images, targets in itertools.chain.from_iterable(itertools.repeat(loader)):
        if (done := (time.monotonic() - started) / given.seconds) >= 1:
            break
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * min(done / 0.05, (1 + math.cos(math.pi * done)) / 2)
        with half(given):
            logits = model(images.to(memory_format=torch.channels_last))
        optimizer.zero_grad()
        loss(logits.float(), targets).backward()
        optimizer.step()
        seen += len(images)
    return {"state": model.state_dict(), "seen": seen}


def predict_tuned(given: Any, rows: list[Any]) -> Tensor:
    model = network(given, len(rows[0][1]))
    model.load_state_dict(torch.load(given.head)["state"])
    return over_images(given, model, model, rows)


def fastest(given: Any, rows: list[Any]) -> tuple[int, int]:
    """The batch size and the number of workers with which the peer is quickest here."""
    model, seconds = network(given), {}
    for given.batch_size, given.workers in [(4, 0), *itertools.product((4, 8, 32), (0, 2))]:
        started = time.perf_counter()
        over_images(given, model, model, rows)
        seconds[given.batch_size, given.workers] = time.perf_counter() - started
    return min(seconds, key=seconds.__getitem__)


def loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets.clamp(min=0), (targets >= 0).float())


def main() -> None:
    jobs = {job.__name__: job for job in (predict, fit, fine_tune, predict_tuned, fastest)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("backbone")
    parser.add_argument("list", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--head", type=Path)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60)
    for flag in ("--float32", "--draft"):
        parser.add_argument(flag, action="store_true")
    given = parser.parse_args()
    torch.manual_seed(0)
    torch.save(jobs[given.job](given, json.loads(given.list.read_bytes())), given.out)


if __name__ == "__main__":
    main()
