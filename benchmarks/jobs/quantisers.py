"""The quantiser behind ``quantize`` beside ONNX Runtime's own, on a convolutional backbone."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import mlic_fast as mf
from benchmarks.jobs.commands import points
from benchmarks.jobs.measures import NAMES, Rows
from mlic_fast.inference.engines.choice import float_graph
from mlic_fast.inference.engines.converted import INPUT, Converted
from mlic_fast.inference.engines.in_onnx import OnnxExtractor
from mlic_fast.inference.int8.candidates import CALIBRATION_IMAGES, candidates, graph_inputs
from mlic_fast.inference.scoring import image_logits


def compared(train: mf.LabelSet, val: mf.LabelSet, backbone: str, **settings: Any) -> Rows:
    """A head learns from float32 features. Each int8 backbone is calibrated on the same images."""
    recipe = mf.training.load_recipe(backbone=backbone, val_fraction=0.0, folds=0, **settings)
    with tempfile.TemporaryDirectory() as folder:
        run = mf.training.train(train, folder, recipe)
    steps, head = run.preprocessing, run.engine.model().head
    exact, seen = (
        float_graph(run.engine, steps),
        graph_inputs(train.paths[:CALIBRATION_IMAGES], steps),
    )
    graphs = {"float32": exact.graph, "ours": next(candidates(exact, seen, lambda x, *_: x)).graph}
    graphs |= {method: _static(exact.graph, seen, method) for method in ("MinMax", "Percentile")}
    row: dict[str, Any] = {"quantisers": NAMES.get(backbone, backbone)}
    for name, graph in graphs.items():
        converted = Converted(graph, exact.facts)
        extractor = OnnxExtractor(head=head, preprocessing=steps, converted=converted)
        row[name] = {"mAP": points(image_logits(extractor, val.paths, len(val.names)), val)}
    yield row


def _static(graph: bytes, seen: list[np.ndarray], method: str) -> bytes:
    """Each row of weights has a scale, and keeps to the 7 bits that suit every processor."""
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        images = iter(seen)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(({INPUT: image} for image in self.images), None)

    with tempfile.TemporaryDirectory() as name:
        (source := Path(name, "float.onnx")).write_bytes(graph)
        q.quantize_static(
            source,
            out := Path(name, "int8.onnx"),
            Reader(),
            per_channel=True,
            reduce_range=True,
            activation_type=q.QuantType.QUInt8,
            calibrate_method=q.CalibrationMethod[method],
        )
        return out.read_bytes()
