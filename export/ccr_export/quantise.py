"""Putting chosen convolutions of one engine into INT8, as QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from onnx import NodeProto

from ccr_export.onnx_builder import Builder, Source, attributes, float_port, is_plain_convolution

# Without VNNI, x86 adds pairs of products in 16 bits, which saturate unless the weights leave a bit free.
WEIGHT_LEVELS = 63
HEADROOM = 1.25  # over the calibration's range, for the faces that it did not see
MIN_CHANNELS = 16


@dataclass
class Range:
    """What calibration saw of a convolution's input, per channel."""

    low: np.ndarray
    high: np.ndarray
    total: np.ndarray  # of the samples' means
    samples: int = 0


class Quantiser:
    def __init__(self, model: bytes) -> None:
        self._source = source = Source(model)
        self._layers = {
            node.output[0]: node
            for node in source.graph.node
            if is_plain_convolution(source, node) and min(source.shapes[node.input[1]][:2]) >= MIN_CHANNELS
        }
        self._taps = list(dict.fromkeys(node.input[0] for node in self._layers.values()))
        self._ranges: dict[str, Range] = {}
        self.work = {
            name: prod(source.shapes[node.input[1]]) * prod(source.shapes[name][2:])
            for name, node in self._layers.items()
        }
        """The multiply-adds of each layer that could be quantised."""

    def tapped(self) -> bytes:
        """The float graph. After its own outputs come the ones for `observe`."""
        source, graph = self._source, Builder(self._source, "tap")
        graph.nodes.extend(source.graph.node)
        taps = [float_port(graph.add("Identity", name), source.shapes[name]) for name in self._taps]
        return graph.finish(source.graph.input, [*source.graph.output, *taps])

    def observe(self, outputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Note one run of `tapped`, and return the engine's own outputs."""
        own = len(self._source.graph.output)
        for name, values in zip(self._taps, outputs[own:], strict=True):
            planes = values.reshape(values.shape[1], -1)
            if name not in self._ranges:
                self._ranges[name] = Range(*np.zeros((3, len(planes)), np.float32))
            seen = self._ranges[name]
            seen.low = np.minimum(seen.low, planes.min(axis=1))
            seen.high = np.maximum(seen.high, planes.max(axis=1))
            seen.total += planes.mean(axis=1)
            seen.samples += 1
        return outputs[:own]

    def graph(self, layers: Collection[str]) -> bytes:
        source, graph = self._source, Builder(self._source, "int8")
        for node in source.graph.node:
            if node.output[0] in layers:
                self._quantise(graph, node)
            else:
                graph.nodes.append(node)
        return graph.finish(source.graph.input, source.graph.output)

    def _quantise(self, graph: Builder, node: NodeProto) -> None:
        seen = self._ranges[node.input[0]]
        weight, *biases = (self._source.value(name).astype(np.float32) for name in node.input[1:])
        # The input has one step for all channels, so the widest hand part of their range to the weights.
        reach = np.maximum(-seen.low, seen.high) + 1e-12
        share = np.sqrt(np.maximum(reach / reach.max(), 0.1))
        weight *= share[:, None, None]
        low, high = HEADROOM * (seen.low / share).min(), HEADROOM * (seen.high / share).max()
        step = np.array(max(high - low, 1e-6) / 255, np.float32)
        zero = np.array(np.rint(-low / step), np.uint8)

        weight_step = np.maximum(np.abs(weight).max(axis=(1, 2, 3)), 1e-12) / np.float32(WEIGHT_LEVELS)
        levels = np.rint(weight / weight_step[:, None, None, None])
        # Rounded weights shift each output's mean, which the bias can take back.
        lost = (weight - levels * weight_step[:, None, None, None]).sum(axis=(2, 3))
        bias = sum(biases, lost @ (seen.total / seen.samples / share))

        x = graph.add("Mul", node.input[0], (1 / share)[None, :, None, None])
        x = graph.add("DequantizeLinear", graph.add("QuantizeLinear", x, step, zero), step, zero)
        centre = np.zeros(len(weight), np.int8)
        kernel = graph.add("DequantizeLinear", levels.astype(np.int8), weight_step, centre, axis=0)
        graph.add("Conv", x, kernel, bias, output=node.output[0], **attributes(node))
