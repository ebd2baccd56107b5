"""The face detector for bundles: MTCNN (Zhang et al., 2016), from the `mtcnn` package's weights to ONNX.

Each network takes RGB N,3,H,W on the 0..255 scale. Its one output holds, along axis 1, the face logit, four
box offsets and, for `onet`, the x and then the y of five landmarks, all as fractions of the window's side.
"""

import hashlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ccr_runtime.errors import BundleError, needs_extra

Weights = np.ndarray


@dataclass(frozen=True)
class _Network:
    sha256: str
    side: int | None
    """The input's side, or None for the fully convolutional first stage."""
    pools: tuple[tuple[int, int] | None, ...]
    """After each convolution: a max pool's window, and its padding at the bottom and right."""


_NETWORKS = {
    "pnet": _Network(
        "ea6b0c3e685ebee3165326ad6484acc95f2ef78f1c94fbf40a55704fa989f7b5", None, ((2, 1), None, None)
    ),
    "rnet": _Network(
        "cb00e6460f3c98b0bfafaba3c0a0ded4bdf6e62cee7174d969e8670d7e757fee", 24, ((3, 1), (3, 0), None)
    ),
    "onet": _Network(
        "94f6ea2f4cf985275ee958cdd762d17b6009348a4fb9d8c6be39ba73ffd22ca3",
        48,
        ((3, 1), (3, 0), (2, 0), None),
    ),
}


def detector_files() -> dict[str, bytes]:
    """The three networks as ONNX files, each with the package's licence in its metadata."""
    with needs_extra("export"):
        import joblib

        # Importing `mtcnn` itself would import TensorFlow.
        package = distribution("mtcnn")
    licence = package.read_text("LICENSE") or package.read_text("licenses/LICENSE") or ""
    files = {}
    for name, network in _NETWORKS.items():
        stored = Path(str(package.locate_file(f"mtcnn/assets/weights/{name}.lz4"))).read_bytes()
        # These files are pickles, so nothing but the known bytes is ever loaded.
        if hashlib.sha256(stored).hexdigest() != network.sha256:
            raise BundleError(
                f"mtcnn's {name} weights are not those of release 1.0.0: reinstall mtcnn==1.0.0"
            )
        files[name] = _build(name, network, iter(joblib.load(io.BytesIO(stored))), licence)
    return files


class _Chain:
    """A graph in which each node reads the one before."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.last = "pixels"

    def add(self, operator: str, *weights: Weights, **attributes: Any) -> None:
        output = f"{operator.lower()}{len(self.nodes)}"
        constants = [
            numpy_helper.from_array(np.ascontiguousarray(values, np.float32), f"{output}.{index}")
            for index, values in enumerate(weights)
        ]
        inputs = [self.last, *(constant.name for constant in constants)]
        self.nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        self.constants += constants
        self.last = output

    def convolve(self, kernel: Weights, bias: Weights) -> None:
        """`kernel` is in Keras's order: height, width, inputs, outputs."""
        self.add("Conv", kernel.transpose(3, 2, 0, 1), bias, kernel_shape=kernel.shape[:2])


def _build(name: str, network: _Network, weights: Iterator[Weights], licence: str) -> bytes:
    chain = _Chain()
    for index, pool in enumerate(network.pools):
        kernel, bias = next(weights), next(weights)
        if index == 0:
            # Folds in the input's scaling, (pixels - 127.5) / 128.
            kernel, bias = kernel / 128, bias - kernel.sum((0, 1, 2)) * (127.5 / 128)
        chain.convolve(kernel, bias)
        chain.add("PRelu", next(weights).reshape(-1, 1, 1))
        if pool:
            window, padding = pool
            chain.add("MaxPool", kernel_shape=[window] * 2, strides=[2, 2], pads=[0, 0, padding, padding])
    if network.side:
        # The dense layer reads a 3x3 map column by column; as a convolution it needs no reshaping.
        dense, bias = next(weights), next(weights)
        chain.convolve(dense.reshape(3, 3, -1, len(bias)).transpose(1, 0, 2, 3), bias)
        chain.add("PRelu", next(weights).reshape(-1, 1, 1))

    *regressions, classes, class_bias = weights
    kernels = [classes[..., 1:] - classes[..., :1], *regressions[::2]]
    bias = np.concatenate([class_bias[1:] - class_bias[:1], *regressions[1::2]])
    chain.convolve(np.concatenate(kernels, axis=-1).reshape(1, 1, -1, len(bias)), bias)

    sides: list[int | str] = [network.side] * 2 if network.side else ["height", "width"]
    cells: list[int | str] = [1, 1] if network.side else ["rows", "columns"]
    graph = helper.make_graph(
        chain.nodes,
        name,
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", 3, *sides])],
        [helper.make_tensor_value_info(chain.last, TensorProto.FLOAT, ["batch", len(bias), *cells])],
        chain.constants,
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    helper.set_model_props(model, {"source": "https://github.com/ipazc/mtcnn", "licence": licence})
    return bytes(model.SerializeToString())
