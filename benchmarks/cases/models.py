"""Models and their heads beside their plain twins."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mlic_fast as mf
from benchmarks.cases import Setting
from benchmarks.cases.reweight_adjacency import make_counts
from benchmarks.timing import Case, Run


def make_pair(setting: Setting, name: str, labels: int, **options: object) -> tuple:
    counts = make_counts(labels)
    model = mf.create_model(name, labels, pretrained=False, cooccurrence=counts, **options)
    model = model.to(setting.device).eval()  # no dropout, so that the answers can be compared
    return model, mf.reference.twin(model)


def training_steps(ours: nn.Module, twin: nn.Module, x: object, targets: Tensor) -> tuple[Run, Run]:
    """Forward, cross-entropy and backward. Each returns the logits and the loss."""

    def fused(logits: Tensor, targets: Tensor) -> Tensor:
        return mf.ops.asymmetric_loss(logits, targets, gamma_neg=0, clip=0, reduction="mean")

    def step(module: nn.Module, criterion) -> Run:
        learned = [p for p in module.parameters() if p.requires_grad]
        learned += [t for t in (x if isinstance(x, list) else [x]) if t.requires_grad]

        def run() -> list[Tensor]:
            logits = module(x)
            loss = criterion(logits, targets)
            torch.autograd.grad(loss, learned)
            return [logits, loss]

        return run

    return step(ours, fused), step(twin, F.binary_cross_entropy_with_logits)


def _targets(setting: Setting, batch: int, labels: int) -> Tensor:
    return (torch.rand(batch, labels) < 3 / labels).to(setting.device, torch.float32)


def head_case(
    setting: Setting, name: str, labels: int, batch: int, size: int, **options: object
) -> Case:
    """The head and the loss, on the backbone's output for images of this size."""
    model, twin = make_pair(setting, name, labels, **options)
    with torch.no_grad():
        maps = model.forward_features(torch.randn(1, 3, size, size, device=setting.device))

    def like(one: Tensor) -> Tensor:
        pooled = isinstance(model.head, mf.models.PooledHead)  # pooling is the same on both sides
        return setting.leaf(batch, one.shape[1], *((1, 1) if pooled else one.shape[2:]))

    features = [like(one) for one in maps] if isinstance(maps, list | tuple) else like(maps)
    ours, plain = training_steps(model.head, twin.head, features, _targets(setting, batch, labels))
    return Case(f"{name} head and loss", f"{labels:,} labels, batch {batch}", ours, {"twin": plain})


def model_case(
    setting: Setting, name: str, train: bool, batch: int, size: int, **options: object
) -> Case:
    model, twin = make_pair(setting, name, 80, **options)
    images = torch.randn(batch, 3, size, size, device=setting.device)
    shape = f"{options.get('backbone', 'own network')}, batch {batch} at {size} px, 80 labels"
    if train:
        ours, plain = training_steps(model, twin, images, _targets(setting, batch, 80))
        return Case(f"{name} training step", shape, ours, {"twin": plain})
    folded = model.for_inference()
    ours, plain = (torch.no_grad()(lambda m=m: [m(images)]) for m in (folded, twin))
    return Case(f"{name} inference", shape, ours, {"twin": plain})
