"""The layers of an ONNX graph that can compute in int8, and the tensors that pass between them."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

CARRIERS = ("Add", "MaxPool")
"""These have no weights, and take bytes to bytes if all their inputs come as bytes."""


@dataclass(frozen=True)
class Layer:
    """A convolution or a matrix product with constant weights, named by its node's output."""

    node: onnx.NodeProto
    weight_shape: tuple[int, ...]
    multiply_adds: int

    @property
    def name(self) -> str:
        return self.node.output[0]

    @property
    def input(self) -> str:
        return self.node.input[0]

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def groups(self) -> int:
        return self.setting("group", 1)

    def setting(self, name: str, default: Any) -> Any:
        found = (item for item in self.node.attribute if item.name == name)
        return next(map(onnx.helper.get_attribute_value, found), default)


class Layout:
    """A float32 graph, and what is needed to find one's way in it.

    Attributes:
        layers: Those that may become int8, by name. Convolutions are among them only if they are
            most of the work: a few, between other layers, lose more in converting than they gain.
        multiply_adds: Those of all layers with weights, for one image.
    """

    def __init__(self, graph: bytes) -> None:
        self.model = onnx.load_from_string(graph)
        self.constants = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self.outputs = [value.name for value in self.model.graph.output]
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.model.graph.node:
            for name in node.input:
                self.readers[name].append(node)
        values = (*self.model.graph.input, *self.model.graph.value_info, *self.model.graph.output)
        self.shapes = {
            value.name: [side.dim_value for side in value.type.tensor_type.shape.dim]
            for value in values
            if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        }
        found = [layer for node in self.model.graph.node if (layer := self._layer(node))]
        self.multiply_adds = sum(layer.multiply_adds for layer in found)
        convolving = sum(layer.multiply_adds for layer in found if layer.is_convolution)
        self.layers = {
            layer.name: layer
            for layer in found
            if 2 * convolving > self.multiply_adds or not layer.is_convolution
        }

    def constant(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def bias(self, layer: Layer) -> np.ndarray:
        if any(layer.node.input[2:]):
            return self.constant(layer.node.input[2])
        return np.zeros(layer.weight_shape[0 if layer.is_convolution else 1], np.float32)

    def result(self, node: onnx.NodeProto) -> str:
        """The node's output, or that of a ReLU that alone reads it: unsigned bytes clip at 0."""
        name, readers = node.output[0], self.readers[node.output[0]]
        fused = [reader.op_type for reader in readers] == ["Relu"] and name not in self.outputs
        return readers[0].output[0] if fused and node.op_type != "MaxPool" else name

    def carriers(self, convolutions: list[Layer]) -> list[onnx.NodeProto]:
        """The `CARRIERS` that stay in bytes, behind these convolutions and before another."""
        inputs = {layer.input for layer in convolutions}
        in_bytes = inputs | {self.result(layer.node) for layer in convolutions}
        found = []
        for node in self.model.graph.node:
            if node.op_type in CARRIERS and len(node.output) == 1:
                result = self.result(node)
                widths = {tuple(self.shapes.get(name, ())[:2]) for name in (*node.input, result)}
                wanted = result in inputs or node.op_type == "MaxPool"
                if wanted and in_bytes.issuperset(node.input) and len(widths) == 1:
                    in_bytes.add(result)
                    found.append(node)
        return found

    def with_outputs(self, names: list[str]) -> bytes:
        """The graph, with these tensors as its outputs."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        del model.graph.output[:]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
        return model.SerializeToString()

    def _layer(self, node: onnx.NodeProto) -> Layer | None:
        if node.op_type not in ("Conv", "MatMul") or node.output[0] not in self.shapes:
            return None
        weights = filter(None, node.input[1:])
        if node.input[0] not in self.shapes or any(name not in self.constants for name in weights):
            return None
        sides = tuple(self.constants[node.input[1]].dims)
        if len(sides) != (4 if node.op_type == "Conv" else 2):
            return None
        each = math.prod(sides[1:]) if node.op_type == "Conv" else sides[0]
        return Layer(node, sides, each * math.prod(self.shapes[node.output[0]]))
