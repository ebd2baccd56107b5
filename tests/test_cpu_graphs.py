"""The Winograd form of a graph computes what the graph does."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from ccr_export.onnx_builder import float_port
from ccr_export.tiled_graph import tiled_graph
from ccr_runtime.backends.cpu_graphs import CHANNELS_LAST, StoredGraph
from ccr_runtime.backends.ort_cpu import CpuSession, session_options

CHANNELS = 64


class Net:
    """A graph from `x`, with random weights."""

    def __init__(self, side, channels=CHANNELS):
        self.random = np.random.default_rng(side)
        self.x = self.random.standard_normal((1, channels, side, side), np.float32)
        self.nodes, self.constants = [], []

    def add(self, operator, *inputs, **settings):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                self.constants.append(numpy_helper.from_array(np.array(value), f"c{len(self.constants)}"))
            names.append(value if isinstance(value, str) else self.constants[-1].name)
        self.nodes.append(helper.make_node(operator, names, [f"n{len(self.nodes)}"], **settings))
        return self.nodes[-1].output[0]

    def conv(self, x, kernel=3, outputs=CHANNELS, stride=1, dilation=1, padding=1, group=1):
        weight = self.random.standard_normal((outputs, CHANNELS // group, kernel, kernel), np.float32) / (
            8 * kernel
        )
        bias = self.random.standard_normal(outputs, np.float32)
        geometry = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [padding] * 4}
        return self.add("Conv", x, weight, bias, group=group, **geometry)

    def serialise(self, output):
        ports = [float_port("x", self.x.shape)], [float_port(output, [1, None, None, None])]
        graph = helper.make_graph(self.nodes, "net", *ports, self.constants)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10
        ).SerializeToString()

    def check(self, output, winograd_layers):
        plain = self.serialise(output)
        (expected,) = CpuSession(plain, session_options(1))(self.x)
        graph = StoredGraph(tiled_graph(plain), tiled=True).unpack()
        session = CpuSession(graph.onnx, session_options(1)).with_weights(graph.weights)
        (result,) = session(np.ascontiguousarray(self.x.transpose(0, 2, 3, 1)))
        if session.outputs[0].endswith(CHANNELS_LAST):
            result = result.transpose(0, 3, 1, 2)
        np.testing.assert_allclose(result, expected, atol=2e-4)
        assert (
            sum(weight.ndim == 1 and weight.size > 1000 for weight in graph.weights.values())
            == winograd_layers
        )


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    side=st.integers(32, 41),
    geometry=st.sampled_from([(3, 1, 1), (3, 1, 2), (3, 1, 3), (3, 1, 4), (2, 1, 1), (4, 2, 1)]),
    padding=st.integers(0, 4),
)
def test_convolutions_of_any_size_and_padding(side, geometry, padding):
    net, (kernel, stride, dilation) = Net(side), geometry
    first = net.add("Relu", net.conv("x"))
    net.check(net.conv(first, kernel, 72, stride, dilation, padding), winograd_layers=2)


def test_a_large_map_goes_in_strips():
    net = Net(130)
    net.check(net.conv(net.conv("x")), winograd_layers=2)


@pytest.mark.parametrize("mode", ["CRD", "DCR"])
def test_shuffles_crops_and_enlargements_move_only_indices(mode):
    net = Net(17)
    shuffled = net.add("DepthToSpace", net.conv("x", 2, 4 * CHANNELS), blocksize=2, mode=mode)
    cropped = net.add("Slice", shuffled, [1, 1], [-1, -1], [2, 3])
    nearest = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    enlarged = net.add("Resize", "x", "", np.float32([1, 1, 2, 2]), **nearest)
    centred = net.add("Sub", enlarged, net.add("ReduceMean", cropped, [2, 3]))
    total = net.add("Add", net.conv(cropped), centred)
    net.check(net.add("AveragePool", total, kernel_shape=[2, 2], strides=[2, 2]), winograd_layers=2)


def test_operators_without_a_rule_stay_as_they_are():
    net = Net(16)
    gate = net.add("Sigmoid", net.conv("x", 1, 1, padding=0))
    x = net.add("Mul", net.add("Softmax", net.conv("x"), axis=2), gate)
    x = net.add("Add", net.conv(x, group=2), net.conv("x", dilation=2, padding=2))
    x = net.add("Mul", x, net.random.random((1, 1, 16, 1), np.float32))
    net.check(net.conv(net.conv(x, 5, padding=2), stride=2), winograd_layers=2)


def test_a_narrow_graph_is_left_alone():
    net = Net(32, channels=8)
    assert tiled_graph(net.serialise(net.add("Relu", "x"))) is None
