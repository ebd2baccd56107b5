"""Layers -> kernel calls: packed weights, reused scratch buffers and compile-time constants."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ccr_export.cuda.layers import Layer, Operation, Projection, Tensor
from ccr_export.cuda.tiles import Problem, Tile
from ccr_runtime.gpu.plan import WEIGHTS
from ccr_runtime.manifest import ENCODER, Manifest, translator

_ITEM_BYTES = {"u8": 1, "fp16": 2, "fp32": 4}
_TYPES = {"float16": "fp16", "float32": "fp32"}


@dataclass(frozen=True)
class Pointer:
    buffer: str
    dtype: str
    offset: int = 0
    aligned: bool = True  # to 16 bytes, which allows vector loads


@dataclass(frozen=True)
class Call:
    """A kernel with its arguments, before a tile is chosen."""

    function: str
    pointers: dict[str, Pointer | None]
    constants: dict[str, Any]
    rows_per_face: int
    gemm: Problem | None = None  # for one face

    def problem(self, batch: int) -> Problem:
        assert self.gemm is not None
        return self.gemm._replace(rows=batch * self.rows_per_face)


def fuse_call(dtype: str, channels: dict[str, int], pixels: int) -> tuple[Call, Tile]:
    """`channels` are those of the latent, the attention, the scale and the shift."""
    pointers: dict[str, Pointer | None] = {name: Pointer(name, dtype) for name in channels}
    pointers["strength"] = Pointer("strength", "fp32")
    constants = {f"{name.upper()}_CHANNELS": count for name, count in channels.items()} | {"PIXELS": pixels}
    return Call("fuse", pointers, constants, channels["latent"] * pixels), Tile(1024, 1, 1, 4, 1)


def glue_calls(manifest: Manifest) -> list[tuple[Call, Tile]]:
    """The kernels round a library's engines."""
    latent = manifest.engines[ENCODER].outputs[0]
    dtype = _TYPES[latent.dtype]
    ports = (latent, *manifest.engines[translator(manifest.order[0])].outputs)
    fuse = fuse_call(dtype, {port.name: port.shape[0] for port in ports}, latent.shape[1] * latent.shape[2])
    faces, picture = Pointer("faces", "u8"), Pointer("picture", dtype)
    on_pixels: dict[str, dict[str, Pointer | None]] = {
        "to_picture": {"faces": faces, "picture": picture},
        "to_faces": {"picture": picture, "faces": faces, "not_finite": Pointer("not_finite", "i32")},
        "gather": {
            "source": Pointer("source", "u8", aligned=False),
            "strides": Pointer("strides", "i64"),
            "faces": faces,
        },
    }
    calls = [
        Call(name, pointers, {"SIZE": manifest.size}, manifest.size**2)
        for name, pointers in on_pixels.items()
    ]
    return [fuse, *((call, Tile(256, 1, 1, 4, 1)) for call in calls)]


class Program:
    """One engine's calls, with the weights and scratch buffers that they name."""

    def __init__(self, operations: list[Operation]) -> None:
        self.weights = bytearray()
        self.scratch: dict[str, int] = {}
        self.calls: list[Call] = []
        self._homes: dict[Tensor, str] = {}
        last_use = {tensor: index for index, one in enumerate(operations) for tensor in _reads(one)}
        for index, operation in enumerate(operations):
            if isinstance(operation, Projection):
                self.calls.append(self._projection(operation))
                continue
            if operation.out.port is None:
                self._place(
                    operation.out,
                    {home for tensor, home in self._homes.items() if last_use.get(tensor, -1) >= index},
                )
            self.calls.append(self._convolution(operation))

    def _place(self, tensor: Tensor, taken: set[str]) -> None:
        names = (f"scratch{index}" for index in range(len(taken) + 1))
        home = self._homes[tensor] = next(name for name in names if name not in taken)
        size = tensor.height * tensor.width * tensor.channels * _ITEM_BYTES[tensor.dtype]
        self.scratch[home] = max(size, self.scratch.get(home, 0))

    def _pointer(self, tensor: Tensor, first_channel: int = 0) -> Pointer:
        offset = first_channel * _ITEM_BYTES[tensor.dtype]
        return Pointer(tensor.port or self._homes[tensor], tensor.dtype, offset, offset % 16 == 0)

    def _constant(self, values: np.ndarray, dtype: str, shape: tuple[int, ...] | None = None) -> Pointer:
        padding = [(0, full - used) for full, used in zip(shape or values.shape, values.shape, strict=True)]
        self.weights += bytes(-len(self.weights) % 256)
        pointer = Pointer(WEIGHTS, _TYPES[dtype], len(self.weights))
        self.weights += np.pad(values, padding).astype(dtype).tobytes()
        return pointer

    def _convolution(self, layer: Layer) -> Call:
        source, (height, width) = layer.source, layer.grid
        matrix = layer.weight.reshape(len(layer.weight), -1)
        count = len(matrix)
        whole_row = layer.unit_epsilon is not None
        columns = max(16, 1 << (count - 1).bit_length()) if whole_row else _round_up(count, 16)
        depth = _round_up(matrix.shape[1], 16 if source.channels % 16 == 0 else 32)
        residual = None
        if isinstance(layer.residual, Tensor):
            residual = self._pointer(layer.residual)
        elif layer.residual is not None:
            residual = self._constant(layer.residual, "float16")
        is_picture = layer.out.port == "picture"
        pointers = {
            "source": self._pointer(source),
            "weight": self._constant(matrix, "float16", (columns, depth)),
            "bias": self._constant(layer.bias, "float32", (columns,)),
            "scale": self._pointer(layer.scale.layer.out, layer.scale.start) if layer.scale else None,
            "shift": self._pointer(layer.shift.layer.out, layer.shift.start) if layer.shift else None,
            "residual": residual,
            "out": self._pointer(layer.out),
            "faces": Pointer("faces", "u8") if is_picture else None,
            "not_finite": Pointer("not_finite", "i32") if is_picture else None,
        }
        constants = {
            "HEIGHT": source.height,
            "WIDTH": source.width,
            "CHANNELS": source.channels,
            "OUT_HEIGHT": height,
            "OUT_WIDTH": width,
            "COLUMNS": count,
            "DEPTH": depth,
            "SIDE": layer.weight.shape[1],
            "STRIDE": layer.stride,
            "PADDING": layer.padding,
            "DILATION": layer.dilation,
            "STYLE_STRIDE": layer.scale.layer.out.channels if layer.scale else 0,
            "SHUFFLE": layer.shuffle,
            "SHARED_RESIDUAL": isinstance(layer.residual, np.ndarray),
            "SLOPE": layer.slope,
            "UNIT_EPSILON": layer.unit_epsilon,
        }
        gemm = Problem(0, columns, depth, source.channels, "unit" if whole_row else "conv")
        return Call("convolve", pointers, constants, height * width, gemm)

    def _projection(self, projection: Projection) -> Call:
        source = projection.source
        rows, depth = projection.weight.shape
        pixels, columns = source.height * source.width, rows // 2
        pointers: dict[str, Pointer | None] = {
            "source": self._pointer(source),
            "weight": self._constant(projection.weight, "float16", (rows + 15, depth)),
            "bias": self._constant(projection.bias, "float32"),
            "strength": Pointer("strength", "fp32"),
            "latent": Pointer("latent", "fp16"),
            "attention": Pointer("attention", "fp16"),
        }
        constants = {"PIXELS": pixels, "COLUMNS": columns, "DEPTH": depth}
        return Call(
            "project_and_fuse", pointers, constants, pixels, Problem(0, columns, depth, depth, "fuse")
        )


def _reads(operation: Operation) -> list[Tensor]:
    tensors = [operation.source]
    if isinstance(operation, Layer):
        if isinstance(operation.residual, Tensor):
            tensors.append(operation.residual)
        if operation.scale:
            tensors.append(operation.scale.layer.out)
    return tensors


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step
