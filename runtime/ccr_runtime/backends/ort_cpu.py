"""ONNX Runtime on the CPU: the reference backend."""

import copy
import os
from typing import Any

import numpy as np

from ccr_runtime.backends.base import Options
from ccr_runtime.backends.cpu_graphs import read_graph
from ccr_runtime.backends.host import processor_name, usable_cores
from ccr_runtime.backends.lanes import LaneBackend, Program
from ccr_runtime.bundle import Bundle

# Official builds upload usage events unless this is set before they start (onnxruntime/Privacy.md).
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as onnxruntime  # the one place that imports it


def session_options(threads: int | None) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors reach us as exceptions
    options.intra_op_num_threads = threads or usable_cores()
    # Each session has its own threads. Left spinning, they would take the cores from the next engine.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


class CpuSession:
    def __init__(self, graph: bytes, options: Any) -> None:
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._weights: dict[str, np.ndarray] = {}
        self.inputs = [port.name for port in self._session.get_inputs()]
        self.outputs = [port.name for port in self._session.get_outputs()]

    def with_weights(self, weights: dict[str, np.ndarray]) -> "CpuSession":
        """The same session, with these inputs fixed."""
        bound = copy.copy(self)
        bound._weights, bound.inputs = weights, [name for name in self.inputs if name not in weights]
        return bound

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return list(self._session.run(None, dict(zip(self.inputs, inputs, strict=True)) | self._weights))


class OrtCpuBackend(LaneBackend):
    def __init__(self, bundle: Bundle, options: Options) -> None:
        super().__init__(
            {name: read_graph(bundle, name, tiled=True) for name in bundle.manifest.engines}, options
        )
        self.description = f"ONNX Runtime {onnxruntime.__version__}, FP32, on {processor_name()}"

    def compile(self, onnx: bytes, threads: int) -> Program:
        settings = session_options(threads)
        settings.add_free_dimension_override_by_name("batch", 1)
        return CpuSession(onnx, settings).with_weights
