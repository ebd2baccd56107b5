"""TensorRT engines, chained with one block of scratch memory."""

import logging
from contextlib import suppress
from typing import Any

from ccr_runtime.files import cache_path, store_in_cache
from ccr_runtime.gpu.engine_builder import MAX_BATCH, PROFILES, TensorRt
from ccr_runtime.gpu.library import LibraryBackend

TENSORRT_TARGET = "tensorrt"


class TensorRtBackend(LibraryBackend):
    batch_limit = MAX_BATCH

    def load_engines(self) -> str:
        self._trt = TensorRt(self.device)
        self._runtime = self._trt.api.Runtime(self._trt.logger)  # must outlive its engines
        for name in self.bundle.manifest.engines:
            self.engines[name] = self._load(name)
        self._scratch_bytes = max(256, *(engine.device_memory_size_v2 for engine in self.engines.values()))
        self._scratch = self.device.allocate(self._scratch_bytes)
        return self._trt.name

    def _load(self, name: str) -> Any:
        """The bundle's engine for this version and GPU, else the cached one, else a new one."""
        trt, bundle = self._trt, self.bundle
        build = bundle.find_build(TENSORRT_TARGET, name, trt.name, trt.device_name)
        cached, stored = trt.cache_name(bundle.source_sha256(name)), None
        if build:
            stored = bundle.read(build.file)
        else:
            with suppress(OSError):
                stored = cache_path(cached).read_bytes()
        if stored and (engine := self._runtime.deserialize_cuda_engine(stored)) is not None:
            return engine
        if not build:
            logging.getLogger(__name__).info("building %s with %s; later starts reuse it", name, trt.name)
            stored = trt.build(name, bundle.manifest.engines[name], bundle.onnx(name))
            store_in_cache(cached, stored)
            return trt.check(self._runtime.deserialize_cuda_engine(stored), f"load {name}")
        return trt.check(None, f"load {build.file.path} on {self.device.name}")

    def bind(self, engine: str, batch: int) -> Any:
        check, ports = self._trt.check, self.bundle.manifest.engines[engine]
        strategy = self._trt.api.ExecutionContextAllocationStrategy.USER_MANAGED
        context = check(self.engines[engine].create_execution_context(strategy), f"start {engine}")
        profile = next(index for index, (_, _, most) in enumerate(PROFILES) if batch <= most)
        check(context.set_optimization_profile_async(profile, self.device.stream), "choose a batch profile")
        context.set_device_memory(self._scratch, self._scratch_bytes)
        for port in ports.inputs:
            check(context.set_input_shape(port.name, (batch, *port.shape)), f"set the shape of {port.name}")
        for port in (*ports.inputs, *ports.outputs):
            check(context.set_tensor_address(port.name, self.buffers[port.name]), f"bind {port.name}")
        return context

    def execute(self, engine: str, binding: Any) -> None:
        self._trt.check(binding.execute_async_v3(self.device.stream), f"run {engine}")
