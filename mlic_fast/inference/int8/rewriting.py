"""Writing the graph in which some layers compute in int8.

A convolution takes and gives bytes whose scales were fixed by calibration. A matrix product takes
floats, and finds their scale anew for each image. Only standard ONNX operators are used.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mlic_fast.inference.int8.calibration import Calibration
from mlic_fast.inference.int8.layers import Layer, Layout


def rewrite(layout: Layout, calibration: Calibration, names: Collection[str]) -> bytes:
    """The graph with the layers of these ``names`` in int8."""
    writer, source = _Writer(layout, calibration), layout.model.graph
    convolutions = [layout.layers[name] for name in names if layout.layers[name].is_convolution]
    carried = {node.output[0] for node in layout.carriers(convolutions)}
    for node in source.node:
        name = node.output[0]
        if name in writer.in_bytes:  # a ReLU that the node before it has absorbed
            continue
        if name in carried:
            writer.carrier(node)
        elif name not in names:
            writer.as_it_is(node)
        elif node.op_type == "Conv":
            writer.convolution(layout.layers[name])
        else:
            writer.product(layout.layers[name])
    for name in layout.outputs:
        writer.floats(name)
    read = {name for node in writer.nodes for name in node.input}
    constants = [*(t for t in source.initializer if t.name in read), *writer.constants]
    graph = helper.make_graph(writer.nodes, source.name, source.input, source.output, constants)
    model = helper.make_model(
        graph,
        opset_imports=layout.model.opset_import,
        ir_version=layout.model.ir_version,
        functions=layout.model.functions,
    )
    return model.SerializeToString()


class _Writer:
    """Collects the new nodes. A tensor becomes bytes, or floats, when that is first needed."""

    def __init__(self, layout: Layout, calibration: Calibration) -> None:
        self.layout, self.codings, self.weights = layout, calibration.codings, calibration.weights
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.in_bytes: dict[str, str] = {}
        self._only_in_bytes: set[str] = set()

    def as_it_is(self, node: onnx.NodeProto) -> None:
        for name in node.input:
            self.floats(name)
        self.nodes.append(node)

    def convolution(self, layer: Layer) -> None:
        """The profiles go into the weights and their steps, and so cost nothing."""
        result, weights = self.layout.result(layer.node), self.weights[layer.name]
        bias = self.layout.bias(layer) / self.codings[layer.input].step / weights.steps
        inputs = [
            self._bytes(layer.input),
            *self._scale(layer.input),
            self._constant(weights.whole.reshape(layer.weight_shape)),
            self._constant(weights.steps / self.codings[result].profile),
            self._constant(np.zeros(len(bias), np.int8)),
            *self._scale(result),
            self._constant(np.rint(bias).astype(np.int32)),
        ]
        self._made(result, self._node("QLinearConv", inputs, like=layer.node))

    def carrier(self, node: onnx.NodeProto) -> None:
        """ONNX Runtime fuses these three steps into one on bytes."""
        result = self.layout.result(node)
        inputs = [
            self._node("DequantizeLinear", [self._bytes(name), *self._scale(name)])
            for name in node.input
        ]
        output = self._node(node.op_type, inputs, like=node)
        self._made(result, self._node("QuantizeLinear", [output, *self._scale(result)]))

    def product(self, layer: Layer) -> None:
        """ONNX Runtime fuses these steps into one."""
        weights = self.weights[layer.name]
        parts = [f"{layer.name}/{part}" for part in ("bytes", "step", "zero")]
        self.floats(layer.input)
        even = self._node(
            "Mul", [layer.input, self._constant(1 / self.codings[layer.input].profile)]
        )
        self.nodes.append(helper.make_node("DynamicQuantizeLinear", [even], parts))
        zeros = self._constant(np.zeros(len(weights.steps), np.int8))
        sums = self._node(
            "MatMulInteger", [parts[0], self._constant(weights.whole.T), parts[2], zeros]
        )
        scale = self._node("Mul", [parts[1], self._constant(weights.steps)])
        floats = self._node("Cast", [sums], to=onnx.TensorProto.FLOAT)
        self.nodes.append(helper.make_node("Mul", [floats, scale], [layer.name]))

    def floats(self, name: str) -> None:
        """Make sure that the tensor exists as floats, under its own name."""
        if name in self._only_in_bytes:
            self._only_in_bytes.remove(name)
            even = self._node("DequantizeLinear", [self.in_bytes[name], *self._scale(name)])
            profile = self._constant(self.codings[name].profile[:, None, None])
            self.nodes.append(helper.make_node("Mul", [even, profile], [name]))

    def _bytes(self, name: str) -> str:
        if name not in self.in_bytes:
            even = self._node(
                "Mul", [name, self._constant(1 / self.codings[name].profile[:, None, None])]
            )
            self.in_bytes[name] = self._node("QuantizeLinear", [even, *self._scale(name)])
        return self.in_bytes[name]

    def _made(self, name: str, as_bytes: str) -> None:
        self.in_bytes[name] = as_bytes
        self._only_in_bytes.add(name)

    def _scale(self, name: str) -> list[str]:
        coding = self.codings[name]
        return [self._constant(np.float32(coding.step)), self._constant(np.uint8(coding.zero))]

    def _constant(self, values: Any) -> str:
        name = f"int8/constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def _node(
        self, kind: str, inputs: list[str], like: onnx.NodeProto | None = None, **attributes: Any
    ) -> str:
        name = f"int8/{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        self.nodes[-1].attribute.extend(() if like is None else like.attribute)
        return name
