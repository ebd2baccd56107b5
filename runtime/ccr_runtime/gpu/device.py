"""One GPU and one stream, through the CUDA driver API. Every result code is checked."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from ccr_runtime.errors import BackendError, UsageError
from ccr_runtime.gpu.plan import Kernel

OLDEST_ARCHITECTURE = 70
_OVERLAP_IN_GRAPHS_DRIVER = 12030

_REMEDIES = {
    "CUDA_ERROR_OUT_OF_MEMORY": "the GPU is out of memory; free some or pass a smaller max_batch",
    "CUDA_ERROR_NO_DEVICE": "no NVIDIA GPU is visible; check CUDA_VISIBLE_DEVICES or use a CPU backend",
    "CUDA_ERROR_INVALID_DEVICE": "there is no GPU with that number; pass another `device`",
    "CUDA_ERROR_STUB_LIBRARY": "only a stub of the NVIDIA driver was found; install the driver",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "the driver and its kernel module differ; reboot or reinstall it",
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "the kernels are for another GPU; run ccr-export --from-onnx here",
    "CUDA_ERROR_INVALID_IMAGE": "the driver is too old for the kernels; upgrade it",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "the driver is too old for the kernels; upgrade it",
}

# Waiting for the whole context is an error while any of its streams is being captured.
_capture_lock = threading.RLock()


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    status, *values = function(*arguments)
    if status != cuda.CUresult.CUDA_SUCCESS:
        remedy = _REMEDIES.get(status.name, f"{function.__name__} failed")
        raise BackendError(f"{remedy} ({status.name})")
    return values[0] if len(values) == 1 else values


class GpuArray:
    """A finished uint8 result that owns its GPU memory. It outlives the editor."""

    def __init__(self, handle: Any, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.address = int(_call(cuda.cuMemAlloc, int(np.prod(shape))))
        self._context = _call(cuda.cuDevicePrimaryCtxRetain, handle)
        weakref.finalize(self, _free_array, handle, self._context, self.address).atexit = False

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {"shape": self.shape, "typestr": "|u1", "data": (self.address, False), "version": 3}

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        host = np.empty(self.shape, np.uint8)
        _call(cuda.cuCtxPushCurrent, self._context)
        try:
            _call(cuda.cuMemcpyDtoH, host.ctypes.data, self.address, host.nbytes)
        finally:
            _call(cuda.cuCtxPopCurrent)
        return host


def _free_array(handle: Any, context: Any, address: int) -> None:
    with _capture_lock, suppress(BackendError):
        _call(cuda.cuCtxPushCurrent, context)
        try:
            _call(cuda.cuMemFree, address)
        finally:
            _call(cuda.cuCtxPopCurrent)
            _call(cuda.cuDevicePrimaryCtxRelease, handle)


class Device:
    """Shares the primary context with the app. Use it inside `with device:`, from one thread at a time."""

    def __init__(self, ordinal: int) -> None:
        _call(cuda.cuInit, 0)
        self.ordinal = ordinal
        self._handle = _call(cuda.cuDeviceGet, ordinal)
        self.name: str = _call(cuda.cuDeviceGetName, 128, self._handle).split(b"\0")[0].decode().strip()
        attributes = cuda.CUdevice_attribute
        major = _call(
            cuda.cuDeviceGetAttribute, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self._handle
        )
        minor = _call(
            cuda.cuDeviceGetAttribute, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self._handle
        )
        self.architecture: int = 10 * major + minor
        self.driver_version: int = _call(cuda.cuDriverGetVersion)
        if self.architecture < OLDEST_ARCHITECTURE:
            raise BackendError(f"{self.name} is older than sm_{OLDEST_ARCHITECTURE}; use a CPU backend")
        self.allocated_bytes = 0
        self._owned = ExitStack()
        self._context = _call(cuda.cuDevicePrimaryCtxRetain, self._handle)
        self._open = True
        try:
            with self:
                self._stream = self._own(
                    cuda.cuStreamDestroy, cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING
                )
                self._arrived = self._own(
                    cuda.cuEventDestroy, cuda.cuEventCreate, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING
                )
                self._timers = [self._own(cuda.cuEventDestroy, cuda.cuEventCreate, 0) for _ in range(2)]
        except BackendError:
            self.close()
            raise
        self.stream = int(self._stream)

    def __enter__(self) -> None:
        _call(cuda.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        _call(cuda.cuCtxPopCurrent)

    def close(self) -> None:
        if self._open:
            self._open = False
            with _capture_lock, suppress(BackendError), self:  # after a fault, every call fails
                self._owned.close()
            _call(cuda.cuDevicePrimaryCtxRelease, self._handle)

    def _own(self, release: Callable[..., Any], create: Callable[..., Any], *arguments: object) -> Any:
        resource = _call(create, *arguments)
        self._owned.callback(_call, release, resource)
        return resource

    def allocate(self, size: int) -> int:
        """Zeroed device memory, aligned to 256 bytes and freed by `close`."""
        address = int(self._own(cuda.cuMemFree, cuda.cuMemAlloc, size))
        _call(cuda.cuMemsetD8Async, address, 0, size, self._stream)
        self.allocated_bytes += size
        return address

    def allocate_pinned(self, size: int) -> np.ndarray:
        """Host bytes that kernels and copies reach at the same address, freed by `close`."""
        address = self._own(cuda.cuMemFreeHost, cuda.cuMemHostAlloc, size, cuda.CU_MEMHOSTALLOC_DEVICEMAP)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))

    def new_array(self, shape: tuple[int, ...]) -> GpuArray:
        return GpuArray(self._handle, shape)

    def copy(self, destination: int, source: int, size: int) -> None:
        """Queue a copy between any two of device and host memory."""
        _call(cuda.cuMemcpyAsync, destination, source, size, self._stream)

    def admit(self, address: int, stream: int | None) -> None:
        """Check that an app's array is on this GPU, and order our stream after the work queued on it."""
        attribute = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        ordinal = int(_call(cuda.cuPointerGetAttribute, attribute, address))
        if ordinal != self.ordinal:
            raise UsageError(f"the array is on GPU {ordinal}; open the Editor with device={ordinal}")
        if stream is None:  # PyTorch and PyCUDA do not say which stream they used
            with _capture_lock:
                _call(cuda.cuCtxSynchronize)
        else:
            _call(cuda.cuEventRecord, self._arrived, stream)
            _call(cuda.cuStreamWaitEvent, self._stream, self._arrived, 0)

    def synchronize(self) -> None:
        _call(cuda.cuStreamSynchronize, self._stream)

    def load(self, kernel: Kernel, code: bytes) -> Any:
        image = np.frombuffer(code + b"\0", np.uint8)  # PTX must end in a zero byte
        module = self._own(cuda.cuModuleUnload, cuda.cuModuleLoadData, image.ctypes.data)
        function = _call(cuda.cuModuleGetFunction, module, kernel.function.encode())
        if kernel.shared_bytes > 48 << 10:
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(cuda.cuFuncSetAttribute, function, limit, kernel.shared_bytes)
        return function

    def launch(
        self,
        function: Any,
        kernel: Kernel,
        grid: tuple[int, int],
        addresses: Sequence[int],
        batch: int,
        overlap: bool,
    ) -> None:
        """With `overlap`, the kernel may start while the one before it ends, and then waits for it itself."""
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes = kernel.shared_bytes
        config.hStream = self._stream
        if overlap and kernel.waits and self.driver_version >= _OVERLAP_IN_GRAPHS_DRIVER:
            attribute = cuda.CUlaunchAttribute()
            attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        # The driver reads each parameter at its own width, so the 32-bit batch fits a little-endian word.
        values = np.array([*addresses, batch, *[0] * kernel.hidden_pointers], np.uint64)
        pointers = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)
        _call(cuda.cuLaunchKernelEx, config, function, pointers.ctypes.data, 0)

    def capture(self, enqueue: Callable[[], None]) -> Any:
        """Record what `enqueue` queues as a graph, without running it."""
        with _capture_lock:
            _call(
                cuda.cuStreamBeginCapture,
                self._stream,
                cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
            )
            try:
                enqueue()
            finally:
                graph = _call(cuda.cuStreamEndCapture, self._stream)
        try:
            return _call(cuda.cuGraphInstantiate, graph, 0)
        finally:
            _call(cuda.cuGraphDestroy, graph)

    def replay(self, graph: Any) -> None:
        _call(cuda.cuGraphLaunch, graph, self._stream)

    def discard(self, graph: Any) -> None:
        _call(cuda.cuGraphExecDestroy, graph)

    def time_ms(self, enqueue: Callable[[], None]) -> float:
        """Device time of what `enqueue` queues."""
        start, end = self._timers
        _call(cuda.cuEventRecord, start, self._stream)
        enqueue()
        _call(cuda.cuEventRecord, end, self._stream)
        _call(cuda.cuEventSynchronize, end)
        return float(_call(cuda.cuEventElapsedTime, start, end))
