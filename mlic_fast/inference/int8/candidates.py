"""int8 versions of a backbone, from the fastest to the most faithful."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from mlic_fast._progress import Track
from mlic_fast.data import Preprocessing
from mlic_fast.inference.engines.converted import INPUT, Converted, open_session
from mlic_fast.inference.int8.calibration import Calibration
from mlic_fast.inference.int8.layers import Layout
from mlic_fast.inference.int8.rewriting import rewrite
from mlic_fast.inference.pictures import Picture, network_input

CALIBRATION_IMAGES = 32
"""Twice as many made ResNet-50's features no more faithful."""

_LEAST_SHARE = 0.5  # of the multiply-adds: with fewer in int8, too little speed is gained
_PROBE_IMAGES = 4


def graph_inputs(images: Sequence[Picture], steps: Preprocessing) -> list[np.ndarray]:
    return [network_input(image, steps) for image in images]


def candidates(exact: Converted, inputs: Sequence[np.ndarray], track: Track) -> Iterator[Converted]:
    """First with every layer in int8, then with more and more of the sensitive ones in float32."""
    layout = Layout(exact.graph)
    shares = {name: x.multiply_adds / layout.multiply_adds for name, x in layout.layers.items()}
    if not shares:
        raise ValueError("the backbone has no convolution or matrix product that can run in int8")
    calibration = Calibration(layout, track(inputs, "Calibrating", len(inputs)))

    def candidate(names: Sequence[str]) -> Converted:
        report = {
            "calibration_images": len(inputs),
            "int8_layers": len(names),
            "float_layers": len(shares) - len(names),
            "int8_share": sum(shares[name] for name in names),
        }
        facts = dataclasses.replace(exact.facts, int8=report)
        return Converted(rewrite(layout, calibration, names), facts)

    yield candidate(list(shares))

    probes, harm = inputs[:_PROBE_IMAGES], {}
    expected = features(exact.graph, probes)
    for name in track(shares, "Finding the sensitive layers", len(shares)):
        error = relative_error(features(rewrite(layout, calibration, [name]), probes), expected)
        # Float32 costs a layer its own work, and conversions that are about an average layer's.
        harm[name] = error**2 / (shares[name] + 1 / len(shares))
    order, kept = sorted(harm, key=lambda name: -harm[name]), 2
    while sum(shares[name] for name in order[kept:]) >= _LEAST_SHARE:
        yield candidate(order[kept:])
        kept *= 2


def features(graph: bytes, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each of the graph's maps, for all the inputs."""
    session = open_session(graph, torch.get_num_threads())
    maps = (session.run(None, {INPUT: image}) for image in inputs)
    return [np.concatenate(stage) for stage in zip(*maps, strict=True)]


def relative_error(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The length of the difference as a share of the features' own, in the map where it is most."""
    return max(
        float(np.linalg.norm(ours - exact)) / max(float(np.linalg.norm(exact)), 1e-30)
        for ours, exact in zip(found, expected, strict=True)
    )
