"""OpenVINO on the CPU: BF16 where the processor has it, and the bundle's INT8 graphs if it has them."""

import sys
import threading
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from ccr_runtime.backends.base import LOW_PRECISION_FLOOR_DB, Options
from ccr_runtime.backends.cpu_graphs import read_graph
from ccr_runtime.backends.host import processor_name, usable_cores
from ccr_runtime.backends.lanes import LaneBackend, Program
from ccr_runtime.bundle import Bundle

_CONVERTER = "openvino.tools.ovc"


def import_openvino() -> Any:
    """The package without its model converter, whose import sends a usage event over the network."""
    if "openvino" in sys.modules:
        return import_module("openvino")
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]  # the package takes the ImportError in its stride
    try:
        package = import_module("openvino")
    finally:
        del sys.modules[_CONVERTER]
    vars(package).setdefault("__getattr__", _converter_on_demand)
    return package


def _converter_on_demand(name: str) -> object:
    """An app that shares our process still finds `openvino.convert_model`."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return import_module(_CONVERTER).convert_model


openvino = import_openvino()
# Each Core swaps the thread's signal stack. Two freed out of order leave a dead one, and Ctrl-C crashes.
_shared_core = cache(openvino.Core)


def native_precision(core: Any) -> str:
    return "bf16" if "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") else "f32"


class _Request:
    def __init__(self, compiled: Any, weights: dict[str, np.ndarray]) -> None:
        self.inputs = [port.any_name for port in compiled.inputs if port.any_name not in weights]
        self.outputs = [port.any_name for port in compiled.outputs]
        self._shapes = [tuple(port.shape) for port in compiled.outputs]
        self._request = compiled.create_infer_request()
        self._running = threading.Lock()
        self._weights = weights  # the request only borrows their memory
        for name, values in weights.items():
            self._request.set_tensor(name, openvino.Tensor(values, shared_memory=True))

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        outputs = [np.empty(shape, np.float32) for shape in self._shapes]
        with self._running:
            for index, values in enumerate(outputs):
                self._request.set_output_tensor(index, openvino.Tensor(values, shared_memory=True))
            self._request.infer(inputs, share_inputs=True, share_outputs=True)
        return outputs


class OpenVinoBackend(LaneBackend):
    def __init__(self, bundle: Bundle, options: Options) -> None:
        self._core = _shared_core()
        self._precision = native_precision(self._core)
        # Winograd's transforms magnify rounding, which FP32 can spare and BF16 cannot.
        tiled = self._precision == "f32"
        graphs = {
            engine: read_graph(bundle, engine, tiled=tiled, int8=options.int8)
            for engine in bundle.manifest.engines
        }
        super().__init__(graphs, options)
        arithmetic = "FP32" if tiled else "BF16"
        if any(graph.int8 for graph in graphs.values()):
            arithmetic = f"INT8 and {arithmetic}"
        if arithmetic != "FP32":
            self.floor_db = LOW_PRECISION_FLOOR_DB
        self.description = (
            f"OpenVINO {openvino.__version__.split('-')[0]}, {arithmetic}, on {processor_name()}"
        )

    def compile(self, onnx: bytes, threads: int) -> Program:
        model = self._core.read_model(onnx)
        batched = [
            port for port in model.inputs if port.partial_shape.is_dynamic and len(port.partial_shape) > 1
        ]
        if batched:
            model.reshape({port: [1, *list(port.partial_shape)[1:]] for port in batched})
        settings = {
            "INFERENCE_PRECISION_HINT": self._precision,  # left alone, it is FP16 on ARM
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": 1,
        }
        if threads < usable_cores():
            settings["ENABLE_CPU_PINNING"] = False  # or every lane would take the same first cores
        if "TBB_PARTITIONER" in self._core.get_property("CPU", "SUPPORTED_PROPERTIES"):
            settings["TBB_PARTITIONER"] = "AUTO"  # a core that waits for the other's cache hands work over
        return partial(_Request, self._core.compile_model(model, "CPU", settings))
