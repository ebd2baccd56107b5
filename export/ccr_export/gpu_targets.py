"""The kernels and engines that GPU backends run."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ccr_export.builds import Builds
from ccr_runtime import gpu
from ccr_runtime.backends.cuda import CUDA_TARGET, OLDEST_TENSOR_CORE_ARCHITECTURE
from ccr_runtime.backends.tensorrt import TENSORRT_TARGET
from ccr_runtime.errors import BackendError, UsageError, needs_extra
from ccr_runtime.gpu.engine_builder import TensorRt
from ccr_runtime.gpu.plan import GLUE_DEVICE, PLAN_FORMAT
from ccr_runtime.manifest import GLUE, Precision

if TYPE_CHECKING:
    from ccr_runtime.gpu.device import Device

KNOWN_ARCHITECTURES = (70, 72, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)


class GpuTargets:
    """What to build. A request that cannot be met is refused here, before any work."""

    def __init__(
        self, names: Sequence[str], architectures: Sequence[int], tune: bool, precision: Precision
    ) -> None:
        self._tune = tune
        self._local, absence = None, ""
        try:
            with closing(gpu.open_device(0)) as device:
                self._local = device.architecture
        except BackendError as error:
            absence = str(error)
        for architecture in architectures:
            if architecture not in KNOWN_ARCHITECTURES:
                raise UsageError(
                    f"unknown --arch sm_{architecture}; choose from {_names(KNOWN_ARCHITECTURES)}"
                )
        if tune and self._local is None:
            raise BackendError(f"--tune needs the GPU itself: {absence}")

        wanted = list(architectures or ([self._local] if self._local else []))
        self._cuda = [one for one in wanted if one >= OLDEST_TENSOR_CORE_ARCHITECTURE]
        self._cuda_is_required = (
            CUDA_TARGET in names or tune or bool(architectures and not names and self._cuda)
        )
        if self._cuda_is_required:
            if precision != "fp16":
                raise UsageError("the cuda target runs FP16 only; export with --fp16")
            if not wanted:
                raise BackendError("the cuda target found no GPU to build for; name one, as in --arch sm_90")
            if wanted != self._cuda:
                raise UsageError("the cuda target needs sm_80 or later; use --target tensorrt on older GPUs")
        elif names or precision != "fp16" or not find_spec("triton"):
            self._cuda = []

        self._tensorrt_is_required = TENSORRT_TARGET in names
        self._tensorrt = self._tensorrt_is_required or (not names and self._local is not None)
        if self._tensorrt_is_required:
            with ExitStack() as stack:
                TensorRt(self._device(stack))

    def build(self, builds: Builds) -> None:
        # Small and portable: with them, a bundle made anywhere runs on TensorRT without Triton.
        if find_spec("triton") or self._tensorrt_is_required:
            builds.ensure(GLUE, GLUE, "zip", partial(_glue, builds), PLAN_FORMAT, GLUE_DEVICE)
        # Targets that the bundle had stay complete when a domain joins it.
        earlier = {int(build.device[3:]) for build in builds.earlier if build.target == CUDA_TARGET}
        for architecture in sorted({*self._cuda, *earlier}):
            try:
                self._build_cuda(builds, architecture)
            except BackendError as error:
                if self._cuda_is_required and architecture in self._cuda:
                    raise
                builds.report(f"no cuda kernels for sm_{architecture}: {error}")
        if self._tensorrt:
            try:
                self._build_tensorrt(builds)
            except BackendError as error:
                if self._tensorrt_is_required:
                    raise
                builds.report(f"no TensorRT engines: {error}")

    def _device(self, stack: ExitStack) -> "Device | None":
        with suppress(BackendError):
            device = stack.enter_context(closing(gpu.open_device(0)))
            stack.enter_context(device)
            return device
        return None

    def _build_cuda(self, builds: Builds, architecture: int) -> None:
        bundle, device = builds.bundle, f"sm_{architecture}"
        tune = self._tune and architecture == self._local
        engines = [
            name
            for name in bundle.manifest.engines
            if tune or not bundle.find_build(CUDA_TARGET, name, PLAN_FORMAT, device)
        ]
        if not engines:
            return
        if bundle.manifest.precision != "fp16":
            raise BackendError("the cuda target runs FP16 only")
        with needs_extra("export"):
            import onnx

            from ccr_export.cuda import calls, compiler, lower, tiles
            from ccr_export.cuda.tune import tune as tune_tiles
        programs = {
            name: calls.Program(lower.lower(onnx.load_from_string(bundle.onnx(name)), name))
            for name in engines
        }
        tiling = tiles.Tiling(architecture)
        if tune:
            tune_tiles(programs.values(), tiling, builds.report)
        for name, program in programs.items():
            builds.report(f"compiling {name} for {device}: {len(program.calls)} launches")
            plan = compiler.engine_plan(name, program, tiling, architecture)
            builds.put(CUDA_TARGET, name, f"{device}.zip", plan, PLAN_FORMAT, device)

    def _build_tensorrt(self, builds: Builds) -> None:
        with ExitStack() as stack:
            trt, bundle = TensorRt(self._device(stack)), builds.bundle
            for name, engine in bundle.manifest.engines.items():
                if not bundle.find_build(TENSORRT_TARGET, name, trt.name, trt.device_name):
                    builds.report(f"building {name} with {trt.name}")
                    content = trt.build(name, engine, bundle.onnx(name))
                    builds.put(TENSORRT_TARGET, name, "engine", content, trt.name, trt.device_name)


def _glue(builds: Builds) -> bytes:
    builds.report("compiling the fused attention-affine kernel")
    with needs_extra("export"):
        from ccr_export.cuda.compiler import glue_plan
    return glue_plan(builds.bundle.manifest)


def _names(architectures: Sequence[int]) -> str:
    return ", ".join(f"sm_{architecture}" for architecture in architectures)
