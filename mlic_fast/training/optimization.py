"""A recipe's optimiser and schedule."""

import math
from collections.abc import Callable
from itertools import chain

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

from mlic_fast.training.recipe import Recipe


def make_optimizer(recipe: Recipe, model: nn.Module, backbone: nn.Module) -> torch.optim.Optimizer:
    """An optimiser over the trainable parameters, whose first group runs at ``recipe.lr``."""
    in_backbone = set(backbone.parameters())
    grouped: dict[tuple[bool, bool, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            # It is usual for AdamW not to decay biases and norms. The papers' SGD and Adam do.
            spared = recipe.optimizer == "adamw" and parameter.ndim <= 1
            scaled = recipe.bias_lr_scale != 1 and parameter.ndim <= 1
            grouped.setdefault((parameter in in_backbone, spared, scaled), []).append(parameter)
    groups = [
        {
            "params": parameters,
            "lr": recipe.lr
            * (recipe.backbone_lr_scale if slow else 1.0)
            * (recipe.bias_lr_scale if scaled else 1.0),
            "weight_decay": 0.0 if spared else recipe.weight_decay,
        }
        for (slow, spared, scaled), parameters in sorted(grouped.items())
    ]
    fused = next(model.parameters()).device.type in ("cpu", "cuda")
    if recipe.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, momentum=recipe.momentum, fused=fused)
        if recipe.momentum:
            # Fused SGD leaves its momentum uninitialised if the loss scaler skips the first step.
            for parameter in chain(*grouped.values()):
                sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    kind = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, betas=(float(recipe.momentum), 0.999), fused=fused)


def make_schedule(
    recipe: Recipe, optimizer: torch.optim.Optimizer, steps_per_epoch: int
) -> LRScheduler:
    """The rate over the whole run, to be advanced once per optimiser step."""
    total = recipe.epochs * steps_per_epoch
    warmup = int(recipe.warmup * total)
    if recipe.schedule == "one_cycle":
        rates = [group["lr"] for group in optimizer.param_groups]
        # OneCycleLR divides by the length of each phase, so a very short run is given room.
        rise = max(warmup, 2)
        total = max(total, rise + 1)
        return OneCycleLR(optimizer, rates, total, pct_start=rise / total, cycle_momentum=False)

    shapes: dict[str, Callable[[int], float]] = {
        "constant": lambda step: 1.0,
        "cosine": lambda step: (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2,
        "step": lambda step: recipe.step_factor ** (step // steps_per_epoch // recipe.step_epochs),
        "time_decay": lambda step: 1 / (1 + recipe.lr / recipe.epochs * step),
    }
    shape = shapes[recipe.schedule]
    return LambdaLR(optimizer, lambda step: (step + 1) / warmup if step < warmup else shape(step))
