"""Chaining engines on one stream. Latents stay on the device, and a path seen twice becomes a CUDA graph."""

import math
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ccr_runtime import gpu, manifest
from ccr_runtime.arrays import Faces, GpuFaces
from ccr_runtime.backends.base import FP16_FLOOR_DB, Edit, Options, chunks
from ccr_runtime.bundle import Bundle
from ccr_runtime.errors import BackendError, UsageError
from ccr_runtime.fusion import NOT_FINITE
from ccr_runtime.gpu.plan import GLUE_DEVICE, PLAN_FORMAT, LoadedPlan
from ccr_runtime.manifest import ENCODER, GENERATOR, GLUE
from ccr_runtime.steps import MAX_STEPS

CACHED_GRAPHS = 64
_STYLE_OFFSET = 4  # a step's slot is FP32: its strength, padding to 16 bytes, then a style for each face

Result = TypeVar("Result")


class GpuBackend(ABC):
    """Engines read and write fixed buffers, named after their ports. Edits change the latent in place."""

    floor_db = FP16_FLOOR_DB
    channels_last = False
    uses_graphs = True
    batch_limit: int | None = None

    def __init__(self, bundle: Bundle, options: Options) -> None:
        self.bundle = bundle
        self.max_batch = min(options.max_batch, self.batch_limit or options.max_batch)
        # One twice, so that the probe also covers a replayed graph.
        self.probe_batches: tuple[int, ...] = (1, 1, min(5, self.max_batch), self.max_batch)
        self.buffers: dict[str, int] = {}
        self._translators = {manifest.translator(name) for name in bundle.manifest.order}
        self._functions: dict[str, object] = {}
        self._graphs: OrderedDict[tuple[tuple[str, ...], int], Any] = OrderedDict()
        self._lock = threading.Lock()
        self._closed = False
        self.device = gpu.open_device(options.device)
        try:
            with self.device:
                self._allocate()
                self.glue = self.load_plan(GLUE, GLUE, GLUE_DEVICE)
                library = self.load_engines()
                self.device.synchronize()
        except BaseException:
            self.close()
            raise
        major, minor = divmod(self.device.driver_version // 10, 100)
        self.description = (
            f"{library}, {bundle.manifest.precision.upper()}, on {self.device.name} "
            f"(sm_{self.device.architecture}, CUDA driver {major}.{minor})"
        )

    @abstractmethod
    def load_engines(self) -> str:
        """Load every engine, and return the name and version of what runs them."""

    @abstractmethod
    def enqueue(self, engine: str, batch: int, buffers: dict[str, int], first: bool) -> None:
        """Queue an engine with its glue: `faces` in or out for a picture, and the fusion for a translator."""

    @abstractmethod
    def unload_engines(self) -> None: ...

    def load_plan(self, target: str, engine: str, device: str) -> LoadedPlan:
        build = self.bundle.find_build(target, engine, PLAN_FORMAT, device)
        if build is None:
            option = "" if target == GLUE else f" --target {target} --arch {device}"
            raise BackendError(
                f"the bundle has no current {engine} kernels for {device}; "
                f"on Linux, run ccr-export --from-onnx --out {self.bundle.folder}{option}"
            )
        return LoadedPlan(self.device, self.bundle.read(build.file), self._functions)

    def allocate_per_face(self, name: str, size: int) -> None:
        if size * self.max_batch >= 2**31:  # kernels index with 32 bits
            raise BackendError(f"this model needs max_batch below {2**31 // size}")
        self.buffers[name] = self.device.allocate(size * self.max_batch)

    def _allocate(self) -> None:
        description = self.bundle.manifest
        engines = description.engines.values()
        ports = [port for engine in engines for port in (*engine.inputs, *engine.outputs)]
        self._ports = {port.name: port for port in ports}
        sizes = {"faces": 3 * description.size**2}
        for port in ports:
            size = math.prod(port.shape) * np.dtype(port.dtype).itemsize
            sizes[port.name] = max(size, sizes.get(port.name, 0))
        for name, size in sizes.items():
            self.allocate_per_face(name, size)
        self._staging = self.device.allocate_pinned(max(sizes.values()) * self.max_batch)
        self._staging_address = self._staging.ctypes.data
        self._style_dim = description.style_dim
        slots = MAX_STEPS * self._slot_length(self.max_batch) * 4
        self.buffers["steps"] = self.device.allocate(slots)
        self._steps = self.device.allocate_pinned(slots).view(np.float32)
        # Kernels reach these two in host memory: both are tiny and seldom touched.
        self._not_finite = self.device.allocate_pinned(16).view(np.int32)
        self._strides = self.device.allocate_pinned(32).view(np.int64)
        self._not_finite[0] = 0
        self.buffers |= {"not_finite": self._not_finite.ctypes.data, "strides": self._strides.ctypes.data}

    def _slot_length(self, batch: int) -> int:
        return _STYLE_OFFSET + -(-batch * self._style_dim // 4) * 4

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            with suppress(BackendError), self.device:
                self.device.synchronize()
                for graph in self._graphs.values():
                    if graph is not None:
                        self.device.discard(graph)
                self.unload_engines()
            self.device.close()

    def __del__(self) -> None:
        if hasattr(self, "device"):
            with suppress(Exception):  # at exit the bindings may be gone already
                self.close()

    def exclusively(self, work: Callable[[], Result]) -> Result:
        """Run `work` in our context, while no other thread uses the buffers."""
        with self._lock:
            if self._closed:
                raise UsageError("this Editor is closed")
            with self.device:
                try:
                    return work()
                except BaseException:
                    with suppress(BackendError):  # nothing may still be reading the pinned buffers
                        self.device.synchronize()
                    self._not_finite[0] = 0
                    raise

    def map_style(self, domain: str, noise: np.ndarray, attribute: np.ndarray) -> np.ndarray:
        return self._stage(manifest.mapper(domain), {"noise": noise, "attribute": attribute}, ["style"])[0]

    def extract_style(self, domain: str, faces: Faces) -> np.ndarray:
        return self._stage(manifest.extractor(domain), {"faces": faces}, ["style"])[0]

    def encode(self, faces: Faces) -> np.ndarray:
        return self._stage(ENCODER, {"faces": faces}, ["latent"])[0]

    def translate(self, latent: np.ndarray, edit: Edit) -> tuple[np.ndarray, np.ndarray]:
        engine = manifest.translator(edit.domain)
        edited, attention = self._stage(engine, {"latent": latent}, ["latent", "attention"], [edit])
        return edited, attention

    def decode(self, latent: np.ndarray) -> np.ndarray:
        return self._stage(GENERATOR, {"latent": latent}, ["picture"])[0]

    def run(self, faces: Faces, edits: Sequence[Edit], through_pixels: bool, out: Faces | None) -> Any:
        engines = [ENCODER]
        for index, edit in enumerate(edits):
            if through_pixels and index:
                engines += [GENERATOR, ENCODER]
            engines.append(manifest.translator(edit.domain))
        engines.append(GENERATOR)
        if isinstance(faces, GpuFaces):
            assert not isinstance(out, np.ndarray)
            return self.exclusively(partial(self._run_on_device, faces, tuple(engines), edits, out))
        edited = np.empty(faces.shape, np.uint8) if out is None else out

        def run_chunk(rows: slice) -> None:
            assert isinstance(edited, np.ndarray)
            self._upload_faces(faces[rows])
            self._play(tuple(engines), edits, rows)
            self.device.copy(self._staging_address, self.buffers["faces"], edited[rows].nbytes)
            self._finish()
            edited[rows] = self._staging[: edited[rows].nbytes].reshape(edited[rows].shape)

        for rows in chunks(len(faces), self.max_batch):
            self.exclusively(partial(run_chunk, rows))
        return edited

    def device_ms(self, engines: tuple[str, ...], edits: Sequence[Edit], batch: int) -> float:
        """Device time of these engines on whatever the buffers hold, for benchmarks."""

        def measure() -> float:
            parts = chunks(batch, self.max_batch)
            elapsed_ms = sum(self.device.time_ms(self._prepare(engines, edits, rows)) for rows in parts)
            self._not_finite[0] = 0
            return elapsed_ms

        return self.exclusively(measure)

    def _run_on_device(
        self, faces: GpuFaces, engines: tuple[str, ...], edits: Sequence[Edit], out: GpuFaces | None
    ) -> Any:
        if out is not None:
            self.device.admit(out.address, out.stream)
        edited = self.device.new_array(faces.shape) if out is None else out
        face_bytes = math.prod(faces.shape[1:])
        for rows in chunks(len(faces), self.max_batch):
            self._upload_faces(faces[rows])
            self._play(engines, edits, rows)
            size = (rows.stop - rows.start) * face_bytes
            self.device.copy(edited.address + rows.start * face_bytes, self.buffers["faces"], size)
            self._finish()
        return edited

    def _stage(
        self, engine: str, inputs: dict[str, Any], outputs: list[str], edits: Sequence[Edit] = ()
    ) -> list[np.ndarray]:
        def run_chunk(rows: slice) -> list[np.ndarray]:
            for name, values in inputs.items():
                if name == "faces":
                    self._upload_faces(values[rows])
                else:
                    self._upload(name, self._to_device_layout(values[rows]), self._ports[name].dtype)
                    self.device.synchronize()  # the next input reuses the staging buffer
            self._play((engine,), edits, rows)
            return [self._download(name, rows.stop - rows.start) for name in outputs]

        count = len(next(iter(inputs.values())))
        results = [self.exclusively(partial(run_chunk, rows)) for rows in chunks(count, self.max_batch)]
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def _to_device_layout(self, values: np.ndarray) -> np.ndarray:
        return np.moveaxis(values, 1, -1) if self.channels_last else values

    def _upload(self, name: str, values: np.ndarray, dtype: str) -> None:
        size = values.size * np.dtype(dtype).itemsize
        self._staging[:size].view(dtype).reshape(values.shape)[...] = values
        self.device.copy(self.buffers[name], self._staging_address, size)

    def _download(self, name: str, batch: int) -> np.ndarray:
        port = self._ports[name]
        values = np.empty((batch, *port.shape), np.float32)
        size = values.size * np.dtype(port.dtype).itemsize
        self.device.copy(self._staging_address, self.buffers[name], size)
        self._finish()
        stored = self._to_device_layout(values)
        stored[...] = self._staging[:size].view(port.dtype).reshape(stored.shape)
        return values

    def _upload_faces(self, faces: Faces) -> None:
        if isinstance(faces, np.ndarray):
            self._upload("faces", faces, "uint8")
            return
        self.device.admit(faces.address, faces.stream)
        if faces.strides is None:
            self.device.copy(self.buffers["faces"], faces.address, math.prod(faces.shape))
        else:
            self._strides[:] = faces.strides
            self.glue.enqueue("gather", len(faces), self.buffers | {"source": faces.address})

    def _finish(self) -> None:
        self.device.synchronize()
        if self._not_finite[0]:
            raise BackendError(NOT_FINITE)

    def _play(self, engines: tuple[str, ...], edits: Sequence[Edit], rows: slice) -> None:
        self._prepare(engines, edits, rows)()

    def _prepare(self, engines: tuple[str, ...], edits: Sequence[Edit], rows: slice) -> Callable[[], None]:
        """Write the styles and strengths, and return what queues the engines."""
        batch = rows.stop - rows.start
        length = self._slot_length(batch)
        for index, edit in enumerate(edits):
            self._steps[index * length] = edit.strength
            start = index * length + _STYLE_OFFSET
            self._steps[start : start + batch * self._style_dim].reshape(batch, -1)[...] = edit.rows(
                rows
            ).style
        key, enqueue = (engines, batch), partial(self._enqueue_all, engines, batch)
        if not self.uses_graphs:
            return enqueue
        if key not in self._graphs:
            # A new path runs directly: it may never recur, and TensorRT needs one plain run before capture.
            if len(self._graphs) == CACHED_GRAPHS:
                _, oldest = self._graphs.popitem(last=False)
                if oldest is not None:
                    self.device.discard(oldest)
            self._graphs[key] = None
            return enqueue
        self._graphs.move_to_end(key)
        if self._graphs[key] is None:
            self._graphs[key] = self.device.capture(enqueue)
        return partial(self.device.replay, self._graphs[key])

    def _enqueue_all(self, engines: tuple[str, ...], batch: int) -> None:
        slot, slot_bytes = self.buffers["steps"], 4 * self._slot_length(batch)
        steps = sum(engine in self._translators for engine in engines)
        if steps:
            self.device.copy(slot, self._steps.ctypes.data, steps * slot_bytes)
        for index, engine in enumerate(engines):
            buffers = self.buffers
            if engine in self._translators:
                buffers = buffers | {"strength": slot, "style": slot + 4 * _STYLE_OFFSET}
                slot += slot_bytes
            self.enqueue(engine, batch, buffers, first=index == 0)
