"""Rewrite an engine so that its wide convolutions are Winograd matrix products.

A feature map becomes a table with one row of channels per pixel, in any order. The order is known at
export, so padding, tiles, dilation, pixel shuffles and crops all end in the indices of one Gather.
Operators with no rule here get their inputs back in N,C,H,W and stay as they are.
"""

import io
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import NodeProto

from ccr_export.onnx_builder import Builder, Source, attributes, float_port, is_plain_convolution
from ccr_export.winograd import Tiling, transforms
from ccr_runtime.backends.cpu_graphs import CHANNELS_LAST, TRANSFORM

# Below these, the transforms or the reading of the larger weights cost more than the products save.
MIN_CHANNELS = 64
MIN_TILES = 16
STRIP_BYTES = 2_500_000  # larger maps go in strips, so that their transformed tiles stay in cache
MIN_STRIP_TILES = 128  # each strip reads all the weights again

_ELEMENTWISE = ("Add", "Cast", "Div", "LeakyRelu", "Mul", "Neg", "Relu", "Sigmoid", "Sub")


@dataclass(frozen=True, eq=False)
class Table:
    tensor: str  # rows, channels
    rows: int
    channels: int
    index: np.ndarray  # H,W: each pixel's row. Pixels may share a row, and some rows belong to none.


def tiled_graph(model: bytes) -> bytes | None:
    """The archive that `ccr_runtime.backends.cpu_graphs` reads, or None for a graph too narrow to gain."""
    rewriter = _Rewriter(Source(model))
    if not rewriter.has_wide_port():
        return None
    buffer = io.BytesIO()
    graph = np.frombuffer(rewriter.rewrite(), np.uint8)
    np.savez(buffer, allow_pickle=False, graph=graph, **rewriter.arrays)
    return buffer.getvalue()


def tiling_of(source: Source, node: NodeProto) -> Tiling | None:
    """The tiles for a convolution that gains from them."""
    if not is_plain_convolution(source, node):
        return None
    settings = attributes(node)
    outputs, inputs, *kernel = source.shapes[node.input[1]]
    geometry = (
        source.shapes[node.output[0]][2:],
        kernel,
        settings.get("strides", [1]),
        settings.get("dilations", [1]),
        settings.get("pads", [0]),
    )
    if any(len(set(sizes)) > 1 for sizes in geometry):
        return None
    tiling = Tiling(*(sizes[0] for sizes in geometry))
    fits = (tiling.kernel, tiling.stride) in ((3, 1), (2, 1)) or (
        (tiling.kernel, tiling.stride, tiling.dilation) == (4, 2, 1)
    )
    gains = min(inputs * tiling.stride**2, outputs) >= MIN_CHANNELS and tiling.count >= MIN_TILES
    if not fits or not gains:
        return None
    # Larger tiles have larger weights. With few tiles, reading them takes longer than using them.
    return tiling if inputs * tiling.stride**2 <= 8 * tiling.count else replace(tiling, tile=2)


def _reading_order(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(shape[0] * shape[1]).reshape(shape)


class _Rewriter:
    def __init__(self, source: Source) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._source = source
        self._shapes = source.shapes
        self._graph = Builder(source, "tiled")
        self._inputs = {port.name: port for port in source.graph.input}
        self._tables: dict[str, Table] = {}
        self._tables_only: set[str] = set()  # maps that have no N,C,H,W tensor yet
        self._depth_first: set[str] = set()  # maps whose channels were reordered for a pixel shuffle

    def has_wide_port(self) -> bool:
        return any(
            self._is_wide(port.name) for port in (*self._source.graph.input, *self._source.graph.output)
        )

    def rewrite(self) -> bytes:
        for name in filter(self._is_wide, list(self._inputs)):
            _, channels, height, width = self._shapes[name]
            self._inputs[name] = float_port(name + CHANNELS_LAST, (1, height, width, channels))
            self._define(name, self._from_channels_last(name + CHANNELS_LAST, name))
        rules = dict.fromkeys(_ELEMENTWISE, self._elementwise) | {
            "AveragePool": self._pool,
            "Conv": self._convolve,
            "DepthToSpace": self._shuffle,
            "Gemm": self._dense,
            "ReduceMean": self._average,
            "Resize": self._enlarge,
            "Slice": self._crop,
            "Split": self._split,
        }
        for node in self._source.graph.node:
            if not (node.op_type in rules and rules[node.op_type](node)):
                for name in node.input:
                    self._restore(name)
                self._graph.nodes.append(node)
        outputs = [
            self._output(port.name) if port.name in self._tables_only or self._is_wide(port.name) else port
            for port in self._source.graph.output
        ]
        return self._graph.finish(list(self._inputs.values()), outputs)

    def _is_map(self, name: str) -> bool:
        shape = self._shapes.get(name, ())
        return len(shape) == 4 and shape[0] == 1 and shape[2:] != (1, 1)

    def _is_wide(self, name: str) -> bool:
        return self._is_map(name) and self._shapes[name][1] >= MIN_CHANNELS

    def _define(self, name: str, table: Table) -> bool:
        self._tables[name] = table
        self._tables_only.add(name)
        return True

    def _from_channels_last(self, tensor: str, name: str) -> Table:
        _, channels, height, width = self._shapes[name]
        rows = self._graph.reshape(tensor, height * width, channels)
        return Table(rows, height * width, channels, _reading_order((height, width)))

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            moved = self._graph.add("Transpose", name, perm=[0, 2, 3, 1])
            self._tables[name] = self._from_channels_last(moved, name)
        return self._tables[name]

    def _weights(self, values: np.ndarray, transform: np.ndarray | None = None) -> str:
        """Weights are inputs, so that all domains share one compiled graph and all lanes one copy of them."""
        name = f"weights{len(self._inputs)}"
        self.arrays[name] = np.ascontiguousarray(values)
        if transform is None:
            self._inputs[name] = float_port(name, values.shape)
            return name
        self.arrays[name + TRANSFORM] = transform  # applied at load: it makes them four times the size
        # For an input of known size, OpenVINO would fill memory of its own that it never reads.
        self._inputs[name] = float_port(name, ["length"])
        return self._graph.reshape(name, len(transform), len(values), values.shape[2])

    def _gather(self, tensor: str, rows: np.ndarray) -> str:
        return self._graph.add("Gather", tensor, rows.astype(np.int32).ravel(), axis=0)

    def _arranged(self, table: Table, index: np.ndarray, rows: int) -> Table:
        if table.rows == rows and np.array_equal(table.index, index):
            return table
        picks = np.zeros(rows, int)
        picks[index] = table.index
        return Table(self._gather(table.tensor, picks), rows, table.channels, index)

    def _in_reading_order(self, table: Table) -> Table:
        return self._arranged(table, _reading_order(table.index.shape), table.index.size)

    def _channels_last(self, name: str, output: str = "") -> str:
        table = self._in_reading_order(self._table(name))
        return self._graph.reshape(table.tensor, 1, *table.index.shape, table.channels, output=output)

    def _restore(self, name: str) -> None:
        if name in self._tables_only:
            self._tables_only.remove(name)
            self._graph.add("Transpose", self._channels_last(name), perm=[0, 3, 1, 2], output=name)

    def _output(self, name: str) -> onnx.ValueInfoProto:
        _, channels, height, width = self._shapes[name]
        return float_port(self._channels_last(name, name + CHANNELS_LAST), (1, height, width, channels))

    def _convolve(self, node: NodeProto) -> bool:
        source, name, settings = self._source, node.output[0], attributes(node)
        tiling = tiling_of(source, node)
        pointwise = (
            is_plain_convolution(source, node)
            and self._is_map(name)
            and (node.input[0] in self._tables or self._is_wide(name))
            and self._shapes[node.input[1]][2:] == (1, 1)
            and set(settings.get("strides", [1])) == {1}
            and not any(settings.get("pads", []))
        )
        if not tiling and not pointwise:
            return False
        order = self._channel_order(name)
        weight, *biases = (source.value(constant)[order] for constant in node.input[1:])
        table = self._table(node.input[0])
        if tiling:
            table = self._winograd(table, tiling, weight)
        else:
            if len(weight) > table.channels:  # ordering it for an output is cheaper now than once it is wider
                table = self._tables[node.input[0]] = self._in_reading_order(table)
            product = self._graph.add("MatMul", table.tensor, self._weights(weight[:, :, 0, 0].T))
            table = replace(table, tensor=product, channels=len(weight))
        for bias in biases:
            table = replace(table, tensor=self._graph.add("Add", table.tensor, self._weights(bias)))
        return self._define(name, table)

    def _channel_order(self, name: str) -> np.ndarray:
        """Ahead of a pixel shuffle, put each new pixel's channels together: then nothing has to move."""
        order, readers = np.arange(self._shapes[name][1]), self._source.readers[name]
        is_output = any(port.name == name for port in self._source.graph.output)
        if [reader.op_type for reader in readers] != ["DepthToSpace"] or is_output:
            return order
        self._depth_first.add(name)
        settings = attributes(readers[0])
        return (
            order.reshape(-1, settings["blocksize"] ** 2).T.ravel()
            if settings.get("mode") == b"CRD"
            else order
        )

    def _winograd(self, table: Table, tiling: Tiling, weight: np.ndarray) -> Table:
        graph, matrices = self._graph, transforms(tiling.tile, tiling.taps)
        taps, positions = tiling.arrange(weight), len(matrices.input)
        inputs, _, outputs = taps.shape
        weights = self._weights(taps, matrices.kernel)

        strips = -(-4 * positions * tiling.count * max(inputs, outputs) // STRIP_BYTES)
        strips = min(strips, max(1, tiling.count // MIN_STRIP_TILES))
        tiles = -(-tiling.count // strips) | 1  # an even count puts a product's rows in the same cache sets
        strips = -(-tiling.count // tiles)
        filler = ((0, 0), (0, strips * tiles - tiling.count), (0, 0))
        patches = np.pad(tiling.patches(table.index, outside=table.rows), filler, constant_values=table.rows)
        padded = graph.add("Concat", table.tensor, np.zeros((1, table.channels), np.float32), axis=0)
        results = []
        for strip in np.split(patches, strips, axis=1):
            x = graph.add("MatMul", matrices.input, graph.reshape(self._gather(padded, strip), positions, -1))
            x = graph.add("MatMul", graph.reshape(x, positions, tiles, inputs), weights)
            results.append(graph.add("MatMul", matrices.output, graph.reshape(x, positions, -1)))
        joined = graph.add("Concat", *results, axis=0) if strips > 1 else results[0]
        tile, position = tiling.outputs()
        index = (tile // tiles * tiling.tile**2 + position) * tiles + tile % tiles
        rows = strips * tiling.tile**2 * tiles
        return Table(graph.reshape(joined, rows, outputs), rows, outputs, index)

    def _dense(self, node: NodeProto) -> bool:
        source = self._source
        inputs = [
            self._weights(source.value(name)) if source.is_constant(name) else name for name in node.input
        ]
        self._graph.add("Gemm", *inputs, output=node.output[0], **attributes(node))
        return True

    def _operand(self, name: str, order: Table) -> str:
        if not self._is_map(name):
            return self._graph.reshape(name, 1, -1)
        if not self._source.is_constant(name):
            return self._arranged(self._table(name), order.index, order.rows).tensor
        pixels = self._source.value(name)[0].transpose(1, 2, 0)
        rows = np.zeros((order.rows, pixels.shape[2]), pixels.dtype)
        rows[order.index] = pixels
        return self._weights(rows)

    def _elementwise(self, node: NodeProto) -> bool:
        _, channels, *sides = self._shapes[node.output[0]] if self._is_map(node.output[0]) else (0, 0)
        tables = [self._tables[name] for name in node.input if name in self._tables_only]
        shapes = [(1,) * (4 - len(self._shapes[name])) + self._shapes[name] for name in node.input]
        if not tables or any(list(shape[2:]) not in (sides, [1, 1]) for shape in shapes):
            return False
        if any(
            list(shape[2:]) == sides and not self._is_map(name)
            for name, shape in zip(node.input, shapes, strict=True)
        ):
            return False
        unshared = [table for table in tables if np.bincount(table.index.ravel()).max() == 1]
        order = unshared[-1] if unshared else self._in_reading_order(tables[0])
        operands = [self._operand(name, order) for name in node.input]
        result = self._graph.add(node.op_type, *operands, **attributes(node))
        return self._define(node.output[0], Table(result, order.rows, channels, order.index))

    def _parts(self, table: Table, count: int) -> Table:
        """The same memory, with each row cut into `count` rows. The index names each pixel's first part."""
        rows, channels = table.rows * count, table.channels // count
        return Table(self._graph.reshape(table.tensor, rows, channels), rows, channels, table.index * count)

    def _shuffle(self, node: NodeProto) -> bool:
        if node.input[0] not in self._depth_first:
            return False
        block = attributes(node)["blocksize"]
        table = self._parts(self._tables[node.input[0]], block**2)
        index = table.index[:, None, :, None] + _reading_order((block, block))[:, None, :]
        return self._define(node.output[0], replace(table, index=index.reshape(len(index) * block, -1)))

    def _split(self, node: NodeProto) -> bool:
        equal = len({self._shapes[name] for name in node.output}) == 1
        if node.input[0] not in self._tables_only or attributes(node).get("axis") != 1 or not equal:
            return False
        table = self._parts(self._tables[node.input[0]], len(node.output))
        for part, name in enumerate(node.output):
            self._define(name, self._in_reading_order(replace(table, index=table.index + part)))
        return True

    def _crop(self, node: NodeProto) -> bool:
        name, *bounds = node.input
        if name not in self._tables_only or len(bounds) < 3 or not all(map(self._source.is_constant, bounds)):
            return False
        starts, ends, axes, *steps = (self._source.value(bound).tolist() for bound in bounds)
        if not set(axes) <= {2, 3}:
            return False
        window = [slice(None), slice(None)]
        for axis, *limits in zip(axes, starts, ends, *steps, strict=True):
            window[axis - 2] = slice(*limits)
        table = replace(self._tables[name], index=self._tables[name].index[tuple(window)])
        if self._is_map(node.output[0]):
            return self._define(node.output[0], table)
        self._graph.reshape(self._gather(table.tensor, table.index), 1, -1, 1, 1, output=node.output[0])
        return True

    def _enlarge(self, node: NodeProto) -> bool:
        settings, table = attributes(node), self._tables.get(node.input[0])
        rounding = [settings.get(key) for key in ("mode", "coordinate_transformation_mode", "nearest_mode")]
        if not table or rounding != [b"nearest", b"asymmetric", b"floor"]:
            return False
        if self._shapes[node.output[0]] != (1, table.channels, *(2 * side for side in table.index.shape)):
            return False
        return self._define(node.output[0], replace(table, index=table.index.repeat(2, 0).repeat(2, 1)))

    def _pool(self, node: NodeProto) -> bool:
        settings, table = attributes(node), self._tables.get(node.input[0])
        halves = settings["kernel_shape"] == settings.get("strides") == [2, 2]
        if not table or not halves or any(settings.get("pads", [])) or any(np.mod(table.index.shape, 2)):
            return False
        corners = np.stack([table.index[y::2, x::2] for y in (0, 1) for x in (0, 1)])
        gathered = self._graph.reshape(self._gather(table.tensor, corners), 4, -1)
        mean = self._graph.add("MatMul", np.full((1, 4), 0.25, np.float32), gathered)
        if not self._is_map(node.output[0]):
            return False
        return self._define(node.output[0], self._from_channels_last(mean, node.output[0]))

    def _average(self, node: NodeProto) -> bool:
        table = self._tables.get(node.input[0])
        if not table or self._shapes[node.output[0]] != (1, table.channels, 1, 1):
            return False
        shares = np.bincount(table.index.ravel(), minlength=table.rows) / table.index.size
        mean = self._graph.add("MatMul", shares[None].astype(np.float32), table.tensor)
        self._graph.reshape(mean, 1, -1, 1, 1, output=node.output[0])
        return True
