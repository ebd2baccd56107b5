"""Batches of aligned faces, on the host or on a GPU."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ccr_runtime.errors import UsageError


@dataclass(slots=True)
class GpuFaces:
    """A view of an app's uint8 N,H,W,3 GPU array, which it keeps alive."""

    owner: object
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None when dense
    stream: int | None  # None when nobody said which stream writes the array
    read_only: bool

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "GpuFaces":
        start, stop, _ = rows.indices(len(self))
        if stop - start == len(self):
            return self
        stride = (self.strides or dense_strides(self.shape))[0]
        return replace(self, address=self.address + start * stride, shape=(stop - start, *self.shape[1:]))


Faces = np.ndarray | GpuFaces


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1


def overlap(first: Faces, second: Faces) -> bool:
    """Whether two batches on the same device may share memory."""
    if isinstance(first, GpuFaces) and isinstance(second, GpuFaces):
        (low, high), (other_low, other_high) = _bounds(first), _bounds(second)
        return low <= other_high and other_low <= high
    return np.may_share_memory(first, second)


def _bounds(faces: GpuFaces) -> tuple[int, int]:
    if faces.strides is None:
        return faces.address, faces.address + math.prod(faces.shape) - 1
    reaches = [(extent - 1) * stride for extent, stride in zip(faces.shape, faces.strides, strict=True)]
    return faces.address + sum(min(reach, 0) for reach in reaches), faces.address + sum(
        max(reach, 0) for reach in reaches
    )


def as_faces(array: Any, size: int, stream: int | None = None) -> Faces:
    """Check that `array` holds aligned faces. A single H,W,3 face becomes a batch of one."""
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        try:
            host = np.asarray(array)
        except ValueError as error:
            raise UsageError(f"the faces must all be {size}x{size} RGB") from error
        return host.reshape(_batch_shape(host.dtype, host.shape, size))
    if interface.get("mask") is not None:
        raise UsageError("masked GPU arrays are not supported")
    shape = _batch_shape(np.dtype(interface["typestr"]), tuple(interface["shape"]), size)
    strides = interface.get("strides")
    if strides is not None:
        dense = dense_strides(shape)
        strides = dense[: 4 - len(strides)] + tuple(strides)
        strides = None if strides == dense else strides
    address, read_only = interface["data"]
    stream = interface.get("stream") if stream is None else stream
    return GpuFaces(array, int(address), shape, strides, stream, read_only)


def _batch_shape(dtype: np.dtype, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    if dtype != np.uint8 or len(shape) > 4 or shape[-3:] != (size, size, 3):
        raise UsageError(
            f"expected aligned RGB faces, uint8 of shape (N, {size}, {size}, 3), but got {dtype} of shape "
            f"{shape}; for a photo, use Editor.open"
        )
    return shape if len(shape) == 4 else (1, *shape)
