"""Calls of the public ops that between them reach every compiled form of every kernel.

Sizes of 1, sizes divisible by 16 and addresses off a 16-byte boundary are here because Triton
specialises on them unless it is told not to. Nothing reads the results.
"""

import itertools
from contextlib import contextmanager

import torch

import mlic_fast as mf
from mlic_fast.graph import SEGMENT
from mlic_fast.kernels.contracts import COUNT_DTYPES, TARGET_DTYPES

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def zeros(*shape, dtype=torch.float32, offset=0, grad=True):
    flat = torch.zeros(torch.Size(shape).numel() + offset, dtype=dtype)
    return flat[offset:].view(shape).requires_grad_(grad)


def differentiate(out):
    out.backward(torch.ones_like(out))


@contextmanager
def fp32_precision(precision):
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = precision
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def hub_graph(nodes):
    """Self-loops, and node 0 joined both ways to all."""
    matrix = torch.eye(nodes)
    matrix[0] = matrix[:, 0] = 1
    return mf.Graph.from_dense(matrix)


def loss(shape, dtype, target_dtype=torch.float32, offset=0, **options):
    logits = zeros(*shape, dtype=dtype, offset=offset)
    targets = zeros(*shape, dtype=target_dtype, grad=False)
    differentiate(mf.ops.asymmetric_loss(logits, targets, **options))


def attention(shape, dtype, offset=0, bias=False, **options):
    graph = hub_graph(shape[-3])
    scores = [zeros(*shape[:-1], offset=offset) for _ in range(2)]
    edge_bias = zeros(graph.num_edges, offset=offset) if bias else None
    values = zeros(*shape, dtype=dtype, offset=offset)
    differentiate(mf.ops.graph_attention(values, *scores, graph, edge_bias=edge_bias, **options))


def weighted_sum(shape, dtype, offset=0):
    graph = hub_graph(shape[-2])
    x, weight = zeros(*shape, dtype=dtype, offset=offset), zeros(graph.num_edges, offset=offset)
    differentiate(mf.ops.aggregate(x, graph, weight))


def expansion(shape, dtype, offset=0):
    differentiate(mf.ops.interaction_features(zeros(*shape, dtype=dtype, offset=offset)))


def linear(sizes, dtype, offset=0, bias=True, precision="ieee"):
    rows, features, outputs = sizes
    x = zeros(rows, features, dtype=dtype, offset=offset)
    weight = zeros(outputs, features * (features + 3) // 2, dtype=dtype, offset=offset)
    bias = zeros(outputs, dtype=dtype, offset=offset) if bias else None
    with fp32_precision(precision):
        differentiate(mf.ops.interaction_linear(x, weight, bias))


def peaks(sizes, dtype, weight_dtype=None, offset=0, precision="ieee"):
    batch, patches, depth, labels = sizes
    features = zeros(batch, patches, depth, dtype=dtype, offset=offset)
    weight = zeros(labels, depth, dtype=weight_dtype or dtype, offset=offset)
    with fp32_precision(precision):
        differentiate(mf.ops.peak_scores(features, weight))


def reweight(labels, dtype, sparse=False, **options):
    counts = torch.eye(labels, dtype=dtype)
    mf.ops.reweight_adjacency(counts.to_sparse() if sparse else counts, **options)


def one_of_each():
    """One form of each kernel."""
    loss((64, 80), torch.float32)
    attention((SEGMENT + 1, 8, 64), torch.bfloat16)
    weighted_sum((3, 16), torch.float32)
    expansion((2, 16), torch.float16)
    linear((32, 32, 20), torch.float32)
    peaks((2, 65, 16, 80), torch.bfloat16)
    reweight(5, torch.int64)


def every_form_of_peaks():
    for dtype, offset, sizes, precision in itertools.product(
        DTYPES,
        (0, 1),
        [(1, 1, 1, 1), (16, 64, 16, 16), (3, 65, 7, 300), (80, 16, 32, 128)],
        ("ieee", "tf32"),
    ):
        for weight_dtype in {dtype, torch.float32}:
            peaks(sizes, dtype, weight_dtype, offset, precision)


def every_form():
    every_form_of_peaks()
    for dtype, offset in itertools.product(DTYPES, (0, 1)):
        for shape, targets in itertools.product(
            [(1, 1), (16, 16), (3, 7), (64, 80)], {dtype, *TARGET_DTYPES}
        ):
            loss(shape, dtype, targets, offset)
            loss(shape, dtype, targets, offset, reduction="none", gamma_pos=0.5, clip=0)
            loss(shape, dtype, targets, offset, reduction="mean", weight=torch.ones(shape[1]))
        for shape in [(1, 1, 1), (16, 16, 16), (3, 33, 33), (2, SEGMENT + 1, 2, 64)]:
            attention(shape, dtype, offset)
            attention(shape, dtype, offset, bias=True, concat=True, dropout=0.5)
        for shape in [(1, 1), (16, 16), (3, 133), (2, SEGMENT + 1, 128)]:
            weighted_sum(shape, dtype, offset)
        for shape in [(1, 1), (16, 32), (3, 7)]:
            expansion(shape, dtype, offset)
        for sizes, precision in itertools.product(
            [(1, 1, 1), (16, 128, 16), (3, 29, 300), (128, 16, 7), (300, 7, 300)], ("ieee", "tf32")
        ):
            linear(sizes, dtype, offset, bias=bool(offset), precision=precision)
    for labels, dtype, sparse in itertools.product((1, 16, 7), COUNT_DTYPES, (False, True)):
        for scheme in ("reweighted", "paper", "binary"):
            reweight(labels, dtype, sparse, scheme=scheme)
