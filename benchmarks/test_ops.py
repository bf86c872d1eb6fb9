"""Each op beside every peer, at its main sizes and at the sizes that the papers use."""

import pytest
import torch

from benchmarks.cases import (
    Setting,
    aggregate,
    asymmetric_loss,
    graph_attention,
    interaction,
    metrics,
    models,
    peak_scores,
    reweight_adjacency,
)


def gcn_head(setting, labels):
    return models.head_case(setting, "ml_gcn", labels, 16, 32, backbone="resnet50")


def gat_head(setting, labels):
    return models.head_case(setting, "ml_m_gat", labels, 16, 32, backbone="resnet50")


# How to build each kind of case, and a small size of it.
KINDS = {
    "loss": (asymmetric_loss.case, (3, 9)),
    "attention": (graph_attention.case, (12, 4, 5, True)),
    "aggregation": (aggregate.case, (12, 4, 5)),
    "reweighting": (reweight_adjacency.case, (12, True)),
    "features": (interaction.features_case, (3, 9)),
    "linear": (interaction.linear_case, (3, 9, 4)),
    "peak": (peak_scores.case, (3, 7, 9, 4, "learned")),
    "head": (gcn_head, (9,)),
    "gat_head": (gat_head, (9,)),
    "map": (metrics.case, (50, 4)),
}

MAIN_SIZES = [
    ("loss", (32, 80)),
    ("loss", (200, 11_221)),
    ("loss", (128, 9605)),
    ("loss", (512, 30_000)),
    ("attention", (80, 56, 80)),
    ("attention", (1000, 50, 64)),
    ("attention", (9605, 32, 64, True)),
    ("aggregation", (1000, 50, 64)),
    ("aggregation", (80, 20, 256, 32)),
    ("reweighting", (9605,)),
    ("reweighting", (9605, True)),
    ("features", (32, 128)),
    ("features", (32, 512)),
    ("linear", (32, 128, 20)),
    ("linear", (32, 512, 20)),
    ("linear", (256, 256, 80)),
    ("linear", (32, 128, 1024)),
    ("peak", (32, 256, 384, 20)),
    ("peak", (32, 256, 384, 2964)),
    ("peak", (32, 256, 384, 2964, "learned")),
    ("peak", (16, 49, 2048, 9605)),
    ("peak", (16, 49, 2048, 9605, "learned")),
    ("head", (80,)),
    ("head", (9605,)),
    ("gat_head", (1000,)),
    ("map", (40_504, 80)),
]

PAPER_SIZES = [
    *[("loss", size) for size in [(1, 20), (16, 20), (32, 80), (32, 291)]],
    *[("attention", size) for size in [(20, 14, 20), (80, 75, 80)]],
    *[("reweighting", size) for size in [(20,), (20, True), (80,), (80, True)]],
    *[("features", size) for size in [(1, 128), (32, 32), (32, 64)]],
    *[("linear", size) for size in [(1, 128, 1024), (32, 32, 1024), (32, 64, 1024)]],
    *[("peak", (32, 256, 384, labels, "cached")) for labels in (5, 20, 80)],
    *[("peak", size) for size in [(1, 49, 2048, 20), (16, 196, 2048, 80, "learned")]],
]

# Neighbours of the main sizes that no vector length divides.
ODD_SIZES = [
    ("loss", (127, 9601)),
    ("attention", (1001, 50, 63)),
    ("features", (31, 509)),
    ("linear", (31, 509, 19)),
    ("linear", (33, 127, 1021)),
    ("peak", (31, 257, 383, 19)),
    ("peak", (7, 257, 383, 2963, "learned")),
]

# Sizes that outgrow a GPU's cache, to set against its copy bandwidth, and its tensor cores' dtype.
GPU_SIZES = [
    ("loss", (4096, 30_000), "float32"),
    ("loss", (4096, 30_000), "bfloat16"),
    ("features", (1024, 512), "float32"),
    ("features", (1024, 512), "bfloat16"),
    ("linear", (32, 128, 1024), "bfloat16"),
    ("linear", (256, 256, 80), "bfloat16"),
    ("attention", (9605, 32, 64, True), "bfloat16"),
    ("attention", (1000, 500, 256), "float32"),
    ("attention", (1000, 500, 256), "bfloat16"),
    ("peak", (1024, 256, 384, 20, "cached"), "float32"),
    ("peak", (256, 256, 384, 2964, "cached"), "float32"),
    ("peak", (256, 256, 384, 2964, "learned"), "bfloat16"),
]

# One large size of each op. With nothing to compile, these are the first that a GPU times.
FIRST_SIZES = [
    ("loss", (4096, 30_000)),
    ("attention", (9605, 32, 64, True)),
    ("aggregation", (9605, 32, 256)),
    ("reweighting", (9605,)),
    ("features", (1024, 512)),
    ("linear", (256, 256, 80)),
    ("peak", (256, 256, 384, 2964)),
]


def each(rows):
    return [pytest.param(*row, id="-".join(map(str, [row[0], *row[1], *row[2:]]))) for row in rows]


def build(kind, size, rows, setting, quick):
    make, small = KINDS[kind]
    if not quick:
        return make(setting, *size)
    if size != next(row[1] for row in rows if row[0] == kind):
        pytest.skip("a quick run takes one size of each kind")
    return make(setting, *small)


@pytest.mark.parametrize(("kind", "size"), each(FIRST_SIZES))
def test_first_size(race, device, quick, kind, size):
    if device.type == "cpu" and not quick:
        pytest.skip("needs a GPU")
    race("first", build(kind, size, FIRST_SIZES, Setting(device, compiler=None), quick))


@pytest.mark.parametrize(("kind", "size", "dtype"), each(GPU_SIZES))
def test_gpu_size(race, device, quick, kind, size, dtype):
    if device.type == "cpu" and not quick:
        pytest.skip("needs a GPU")
    setting = Setting(device, getattr(torch, dtype), None if quick else "inductor")
    race("gpu", build(kind, size, GPU_SIZES, setting, quick), dtype=dtype)


@pytest.mark.parametrize(("kind", "size"), each(MAIN_SIZES))
def test_main_size(race, device, quick, kind, size):
    setting = Setting(device, compiler="eager" if quick else "inductor")
    case = build(kind, size, MAIN_SIZES, setting, quick)
    race("ops", case, memory=True)


@pytest.mark.parametrize(("kind", "size"), each(PAPER_SIZES))
def test_paper_size(race, device, quick, kind, size):
    race("papers", build(kind, size, PAPER_SIZES, Setting(device, compiler=None), quick))


@pytest.mark.parametrize(("kind", "size"), each(ODD_SIZES))
def test_odd_size(race, device, quick, kind, size):
    race("odd", build(kind, size, ODD_SIZES, Setting(device, compiler=None), quick))
