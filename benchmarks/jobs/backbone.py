"""The fused transformer alone: its steps' times, and its rate beside other engines."""

import io
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

import mlic_fast as mf
from benchmarks.jobs.measures import Rows
from benchmarks.publish import ROOT
from mlic_fast.inference.engines.choice import float_graph
from mlic_fast.inference.engines.converted import INPUT, open_session
from mlic_fast.inference.int8.candidates import candidates, graph_inputs
from mlic_fast.kernels import BACKENDS, transformer

_AVX2 = ["-mavx2", "-mfma", "-DMLIC_LANES=8"]
_AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-DMLIC_LANES=16"]
_FLAGS = {
    "avx512_vnni": [*_AVX512, "-mavx512vnni", "-DMLIC_VNNI"],
    "avx_vnni": [*_AVX2, "-mavxvnni", "-DMLIC_VNNI"],
    "avx512": _AVX512,
    "avx2": _AVX2,
}
_CALIBRATING, _ROUNDS = 16, 5

Engine = Callable[[np.ndarray], object]


def step_times(folder: Path, paths: Sequence[Path]) -> Rows:
    """One core's median milliseconds for an image. A floor is its products at the peak rate."""
    run = mf.load(folder, engine="fused")
    network, size = run.engine.fused.network, run.preprocessing.size
    sizes, inputs = (
        network._sizes,
        list(map(torch.from_numpy, graph_inputs(paths, run.preprocessing))),
    )
    tokens = network(inputs[0]).shape[1]
    embedding, *block = (tokens * rows * depth for rows, depth in sizes.products()[:5])
    names = "qkv", "projection", "expanding", "contracting"
    in_bytes = {name: sizes.blocks * count for name, count in zip(names, block, strict=True)}
    in_shorts = {"embedding": embedding, "attention": 2 * sizes.blocks * tokens**2 * sizes.width}

    for name, count in zip(names[2:], block[2:], strict=True):  # the first block's MLP is wide
        in_bytes[name] -= count
        in_shorts[name] = count

    pictures = [Image.open(io.BytesIO(path.read_bytes())) for path in paths]
    head = run.engine.outline().head.fold().requires_grad_(False)
    maps = torch.zeros(1, tokens, sizes.width)
    around = {
        "decoding": _median_ms(lambda image: image.load(), pictures),
        "resizing": _median_ms(lambda image: image.resize((size, size)), pictures),
        "head": _median_ms(head, [maps] * len(paths)),
    }
    for variant in filter(_FLAGS.get, BACKENDS["cpu"].module.transformer_variants()):
        seconds = torch.zeros(len(inputs), len(transformer.STEPS), dtype=torch.float64)
        with mock.patch.object(transformer, "variant", lambda name=variant: name):
            for image, row in zip(inputs, seconds, strict=True):
                network._tokens(image, 1, row)
        took = dict(zip(transformer.STEPS, (1000 * seconds.median(0)[0]).tolist(), strict=True))
        floors: dict[str, float] = defaultdict(float)
        for counts, rate in zip((in_bytes, in_shorts), _peaks(variant), strict=True):
            for name, count in counts.items():
                floors[name] += 1000 * count / rate
        yield {"variant": variant, "ms": took | around, "floors": floors}


def beside_peers(folder: Path, paths: Sequence[Path]) -> Rows:
    """Images a second on all cores, from preprocessed pixels. Each engine takes its faster way."""
    run, cores = mf.load(folder, engine="fused"), torch.get_num_threads()
    inputs, exact = (
        graph_inputs(paths, run.preprocessing),
        float_graph(run.engine, run.preprocessing),
    )
    seen = inputs[:_CALIBRATING]
    graphs = {
        "ONNX Runtime, by `quantize`": next(candidates(exact, seen, lambda items, *_: items)).graph,
        "ONNX Runtime, by its own quantiser": _dynamic(exact.graph),
    }
    ways: dict[tuple[str, int], Engine] = {}
    for each in {1, cores}:
        ways["`fused`", each] = run.engine.fused.mapper(each)
        for name, graph in graphs.items():
            ways[name, each] = lambda x, s=open_session(graph, each): s.run(None, {INPUT: x})  # noqa: B008
    ways |= _openvino(exact.graph, seen, cores)

    def rate(engine: Engine, each: int) -> float:
        with ThreadPoolExecutor(cores // each) as pool:
            started = time.perf_counter()
            list(pool.map(engine, inputs))
        return len(inputs) / (time.perf_counter() - started)

    rounds = [{key: rate(way, key[1]) for key, way in ways.items()} for _ in range(_ROUNDS)]
    rates = {key: statistics.median(each[key] for each in rounds) for key in ways}
    for name in dict.fromkeys(name for name, _ in ways):
        yield {"alone": name, "rate": round(max(v for k, v in rates.items() if k[0] == name), 1)}


def _median_ms(function: Callable[[Any], object], items: Sequence[Any]) -> float:
    marks = [time.perf_counter()]
    for item in items:
        function(item)
        marks.append(time.perf_counter())
    return 1000 * float(np.median(np.diff(marks)))


def _peaks(variant: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        build = ["c++", "-std=c++17", "-O2", "-DMLIC_VARIANT=baseline", *_FLAGS[variant]]
        build += ["-I", ROOT / "csrc", Path(__file__).with_name("peak.cpp"), "-o", f"{folder}/peak"]
        subprocess.run(build, check=True)
        return list(map(float, subprocess.check_output([f"{folder}/peak"]).split()))


def _dynamic(graph: bytes) -> bytes:
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as name:
        (source := Path(name, "float.onnx")).write_bytes(graph)
        quantize_dynamic(source, out := Path(name, "int8.onnx"), ["MatMul"], per_channel=True)
        return out.read_bytes()


def _openvino(graph: bytes, seen: list[np.ndarray], cores: int) -> dict[tuple[str, int], Engine]:
    """Quantised by NNCF as a transformer. Neither package is a dependency."""
    import nncf
    import openvino

    core, kind = openvino.Core(), nncf.ModelType.TRANSFORMER
    model = nncf.quantize(core.read_model(graph), nncf.Dataset(seen), model_type=kind)
    name, ways = f"OpenVINO {version('openvino')}", {}
    for each in {1, cores}:
        compiled = core.compile_model(model, "CPU", {"NUM_STREAMS": str(cores // each)})
        requests = SimpleQueue()
        for _ in range(cores // each):
            requests.put(compiled.create_infer_request())

        def infer(x: np.ndarray, requests: Any = requests) -> None:
            (request := requests.get()).start_async(x, share_inputs=True)
            request.wait()
            requests.put(request)

        ways[name, each] = infer
    return ways
