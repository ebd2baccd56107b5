"""ONNX nodes -> layers. The network is written once, in torch; this only recognises what folds together."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from ccr_export.cuda.layers import Columns, Layer, Operation, Projection, Tensor
from ccr_runtime.errors import BackendError

_UNIT_LENGTH = ["Mul", "ReduceMean", "Add", "Sqrt", "Div"]


@dataclass
class _View:
    """A tensor after pooling and reshaping that the next layer's weights will absorb."""

    source: Tensor
    pool: int
    order: np.ndarray  # for each element, its position in the pooled tensor's C,H,W order

    @classmethod
    def of(cls, source: Tensor, pool: int = 1) -> "_View":
        shape = (1, source.channels, source.height // pool, source.width // pool)
        return cls(source, pool, np.arange(np.prod(shape)).reshape(shape))


def lower(model: onnx.ModelProto, engine: str) -> list[Operation]:
    return _Lowering(model.graph, engine).run()


class _Lowering:
    def __init__(self, graph: onnx.GraphProto, engine: str) -> None:
        self.graph, self.engine = graph, engine
        self.layers: list[Layer] = []
        self.styles: Layer | None = None  # every linear layer that reads the style, merged into one
        self.values: dict[str, Any] = {item.name: numpy_helper.to_array(item) for item in graph.initializer}
        self.uses = Counter(name for node in graph.node for name in set(node.input))
        self.uses.update(output.name for output in graph.output)
        for port in graph.input:
            channels, *extent = [dim.dim_value for dim in port.type.tensor_type.shape.dim[1:]]
            height, width = extent or (1, 1)
            dtype = "u8" if port.name == "picture" else "fp16" if extent else "fp32"
            self.values[port.name] = Tensor(
                height, width, channels, dtype, "faces" if dtype == "u8" else port.name
            )
        self.rules: dict[str, Callable[..., Any]] = {
            "Add": self.add,
            "AveragePool": self.pool,
            "Cast": lambda node, value: value,  # kernels compute in FP32 and store what the port needs
            "Conv": self.convolution,
            "DepthToSpace": self.shuffle,
            "Gemm": self.linear,
            "LeakyRelu": self.activation,
            "MatMul": self.linear,
            "Mul": self.multiply,
            "Relu": self.activation,
            "Reshape": self.reshape,
            "Split": self.split,
            "Transpose": self.transpose,
            "Unsqueeze": self.unsqueeze,
        }

    def run(self) -> list[Operation]:
        nodes = list(self.graph.node)
        unknown = sorted({node.op_type for node in nodes} - {*self.rules, *_UNIT_LENGTH})
        if unknown:
            raise self.refusal(f"it has no kernel for the operator {', '.join(unknown)}")
        while nodes:
            if [node.op_type for node in nodes[:5]] == _UNIT_LENGTH:
                self.unit_length(nodes[:5])
                del nodes[:5]
                continue
            node = nodes.pop(0)
            self.require(node.op_type in self.rules, node)
            result = self.rules[node.op_type](node, *(self.values[name] for name in node.input))
            self.values.update(
                zip(node.output, result if isinstance(result, list) else [result], strict=True)
            )
            if node.op_type in ("Cast", "Unsqueeze", "Split") and self.uses[node.input[0]] > 1:
                self.uses.update(node.output)  # an alias of a shared value is shared too
        return self.finish()

    def refusal(self, reason: str) -> BackendError:
        return BackendError(f"the cuda target cannot build {self.engine}: {reason}; use --target tensorrt")

    def require(self, condition: object, node: NodeProto) -> None:
        if not condition:
            raise self.refusal(f"it has no kernel for this use of the operator {node.op_type} ({node.name})")

    def foldable(self, node: NodeProto, index: int, part: str) -> Layer | None:
        """The layer behind an input, if nothing else reads it and `part` can still join it."""
        value = self.values[node.input[index]]
        if isinstance(value, Layer) and self.uses[node.input[index]] == 1 and value.is_open_from(part):
            return value
        return None

    def fold(self, node: NodeProto, part: str) -> Layer:
        layer = self.foldable(node, 0, part)
        self.require(layer, node)
        assert layer is not None
        return layer

    def view(self, node: NodeProto, value: Any) -> _View:
        value = value.out if isinstance(value, Layer) else value
        self.require(isinstance(value, Tensor | _View), node)
        return value if isinstance(value, _View) else _View.of(value)

    def append(self, source: Tensor, weight: np.ndarray, bias: Any, **geometry: Any) -> Layer:
        """`weight` is out, in, y, x."""
        bias = np.zeros(len(weight)) if bias is None else bias
        layer = Layer(
            source, weight.transpose(0, 2, 3, 1).astype(np.float32), bias.astype(np.float32), **geometry
        )
        self.layers.append(layer)
        return layer

    def convolution(self, node: NodeProto, value: Any, weight: np.ndarray, bias: Any = None) -> Layer:
        settings, view = _attributes(node), self.view(node, value)
        geometry = [
            set(settings.get(name, [default]))
            for name, default in (("strides", 1), ("pads", 0), ("dilations", 1))
        ]
        self.require(all(len(values) == 1 for values in geometry) and settings.get("group", 1) == 1, node)
        self.require(
            isinstance(weight, np.ndarray) and weight.ndim == 4 and weight.shape[2] == weight.shape[3], node
        )
        self.require(settings.get("auto_pad", b"NOTSET") == b"NOTSET", node)
        stride, padding, dilation = (values.pop() for values in geometry)
        plain, factor = _View.of(view.source, view.pool).order, view.pool
        weight = weight.astype(np.float32)
        if not np.array_equal(view.order, plain):
            # A convolution after a pixel unshuffle is one of twice the size and stride before it.
            self.require(np.array_equal(view.order, _unshuffled(plain)), node)
            outputs, _, side, _ = weight.shape
            weight = weight.reshape(outputs, -1, 2, 2, side, side).transpose(0, 1, 4, 2, 5, 3)
            weight, factor = weight.reshape(outputs, -1, 2 * side, 2 * side), 2 * factor
        self.require(factor == 1 or dilation == 1, node)
        weight = weight.repeat(view.pool, 2).repeat(view.pool, 3) / view.pool**2
        return self.append(
            view.source, weight, bias, stride=stride * factor, padding=padding * factor, dilation=dilation
        )

    def linear(self, node: NodeProto, value: Any, weight: np.ndarray, bias: Any = None) -> Layer | Columns:
        settings, view = _attributes(node), self.view(node, value)
        source = view.source
        self.require(
            (settings.get("alpha", 1), settings.get("beta", 1), settings.get("transA", 0)) == (1, 1, 0), node
        )
        self.require(
            isinstance(weight, np.ndarray) and view.pool == 1 and source.height == source.width, node
        )
        weight = weight if settings.get("transB") else weight.T
        self.require(weight.shape[1:] == (view.order.size,), node)
        weight = weight[:, np.argsort(view.order, axis=None)].reshape(
            -1, source.channels, source.height, source.width
        )
        layer = self.append(source, weight, bias)
        if source.port != "style":
            return layer
        self.layers.pop()
        if self.styles is None:
            self.styles = layer
            layer.out.dtype = "fp32"
            self.layers.insert(0, layer)
        else:
            self.styles.weight = np.concatenate([self.styles.weight, layer.weight])
            self.styles.bias = np.concatenate([self.styles.bias, layer.bias])
            self.styles.out.channels = len(self.styles.weight)
        return Columns(self.styles, len(self.styles.weight) - len(weight), len(weight))

    def pool(self, node: NodeProto, value: Any) -> _View:
        settings = _attributes(node)
        self.require(isinstance(value, Tensor) and not any(settings.get("pads", [])), node)
        self.require(settings["kernel_shape"] == settings.get("strides") == [2, 2], node)
        self.require(value.height % 2 == value.width % 2 == 0, node)
        return _View.of(value, pool=2)

    def reshape(self, node: NodeProto, value: Any, shape: Any) -> _View:
        self.require(isinstance(shape, np.ndarray), node)
        view = self.view(node, value)
        return replace(view, order=view.order.reshape(1, *shape[1:]))

    def transpose(self, node: NodeProto, value: Any) -> _View:
        view, axes = self.view(node, value), _attributes(node)["perm"]
        self.require(axes[0] == 0, node)
        return replace(view, order=view.order.transpose(axes))

    def unsqueeze(self, node: NodeProto, value: Any, axes: np.ndarray) -> Columns:
        self.require(isinstance(value, Columns) and value.layer is self.styles and axes.min() >= 2, node)
        return Columns(value.layer, value.start, value.count)

    def split(self, node: NodeProto, value: Any, sizes: Any = None) -> list[Columns]:
        whole, count = self.columns(node, 0), len(node.output)
        self.require(_attributes(node).get("axis") == 1 and sizes is None and whole.count % count == 0, node)
        size = whole.count // count
        return [Columns(whole.layer, whole.start + index * size, size) for index in range(count)]

    def columns(self, node: NodeProto, index: int) -> Columns:
        """An input as the plain output of a layer, whose weights this node may change."""
        value = self.values[node.input[index]]
        if isinstance(value, Layer):
            value = Columns(value, 0, len(value.weight))
        self.require(isinstance(value, Columns) and value.layer.is_open_from("scale"), node)
        self.require(self.uses[node.input[index]] == 1, node)
        assert isinstance(value, Columns)
        return value

    def multiply(self, node: NodeProto, left: Any, right: Any) -> Layer | Columns:
        if isinstance(right, np.ndarray) and right.size == 1:
            columns = self.columns(node, 0)
            columns.layer.weight[columns.span] *= right.item()
            columns.layer.bias[columns.span] *= right.item()
            return columns
        layer = self.fold(node, "scale")
        self.require(self.is_style_for(layer, right), node)
        layer.scale = right
        return layer

    def add(self, node: NodeProto, left: Any, right: Any) -> Layer | Columns:
        if isinstance(right, np.ndarray) and right.size == 1:
            columns = self.columns(node, 0)
            columns.layer.bias[columns.span] += right.item()
            return columns
        if isinstance(right, Columns):
            styled = self.fold(node, "shift")
            self.require(styled.scale and self.is_style_for(styled, right), node)
            styled.shift = right
            return styled
        for index, other in ((1, left), (0, right)):
            layer = self.foldable(node, index, "residual")
            if layer is None or (
                isinstance(other, Layer) and self.layers.index(other) >= self.layers.index(layer)
            ):
                continue
            other, out = other.out if isinstance(other, Layer) else other, layer.out
            if isinstance(other, np.ndarray) and other.shape == (1, out.channels, out.height, out.width):
                layer.residual = other[0].transpose(1, 2, 0)
            elif isinstance(other, Tensor) and replace(other, port=None).__dict__ == out.__dict__:
                layer.residual = other
            else:
                continue
            return layer
        raise self.refusal(f"it has no kernel for this use of the operator Add ({node.name})")

    def is_style_for(self, layer: Layer, value: Any) -> bool:
        return isinstance(value, Columns) and value.layer is self.styles and value.count == len(layer.weight)

    def shuffle(self, node: NodeProto, value: Any) -> Layer:
        layer, settings = self.fold(node, "scale"), _attributes(node)
        self.require((settings["blocksize"], settings.get("mode")) == (2, b"CRD"), node)
        order = np.arange(len(layer.weight)).reshape(-1, 4).T.ravel()
        layer.weight, layer.bias, layer.shuffle = layer.weight[order], layer.bias[order], True
        layer.out = Tensor(2 * layer.out.height, 2 * layer.out.width, layer.out.channels // 4)
        return layer

    def activation(self, node: NodeProto, value: Any) -> Layer:
        layer = self.fold(node, "slope")
        layer.slope = 0.0 if node.op_type == "Relu" else _attributes(node).get("alpha", 0.01)
        return layer

    def unit_length(self, nodes: list[NodeProto]) -> None:
        square, mean, add, root, divide = nodes
        name, layer = square.input[0], self.values[square.input[0]]
        chained = [mean.input[0], add.input[0], root.input[0], divide.input[1]] == [
            n.output[0] for n in nodes[:4]
        ]
        self.require(chained and square.input[1] == divide.input[0] == name and self.uses[name] == 2, divide)
        self.require(isinstance(layer, Layer) and layer.grid == (1, 1) and layer.unit_epsilon is None, divide)
        self.require(self.values[mean.input[1]].tolist() in ([1], [-1]), mean)
        layer.unit_epsilon = float(self.values[add.input[1]].item())
        self.values[divide.output[0]] = layer

    def finish(self) -> list[Operation]:
        if any((layer.scale is None) != (layer.shift is None) for layer in self.layers):
            raise self.refusal("it has no kernel for the operator Mul without an Add after it")
        outputs = {port.name: self.values[port.name] for port in self.graph.output}
        if "attention" in outputs:
            return self.finish_translator([outputs[name] for name in ("scale", "shift", "attention")])
        ((name, layer),) = outputs.items()
        if not isinstance(layer, Layer):
            raise self.refusal(f"its last operator, {self.graph.node[-1].op_type}, folds into no convolution")
        layer.out.port, layer.out.dtype = name, "fp32" if name == "style" else "fp16"
        return list(self.layers)

    def finish_translator(self, values: list[Any]) -> list[Operation]:
        maps = [
            Columns(value, 0, len(value.weight)) if isinstance(value, Layer) else value for value in values
        ]
        channels = self.values["latent"].channels
        if not (
            all(isinstance(one, Columns) and one.layer.is_open_from("scale") for one in maps)
            and [one.count for one in maps] == [channels, channels, 1]
            and all(
                one.layer.source is maps[0].layer.source and one.layer.weight.shape[1] == 1 for one in maps
            )
            and all((one.layer.stride, one.layer.padding) == (1, 0) for one in maps)
            and channels % 16 == maps[0].layer.source.channels % 16 == 0
        ):
            raise self.refusal("its maps do not come from 1x1 Conv operators on a multiple of 16 channels")
        projection = Projection(
            maps[0].layer.source,
            np.concatenate([one.layer.weight[one.span, 0, 0] for one in maps]),
            np.concatenate([one.layer.bias[one.span] for one in maps]),
        )
        return [*(layer for layer in self.layers if all(layer is not one.layer for one in maps)), projection]


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _unshuffled(values: np.ndarray) -> np.ndarray:
    _, channels, height, width = values.shape
    blocks = values.reshape(channels, height // 2, 2, width // 2, 2).transpose(0, 2, 4, 1, 3)
    return blocks.reshape(1, 4 * channels, height // 2, width // 2)
