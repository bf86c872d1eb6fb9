"""Label co-occurrence counts, and ML-GCN's graph from them with no dense intermediate."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlic_fast import reference
from mlic_fast._sparse import checked_csr, counting_device, gram
from mlic_fast.graph import Graph
from mlic_fast.kernels import BACKENDS, REFERENCE, choose
from mlic_fast.kernels.contracts import COUNT_DTYPES, NotCanonical, Reweight
from mlic_fast.ops._operator import check_call, is_direct
from mlic_fast.reference.reweight_adjacency import (
    SCHEMES,
    check_arguments,
    check_hard,
    check_targets,
)

_library = torch.library.Library("mlic_fast", "FRAGMENT")


def cooccurrence(targets: Tensor) -> Tensor:
    """How often each pair of labels occurs together.

    Args:
        targets: [N, C], dense or sparse, of 0, 1 and ``UNKNOWN``, which counts as 0.

    Returns:
        [C, C] sparse CSR int64, with each label's own count on the diagonal. It is on the device
        of ``targets`` if that is a CUDA one, and otherwise on the CPU.
    """
    check_targets(targets)
    ptr, index, values = (part.cpu() for part in _csr_parts("targets", targets))
    check_hard(values)
    present = values == 1
    image = torch.repeat_interleave(ptr.diff())[present]
    counts = gram(image, index[present], targets.shape[0], targets.shape[1])
    return counts.to(counting_device(targets))


def reweight_adjacency(
    counts: Tensor, *, tau: float = 0.4, p: float = 0.2, scheme: str = "reweighted"
) -> Graph:
    """ML-GCN's normalised label graph. It is a constant, and building it may wait for the device.

    Args:
        counts: [C, C], dense or sparse, as :func:`cooccurrence` gives.
        tau: label i is linked to j when j is in at least this share of the images that have i.
        p: the weight that a label's neighbours share; the label keeps ``1 - p``.
        scheme: ``reweighted`` as ML-GCN's released code, ``paper`` as its paper prints it, or
            ``binary`` as its ablation.
    """
    check_arguments(counts, tau, p, scheme)
    backend = choose("reweight_adjacency", counts, counts.shape[0], constant=True)
    if backend == REFERENCE or torch.compiler.is_compiling():
        return reference.reweight_adjacency(counts, tau=tau, p=p, scheme=scheme)
    if not is_direct((counts := counts.contiguous(),) if counts.layout == torch.strided else ()):
        parts = torch.ops.mlic_fast.reweight_adjacency(counts, tau, p, scheme, backend)
        return Graph._from_tensors(parts)
    return _reweight(counts, tau, p, scheme, backend)


def _reweight(counts: Tensor, tau: float, p: float, scheme: str, backend: str) -> Graph:
    labels, layout = counts.shape[0], counts.layout

    def launch(ptr: Tensor | None, index: Tensor | None, values: Tensor) -> Graph:
        if values.dtype not in COUNT_DTYPES:
            values = values.float()  # exact for every dtype that is left
        options = float(tau), float(p), SCHEMES.index(scheme)
        call = Reweight(values.contiguous(), ptr, index, labels, values.numel(), *options)
        return BACKENDS[backend].reweight(call, values.device)

    if layout == torch.strided:
        return launch(None, None, counts)
    if layout == torch.sparse_csr:
        ptr, index, values = _arrays(counts)
        if ptr.shape == (labels + 1,) and index.shape == values.shape == (index.numel(),):
            try:
                return launch(ptr, index, values)
            except NotCanonical:
                pass
    return launch(*(part.to(counts.device) for part in _csr_parts("counts", counts)))


def _csr_parts(name: str, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Row pointers, strictly ascending columns and values. Torch validates none by default."""
    if matrix.layout == torch.strided:
        row, index = matrix.nonzero(as_tuple=True)
        ptr = torch.searchsorted(row.contiguous(), torch.arange(len(matrix) + 1, device=row.device))
        return ptr, index.contiguous(), matrix[row, index]
    return _arrays(checked_csr(name, matrix))


def _arrays(csr: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ptr, index = csr.crow_indices(), csr.col_indices()
    if not ptr.dtype == index.dtype == torch.int64:
        ptr, index = ptr.long(), index.long()
    return ptr.contiguous(), index.contiguous(), csr.values()


def _checked(counts: Tensor, tau: float, p: float, scheme: str, backend: str) -> list[Tensor]:
    check_arguments(counts, tau, p, scheme)
    check_call((counts, backend))
    return _reweight(counts, tau, p, scheme, backend)._tensors()


def _fake(counts: Tensor, *_: object) -> list[Tensor]:
    context, empty = torch.library.get_ctx(), partial(torch.empty, device=counts.device)
    edges = context.new_dynamic_size()
    shapes: list[tuple[Any, ...]] = []
    for _side in ("rows", "columns"):
        shapes += [(counts.shape[0] + 1,), (edges,), (edges,), (context.new_dynamic_size(), 2)]
    return [
        empty((2, edges), dtype=torch.int64),
        empty(edges, dtype=torch.float32),
        *(empty(shape, dtype=torch.int64) for shape in shapes),
    ]


# It returns the graph's tensors: edge_index, weight, then the rows and the columns.
_library.define(
    "reweight_adjacency(Tensor counts, float tau, float p, str scheme, str backend) -> Tensor[]"
)
_library.impl("reweight_adjacency", _checked, "CompositeExplicitAutograd")
torch.library.register_fake("mlic_fast::reweight_adjacency", _fake, lib=_library)
