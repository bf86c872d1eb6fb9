"""The sizes from which a GPU call leaves the ``cuda`` back end for a faster route.

A route is a back end, or a path: another way to compute the op, over torch's matrix products.
``python -m benchmarks.thresholds`` writes ``thresholds.toml`` from a card's timings.

A rule holds when a call reaches both its ``work`` and its ``shape``.

- ``graph_attention``: the work is edges × heads × features × batch. The shape is the share of node
  pairs that are edges, or 0 if the scores of the route ``dense`` would pass 512 MiB.
- ``interaction_linear``: the work is multiply-adds. The shape is the outputs, or 0 if the route
  ``expanded`` would hold over 256 MiB.
- ``peak_scores``: the work is the forward pass's multiply-adds, and the shape is the labels.
- ``aggregate``: the work is edges × features × batch. For the other ops it is the input's elements.
"""

import tomllib
from pathlib import Path
from typing import NamedTuple

import torch

DENSE, EXPANDED = "dense", "expanded"
FILE = Path(__file__).with_suffix(".toml")


class Rule(NamedTuple):
    """A call takes ``route`` if its work and its shape are both at least these."""

    route: str
    work: float
    shape: float = 0


def read_rules(text: str) -> dict[str, dict[torch.dtype, list[Rule]]]:
    """Each op's rules by dtype. The first rule that holds decides."""
    return {
        op: {
            getattr(torch, dtype): [Rule(route, **least) for route, least in routes.items()]
            for dtype, routes in by_dtype.items()
        }
        for op, by_dtype in tomllib.loads(text).items()
    }


RULES = read_rules(FILE.read_text("utf-8"))
