"""The label graph, cut down to what a reader can follow and laid out on a circle."""

from dataclasses import dataclass

import numpy as np
import torch

from mlic_fast.graph import Graph
from mlic_fast.metrics.matrices import Rows, blocks

MAX_LABELS = 60
MAX_LINKS = 100
RADIUS = 200


@dataclass
class Ring:
    """What to draw, around the origin."""

    nodes: list[tuple[int, float]]
    """(label, angle in degrees clockwise from the right)"""
    links: list[tuple[int, int, float, str]]
    """(source, target, weight, SVG path), the strongest last"""
    total_links: int


def of_model(graph: Graph, positives: np.ndarray) -> Ring:
    """The edges of a model's graph, self-loops aside. ``positives`` [C] ranks the labels."""
    sources, targets = graph.edge_index.cpu().numpy()
    return _ring(sources, targets, graph.weight.cpu().numpy(), positives)


def of_targets(targets: Rows, positives: np.ndarray) -> Ring:
    """For a model with no graph: i → j where j is in at least a fifth of i's images, and two."""
    common = np.argsort(-positives, kind="stable")[: 4 * MAX_LABELS]
    together = np.zeros((len(common), len(common)))
    for _, block in blocks(targets):
        present = (block[:, torch.from_numpy(common)] == 1).float()
        together += (present.T @ present).numpy()
    shares = together / together.diagonal().clip(min=1)[:, None]
    rows, columns = np.nonzero((together >= 2) & (shares >= 0.2))
    return _ring(common[rows], common[columns], shares[rows, columns], positives)


def _ring(
    sources: np.ndarray, targets: np.ndarray, weights: np.ndarray, positives: np.ndarray
) -> Ring:
    between = sources != targets
    ends, weights = np.stack([sources, targets], 1)[between], weights[between]
    total = len(ends)
    if len(positives) > MAX_LABELS:
        # The strongest links of a large graph join labels that were seen once. Choose by the
        # rarer end instead, which also keeps each chosen label's partner in the picture.
        met = ends[np.lexsort((-weights, -positives[ends].min(1)))].ravel()
        first_seen = np.sort(np.unique(met, return_index=True)[1])
        inside = np.isin(ends, met[first_seen[:MAX_LABELS]]).all(1)
        ends, weights = ends[inside], weights[inside]
    ranked = np.argsort(-weights, kind="stable")
    # Each label keeps its strongest link: normalising makes all those of a hub weak.
    firsts = np.unique(ends[ranked], return_index=True)[1] // 2
    spare = ~np.isin(np.arange(len(ranked)), firsts)
    kept = ranked[np.sort(spare.argsort(kind="stable")[:MAX_LINKS])][::-1]
    ends, weights = ends[kept], weights[kept]
    if not len(ends):
        return Ring([], [], total)
    labels = np.arange(len(positives)) if len(positives) <= MAX_LABELS else np.unique(ends)
    order = labels[_neighbours_together(labels.searchsorted(ends), weights, len(labels))]
    nodes = {int(label): 360 * place / len(order) - 90 for place, label in enumerate(order)}
    links = [
        (source, target, weight, _arc(nodes[source], nodes[target]))
        for (source, target), weight in zip(ends.tolist(), weights.tolist(), strict=True)
    ]
    return Ring(list(nodes.items()), links, total)


def _neighbours_together(ends: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """An order of ``count`` nodes in which strongly linked ones are close."""
    from scipy.cluster import hierarchy

    strength = np.zeros((count, count))
    strength[ends[:, 0], ends[:, 1]] = weights
    strength = (strength + strength.T)[np.triu_indices(count, 1)]
    tree = hierarchy.linkage(strength.max() - strength, "average", optimal_ordering=True)
    return hierarchy.leaves_list(tree)


def _arc(start: float, end: float) -> str:
    """A curve between two angles, which dips further toward the centre the longer it is."""
    a, b = np.exp(1j * np.radians([start, end])) * (RADIUS - 7)
    bend = (a + b) / 2 * (0.8 - 0.3 * abs(a - b) / RADIUS)
    return f"M{a.real:.0f} {a.imag:.0f}Q{bend.real:.0f} {bend.imag:.0f} {b.real:.0f} {b.imag:.0f}"
