"""The forms in which a bundle holds an engine for the CPU."""

import io
import math
from dataclasses import dataclass, field

import numpy as np

from ccr_runtime.backends.host import CPU_TARGET, cpu_graph
from ccr_runtime.bundle import Bundle

INT8_TARGET = "int8"
TILED = "winograd-1"  # the `library` of a build whose wide convolutions are Winograd matrix products
CHANNELS_LAST = ".nhwc"  # ends the name of a port that is N,H,W,C
TRANSFORM = ".transform"  # ends the name of the matrix that turns stored taps into Winograd weights
_CACHE_LINE = 64


@dataclass(frozen=True)
class Graph:
    """ONNX for one face. It takes the engine's float32 inputs, and then `weights`."""

    onnx: bytes
    weights: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class StoredGraph:
    content: bytes
    tiled: bool
    int8: bool = False

    def unpack(self) -> Graph:
        if not self.tiled:
            return Graph(self.content)
        arrays = dict(np.load(io.BytesIO(self.content), allow_pickle=False))
        onnx = arrays.pop("graph").tobytes()
        weights = {name: values.astype(np.float32) for name, values in arrays.items() if "." not in name}
        for name, values in weights.items():
            if name + TRANSFORM in arrays:
                weights[name] = _transformed(arrays[name + TRANSFORM], values)
        return Graph(onnx, weights)


def read_graph(bundle: Bundle, engine: str, *, tiled: bool, int8: bool = False) -> StoredGraph:
    """The fastest form that the bundle has, of those allowed."""
    for target in (INT8_TARGET, CPU_TARGET) if int8 else (CPU_TARGET,):
        for library in (TILED, "") if tiled else ("",):
            if build := bundle.find_build(target, engine, library):
                return StoredGraph(bundle.read(build.file), library == TILED, target == INT8_TARGET)
    return StoredGraph(cpu_graph(bundle, engine), tiled=False)


def _transformed(transform: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """(position, tap) @ (input, tap, output) -> flat (position, input, output), aligned for vector loads."""
    shape = len(transform), len(taps), taps.shape[2]
    size = 4 * math.prod(shape)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    weights = memory[start : start + size].view(np.float32).reshape(shape)
    np.matmul(transform, taps, out=weights.swapaxes(0, 1))
    return weights.ravel()
