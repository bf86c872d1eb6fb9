"""The machine's copy bandwidth and matrix throughput."""

import torch

from benchmarks.timing import Case


def test_copy(race, device, quick):
    source = torch.rand(2**10 if quick else 2**26 if device.type == "cpu" else 2**28, device=device)
    target = torch.ones_like(source)
    case = Case("copy", f"{source.nbytes:,} bytes", lambda: [target.copy_(source)[:1]], {})
    race("floor", case, bytes=2 * source.nbytes)


def test_product(race, device, quick):
    side = 16 if quick else 2048
    matrix = torch.rand(side, side, device=device)
    case = Case("product", f"{side:,}³, float32", lambda: [matrix @ matrix], {})
    race("floor", case, flop=2 * side**3)
