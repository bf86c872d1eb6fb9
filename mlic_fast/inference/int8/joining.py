"""One ONNX model from an int8 backbone, which takes one image, and a head, which takes a batch."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mlic_fast.inference.engines.converted import Converted


def opset_of(backbone: Converted) -> int:
    imports = onnx.load_from_string(backbone.graph).opset_import
    return next(entry.version for entry in imports if not entry.domain)


def join(backbone: Converted, head: Any, input_name: str) -> None:
    """Put ``backbone`` before the model ``head``, in a loop over the images of a batch.

    The scales that it finds as it runs are then each image's own, as in the engine.
    """
    part, graph, size = onnx.load_from_string(backbone.graph), head.graph, backbone.facts.size
    body = onnx.compose.add_prefix_graph(part.graph, "backbone/")
    maps = [value.name for value in graph.input]
    scanned = [f"scanned/{name}" for name in maps]
    nodes = [
        helper.make_node("Unsqueeze", [input_name, "scanned/axis"], ["scanned/images"]),
        helper.make_node("Scan", ["scanned/images"], scanned, body=body, num_scan_inputs=1),
        *(helper.make_node("Squeeze", [f"scanned/{m}", "scanned/axis"], [m]) for m in maps),
    ]
    for place, node in enumerate(nodes):
        graph.node.insert(place, node)
    graph.initializer.append(numpy_helper.from_array(np.array([1], np.int64), "scanned/axis"))
    del graph.input[:]
    shape = "batch", 3, size, size
    graph.input.append(helper.make_tensor_value_info(input_name, onnx.TensorProto.FLOAT, shape))
    head.functions.extend(part.functions)
    domains = {entry.domain for entry in head.opset_import}
    head.opset_import.extend(entry for entry in part.opset_import if entry.domain not in domains)
