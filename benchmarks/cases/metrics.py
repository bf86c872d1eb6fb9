import torch
from torchmetrics.functional.classification import multilabel_average_precision

from benchmarks.cases import Setting
from benchmarks.timing import Case
from mlic_fast import metrics


def case(setting: Setting, images: int, labels: int) -> Case:
    targets = (torch.rand(images, labels) < 3 / labels).to(setting.device, torch.int64)
    scores = (torch.randn(images, labels, device=setting.device) + 3 * targets - 2).sigmoid()

    def peer() -> torch.Tensor:
        return multilabel_average_precision(scores, targets, labels, "none", validate_args=False)

    return Case(
        "mAP",
        f"{images:,} × {labels:,}",
        lambda: metrics.average_precision(scores, targets),
        {"torchmetrics": peer},
        answer=lambda precision: [precision.cpu()],
    )
