"""Rewriting an engine's ONNX node by node, for one face at a time."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ccr_export.widen import widen


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def float_port(name: str, shape: Sequence[int | str]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


class Source:
    """A graph in FP32 at batch 1, with every shape known."""

    def __init__(self, content: bytes) -> None:
        model = widen(onnx.load_from_string(content))
        del model.graph.value_info[:]
        for port in (*model.graph.input, *model.graph.output):
            port.type.tensor_type.shape.dim[0].dim_value = 1
        self.model = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
        self.graph = graph = self.model.graph
        self._weights = {weight.name: weight for weight in graph.initializer}
        self.shapes = {weight.name: tuple(weight.dims) for weight in graph.initializer}
        for value in (*graph.input, *graph.value_info, *graph.output):
            self.shapes[value.name] = tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)
            if node.op_type == "Cast" and node.input[0] in self._weights:
                self._weights[node.output[0]] = self._weights[node.input[0]]

    def is_constant(self, name: str) -> bool:
        return name in self._weights

    def value(self, name: str) -> np.ndarray:
        """A constant, in the type that the file stores."""
        return numpy_helper.to_array(self._weights[name])


def is_plain_convolution(source: Source, node: NodeProto) -> bool:
    settings = attributes(node)
    return (
        node.op_type == "Conv"
        and len(source.shapes[node.output[0]]) == 4
        and all(map(source.is_constant, node.input[1:]))
        and settings.get("group", 1) == 1
        and settings.get("auto_pad", b"NOTSET") == b"NOTSET"
    )


class Builder:
    """The rewritten graph. Its nodes may also read the source's constants."""

    def __init__(self, source: Source, prefix: str) -> None:
        self.nodes: list[NodeProto] = []
        self._source = source
        self._prefix = prefix
        self._constants: dict[object, TensorProto] = {}

    def constant(self, values: np.ndarray) -> str:
        key = (values.dtype, values.shape, values.tobytes())
        if key not in self._constants:
            name = f"{self._prefix}.constant{len(self._constants)}"
            self._constants[key] = numpy_helper.from_array(values, name)
        return self._constants[key].name

    def add(self, operator: str, *inputs: str | np.ndarray, output: str = "", **settings: Any) -> str:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = output or f"{self._prefix}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **settings))
        return output

    def reshape(self, tensor: str, *shape: int, output: str = "") -> str:
        return self.add("Reshape", tensor, np.array(shape, np.int64), output=output)

    def finish(self, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]) -> bytes:
        """The model, without what its outputs do not need."""
        needed, nodes = {port.name for port in outputs}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        source = self._source.model
        constants = [c for c in (*source.graph.initializer, *self._constants.values()) if c.name in needed]
        graph = helper.make_graph(nodes[::-1], source.graph.name, inputs, outputs, constants)
        model = helper.make_model(graph, opset_imports=source.opset_import, ir_version=source.ir_version)
        return bytes(model.SerializeToString())
