"""A plan: kernels compiled ahead of time, their weights, and the order to launch them in.

It is stored as a zip file of plan.json, weights.bin and one cubin or PTX file per kernel.
"""

import io
import zipfile
from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from msgspec import Struct

if TYPE_CHECKING:
    from ccr_runtime.gpu.device import Device

PLAN_FORMAT = "plan 1"  # a plan's `library` in the manifest: the runtime needs only the driver
WEIGHTS = "weights"
GLUE_DEVICE = "sm_70 and later"


class Kernel(Struct, frozen=True):
    """Its parameters are pointers, then the batch size, then null pointers that Triton adds."""

    function: str
    threads: int
    shared_bytes: int
    hidden_pointers: int
    waits: bool  # it waits for the previous kernel itself (programmatic dependent launch)


class Launch(Struct, frozen=True):
    kernel: str
    arguments: tuple[tuple[str, int], ...]  # a buffer's name and a byte offset
    rows_per_face: int
    rows_per_block: int
    column_blocks: int


class Schedule(Struct, frozen=True):
    name: str
    min_batch: int
    launches: tuple[Launch, ...]


class Plan(Struct, frozen=True):
    compiler: str
    kernels: dict[str, Kernel]  # by file name
    scratch: dict[str, int]  # bytes per face
    schedules: tuple[Schedule, ...]


def pack(plan: Plan, weights: bytes, code: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in {"plan.json": msgspec.json.encode(plan), "weights.bin": weights, **code}.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def unpack(content: bytes) -> tuple[Plan, bytes, dict[str, bytes]]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        plan = msgspec.json.decode(archive.read("plan.json"), type=Plan)
        return plan, archive.read("weights.bin"), {name: archive.read(name) for name in plan.kernels}


class LoadedPlan:
    def __init__(self, device: "Device", content: bytes, functions: dict[str, object]) -> None:
        """`functions` is shared between plans, so that each distinct kernel loads once."""
        self._device = device
        self._functions = functions
        self._plan, weights, code = unpack(content)
        self.scratch = self._plan.scratch
        for name, kernel in self._plan.kernels.items():
            if name not in functions:
                functions[name] = device.load(kernel, code[name])
        self._weights = 0
        if weights:
            self._weights = device.allocate(len(weights))
            device.copy(self._weights, np.frombuffer(weights, np.uint8).ctypes.data, len(weights))
            device.synchronize()

    def enqueue(self, name: str, batch: int, buffers: Mapping[str, int], after_kernel: bool = False) -> None:
        """Queue the schedule of this name that suits the batch."""
        suitable = [one for one in self._plan.schedules if one.name == name and one.min_batch <= batch]
        buffers = {**buffers, WEIGHTS: self._weights}
        for index, launch in enumerate(max(suitable, key=lambda one: one.min_batch).launches):
            self._device.launch(
                self._functions[launch.kernel],
                self._plan.kernels[launch.kernel],
                (-(-batch * launch.rows_per_face // launch.rows_per_block), launch.column_blocks),
                [buffers[buffer] + offset for buffer, offset in launch.arguments],
                batch,
                overlap=after_kernel or index > 0,
            )
