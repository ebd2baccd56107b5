"""The tuned path: each engine is a plan of our own fused FP16 kernels."""

from ccr_runtime.errors import BackendError
from ccr_runtime.gpu.pipeline import GpuBackend

CUDA_TARGET = "cuda"
OLDEST_TENSOR_CORE_ARCHITECTURE = 80  # Triton uses tensor cores from here on


class CudaBackend(GpuBackend):
    channels_last = True

    def load_engines(self) -> str:
        architecture = self.device.architecture
        if architecture < OLDEST_TENSOR_CORE_ARCHITECTURE:
            raise BackendError(
                f"it needs sm_80 or later, and {self.device.name} is sm_{architecture}; use tensorrt"
            )
        if self.bundle.manifest.precision != "fp16":
            raise BackendError("it needs an FP16 bundle; export with --fp16")
        self._plans = {
            engine: self.load_plan(CUDA_TARGET, engine, f"sm_{architecture}")
            for engine in self.bundle.manifest.engines
        }
        for name in {name for plan in self._plans.values() for name in plan.scratch}:
            self.allocate_per_face(name, max(plan.scratch.get(name, 0) for plan in self._plans.values()))
        return "CCR's fused kernels"

    def enqueue(self, engine: str, batch: int, buffers: dict[str, int], first: bool) -> None:
        self._plans[engine].enqueue(engine, batch, buffers, after_kernel=not first)

    def unload_engines(self) -> None:
        self._plans = {}
