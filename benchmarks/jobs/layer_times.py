"""Where one core's time goes for one image."""

import json
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import mlic_fast as mf
from mlic_fast.inference.int8.candidates import graph_inputs

_IMAGES = 24


def profile(folder: Path, engine: str, data: mf.LabelSet) -> dict[str, Any]:
    """Milliseconds for decoding, for convolutions and matrix products, and for all other layers."""
    import onnxruntime

    run = mf.load(folder, engine=engine)
    graph, paths = run.extractor(_IMAGES).converted.graph, list(data.paths)[:_IMAGES]
    started = time.perf_counter()
    inputs = graph_inputs(paths, run.preprocessing)
    spent = Counter(decoding=1000 * (time.perf_counter() - started))
    with tempfile.TemporaryDirectory() as name:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_profiling = 1, True
        options.profile_file_prefix = f"{name}/profile"
        session = onnxruntime.InferenceSession(graph, options)
        for image in inputs:
            session.run(None, {"images": image})
        events = json.loads(Path(session.end_profiling()).read_bytes())
    for event in (event for event in events if event["cat"] == "Node"):
        is_product = event["args"]["op_name"].endswith(("Conv", "MatMul", "Gemm"))
        spent["products" if is_product else "other"] += event["dur"] / 1000
    return {key: round(spent[key] / len(paths), 1) for key in ("decoding", "products", "other")}
