import torch
from timm.loss import AsymmetricLossMultiLabel
from torch import Tensor

from benchmarks.cases import Setting
from benchmarks.timing import Case, with_gradients
from mlic_fast import ops


def case(setting: Setting, rows: int, labels: int) -> Case:
    logits = setting.leaf(rows, labels, scale=2)
    targets = (torch.rand(rows, labels, device=setting.device) < max(3 / labels, 0.001)).float()
    timm_loss = AsymmetricLossMultiLabel(gamma_pos=0, gamma_neg=4, clip=0.05)
    # Earlier releases of timm do not divide by the number of rows.
    one, two = (timm_loss(torch.zeros(count, 1), torch.ones(count, 1)) for count in (1, 2))
    reduction, divisor = ("sum", 1) if two > one else ("batchmean", rows)

    def plain(x: Tensor) -> Tensor:  # one exp and one log, for hard targets only
        p, positive = x.float().sigmoid(), targets > 0
        q = (p - 0.05).clamp(min=0)
        likelihood = torch.where(positive, p, 1 - q)
        return -(likelihood.log() * torch.where(positive, 1, q.square().square())).sum() / divisor

    return Case(
        "asymmetric loss",
        f"{rows:,} × {labels:,}",
        with_gradients(lambda x: ops.asymmetric_loss(x, targets, reduction=reduction), logits),
        setting.forms("PyTorch", plain, logits)
        | setting.forms("timm", lambda x: timm_loss(x.float(), targets), logits),
        floors=setting.floors(2 * logits.nbytes + targets.nbytes),
        tolerance=setting.tolerance,
    )
