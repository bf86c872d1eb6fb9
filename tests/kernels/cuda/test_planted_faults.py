"""Each check on the host must catch the kind of fault that it exists for."""

import re
from typing import NamedTuple

import pytest

from tests.kernels.cuda.emulator import host

LOSS = "tests/ops/test_asymmetric_loss.py"
ATTENTION = "tests/ops/test_graph_attention.py"
INTERACTION = "tests/ops/test_interaction.py"
PEAKS = "tests/ops/test_peak_scores.py"
HUGE = "tests/kernels/cuda/inside/check_huge_sizes.py"


class Fault(NamedTuple):
    file: str
    old: str
    new: str
    tests: str
    report: str


FAULTS = {
    "index off by one": Fault(
        "asymmetric_loss.cu",
        "if (++label == a.labels)",
        "if (label++ == a.labels)",
        LOSS,
        "AddressSanitizer: heap-buffer-overflow",
    ),
    "missing barrier": Fault(
        "interaction.cu",
        "sums[warp * kWarp + lane] = sum;\n    __syncthreads();",
        "sums[warp * kWarp + lane] = sum;",
        INTERACTION,
        "two schedules of ExpandBackward",
    ),
    "missing barrier between tasks": Fault(
        "interaction.cu",
        "    }\n    __syncthreads();\n  }\n",
        "    }\n  }\n",
        INTERACTION,
        "two schedules of ExpandBackward",
    ),
    "missing barrier before a tile is reduced": Fault(
        "peak_scores.cu",
        "__syncthreads();\n      if (next >= in.depth) return;",
        "if (next >= in.depth) return;\n      __syncthreads();",
        PEAKS,
        "two schedules of PeakForward",
    ),
    "missing warp barrier": Fault(
        "graph_attention.cu", "__syncwarp();", "", ATTENTION, "two schedules of AttentionForward"
    ),
    "missing mask": Fault(
        "interaction.cu",
        "if (warp == 0 && k < features) {",
        "if (warp == 0) {",
        INTERACTION,
        "AddressSanitizer: heap-buffer-overflow",
    ),
    "missing mask on a sum": Fault(
        "asymmetric_loss.cu",
        "y[k] = k < count ? y[k] : kUnknown;",
        "{}",
        LOSS,
        "output: error .*, allowed",
    ),
    "shared memory too small": Fault(
        "interaction.cu",
        "kThreads * sizeof(float)",
        "(kThreads - 1) * sizeof(float)",
        INTERACTION,
        "AddressSanitizer: heap-buffer-overflow",
    ),
    "misaligned vector load": Fault(
        "graph_attention.cu",
        "layout.whole_packs",
        "count == N",
        ATTENTION,
        "runtime error: .*misaligned address",
    ),
    "shuffle in part of a warp": Fault(
        "asymmetric_loss.cu",
        "if (warp_id() != 0) return {};",
        "if (thread_id() >= block_warps()) return {};",
        LOSS,
        "only part of a warp met",
    ),
    "offset in 32 bits": Fault(
        "interaction.cu",
        "row * expanded_width(features);\n    for (",
        "static_cast<int>(row * expanded_width(features));\n    for (",
        HUGE,
        r"AddressSanitizer|FAILED .*test_expansion",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow
def test_the_fault_is_caught(host_cache, name):
    fault = FAULTS[name]
    module = host.build(host_cache, [(fault.file, fault.old, fault.new)])
    run = host.run_pytest(module, fault.tests, "-x", "-m", "not slow", "--tb=line")
    assert run.returncode != 0
    assert re.search(fault.report, run.stdout), run.stdout
