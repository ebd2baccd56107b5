"""ONNX Runtime on the CPU: the reference backend."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime

from ccr_runtime.backends.base import Options
from ccr_runtime.backends.host import HostBackend, cpu_graph, processor_name, usable_cores
from ccr_runtime.bundle import Bundle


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
        self._inputs = [port.name for port in self._session.get_inputs()]

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return list(self._session.run(None, dict(zip(self._inputs, inputs, strict=True))))


class OrtCpuBackend(HostBackend):
    def __init__(self, bundle: Bundle, options: Options) -> None:
        self.description = f"ONNX Runtime {onnxruntime.__version__}, FP32, on {processor_name()}"
        settings = session_options(options.threads)
        settings.add_free_dimension_override_by_name("batch", 1)
        self._sessions = {
            engine: CpuSession(cpu_graph(bundle, engine), settings) for engine in bundle.manifest.engines
        }

    def infer(self, engine: str, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return self._sessions[engine](*inputs)
