import torch
from torch import Tensor

from benchmarks.cases import Setting
from benchmarks.timing import Case
from mlic_fast import Graph, ops
from mlic_fast._sparse import make_csr

PER_IMAGE = 8


def make_counts(labels: int) -> Tensor:
    """Sparse counts from 20 images a label, with labels drawn by Zipf's law."""
    images = 20 * labels
    drawn = torch.multinomial(1 / torch.arange(1, labels + 1.0), images * PER_IMAGE, True)
    keys = (torch.arange(images).repeat_interleave(PER_IMAGE) * labels + drawn).unique()
    ptr = torch.searchsorted(keys, torch.arange(images + 1) * labels)
    return ops.cooccurrence(make_csr(ptr, keys % labels, torch.ones(len(keys)), (images, labels)))


def broadcast(counts: Tensor) -> Tensor:
    """In place on one [C, C] temporary. It returns a dense matrix, and builds no Graph."""
    matrix = (counts / counts.diagonal().clamp(min=1)[:, None]).ge_(0.4)
    matrix.diagonal().zero_()
    matrix *= 0.2 / matrix.sum(0).clamp(min=1)
    matrix.diagonal().fill_(0.8)
    scale = matrix.sum(1).rsqrt()
    return matrix.mul_(scale).mul_(scale[:, None]).T


def case(setting: Setting, labels: int, sparse: bool = False) -> Case:
    counts = make_counts(labels).to(setting.device)
    dense = counts.to_dense().float()
    given = counts if sparse else dense
    peers = {"in-place broadcasting": lambda: broadcast(dense)}
    if setting.compiler:
        compiled = setting.compile(broadcast)
        peers["broadcasting, compiled"] = lambda: compiled(dense)
    return Case(
        "reweighting",
        f"{labels:,} labels, {'sparse' if sparse else 'dense'} counts",
        lambda: ops.reweight_adjacency(given),
        peers,
        answer=lambda result: [result.to_dense() if isinstance(result, Graph) else result],
        floors=setting.floors(2 * counts.values().nbytes if sparse else dense.nbytes),
    )
