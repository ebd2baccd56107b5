"""A stand-in for `Device` that runs the real kernels in Triton's interpreter, on host memory.

It checks our kernels, plans and pipeline. It says nothing about the driver, TensorRT or speed.
Work is queued until `synchronize`, as on a GPU, so a missing wait gives a wrong result here too.
"""

import ctypes
import json
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import onnx
import triton.language as tl
from triton.runtime import interpreter

from ccr_export.cuda import kernels
from ccr_export.widen import widen
from ccr_runtime.backends.ort_cpu import CpuSession, session_options
from ccr_runtime.gpu.library import LibraryBackend
from ccr_runtime.gpu.plan import Kernel

GUARD = 4096  # bytes after each allocation that nothing may write

# Most of the interpreter's time goes to checking each integer sum and to patching the language at each call.
interpreter.interpreter_builder.options = replace(
    interpreter.interpreter_builder.options, sanitize_overflow=False
)
_patch_language, _patched_modules = interpreter._patch_lang, set()


def _patch_language_once(function):
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        _patch_language(function)
    return interpreter._LangPatchScope()


interpreter._patch_lang = _patch_language_once


def uncompiled(variant):
    """In place of a cubin, what the interpreter needs to run the same kernel."""
    return Kernel(variant.function, 32 * variant.warps, 0, 0, False), json.dumps(asdict(variant)).encode()


def memory(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def interpret(variant, grid, addresses, batch):
    arguments = dict(variant["constants"], batch=batch)
    if "OVERLAP" in arguments:
        arguments["OVERLAP"] = False  # the interpreter has no inline assembly
    for (name, dtype, aligned), address in zip(variant["pointers"], addresses, strict=True):
        assert not (aligned and address % 16), f"{name} is promised to be aligned"
        kind = tl.str_to_ty(f"*{dtype}", None)
        arguments[name] = tl.tensor(interpreter.TensorHandle(np.array([address], np.uint64), kind), kind)
    with np.errstate(all="ignore"):
        getattr(kernels, variant["function"])[grid](**arguments)


class EmulatedArray:
    def __init__(self, host):
        self.host, self.shape, self.address = host, host.shape, host.ctypes.data
        self.__cuda_array_interface__ = host.__array_interface__

    def numpy(self):
        return self.host.copy()


class EmulatedDevice:
    name, architecture, driver_version, stream = "Triton's interpreter", 89, 0, 1

    def __init__(self, ordinal):
        self.ordinal, self.allocated_bytes, self.live_graphs, self.replays = ordinal, 0, 0, 0
        self.queue, self._blocks = [], []

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass

    def close(self):
        self._blocks = []

    def allocate_pinned(self, size):
        raw = np.full(size + GUARD + 256, 0xFF, np.uint8)  # reads as NaN, so a stray load shows
        block = raw[-raw.ctypes.data % 256 :][: size + GUARD]
        self._blocks.append(block)
        return block[:size]

    def allocate(self, size):
        block = self.allocate_pinned(size)
        block[:] = 0
        self.allocated_bytes += size
        return block.ctypes.data

    def new_array(self, shape):
        return EmulatedArray(np.empty(shape, np.uint8))

    def copy(self, destination, source, size):
        self.queue.append(partial(ctypes.memmove, destination, source, size))

    def admit(self, address, stream):
        pass

    def load(self, kernel, code):
        return json.loads(code)

    def launch(self, function, kernel, grid, addresses, batch, overlap):
        self.queue.append(partial(interpret, function, grid, addresses, batch))

    def synchronize(self):
        queued, self.queue = self.queue, []
        for work in queued:
            work()
        assert all((block[-GUARD:] == 0xFF).all() for block in self._blocks), "a write went past its buffer"

    def capture(self, enqueue):
        earlier, self.queue = self.queue, []
        enqueue()
        graph, self.queue = self.queue, earlier
        self.live_graphs += 1
        return graph

    def replay(self, graph):
        self.replays += 1
        self.queue += graph

    def discard(self, graph):
        self.live_graphs -= 1

    def time_ms(self, enqueue):
        """Not a time: a count of thread blocks, so that the tuner has something to choose by."""
        enqueue()
        work = [one for one in self.queue if one.func is interpret]
        self.queue = work[:1]
        self.synchronize()
        return float(sum(np.prod(one.args[1]) for one in work))


class CpuLibraryBackend(LibraryBackend):
    """ONNX Runtime on the CPU in the library's place, so that the glue kernels run between real engines."""

    def load_engines(self):
        for name in self.bundle.manifest.engines:
            self.engines[name] = CpuSession(
                widen(onnx.load_from_string(self.bundle.onnx(name))).SerializeToString(), session_options(1)
            )
        return "CPU engines"

    def bind(self, engine, batch):
        def view(port):
            size = batch * np.prod(port.shape) * np.dtype(port.dtype).itemsize
            return memory(self.buffers[port.name], size).view(port.dtype).reshape(batch, *port.shape)

        ports = self.bundle.manifest.engines[engine]
        return [view(port) for port in ports.inputs], [view(port) for port in ports.outputs]

    def execute(self, engine, binding):
        def run():
            inputs, outputs = binding
            for row in range(len(inputs[0])):
                results = self.engines[engine](
                    *(values[row : row + 1].astype(np.float32) for values in inputs)
                )
                for output, result in zip(outputs, results, strict=True):
                    with np.errstate(all="ignore"):
                        output[row] = result[0]

        self.device.queue.append(partial(run))
