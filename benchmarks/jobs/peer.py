"""The peer: what a careful user would write with timm alone. It does not import mlic_fast.

A list is a JSON file of [path, targets] pairs. Every job ends by saving a file.
"""

import argparse
import itertools
import json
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


def network(given: Any) -> Any:
    size = {"img_size": SIZE} if "vit" in given.backbone else {}
    model = timm.create_model(given.backbone, pretrained=True, num_classes=0, **size)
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
    jobs = {job.__name__: job for job in (predict, fit, fastest)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("backbone")
    parser.add_argument("list", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--head", type=Path)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--workers", type=int, default=0)
    for flag in ("--float32", "--draft"):
        parser.add_argument(flag, action="store_true")
    given = parser.parse_args()
    torch.manual_seed(0)
    torch.save(jobs[given.job](given, json.loads(given.list.read_bytes())), given.out)


if __name__ == "__main__":
    main()
