"""The graphs that CPU backends run."""

from functools import partial
from pathlib import Path

from ccr_export.builds import Builds
from ccr_runtime.backends.host import CPU_TARGET
from ccr_runtime.bundle import Bundle
from ccr_runtime.errors import needs_extra


def build_cpu_targets(builds: Builds, int8: bool, calibration: Path | None) -> None:
    bundle = builds.bundle
    if bundle.manifest.precision == "fp16":
        for engine in bundle.manifest.engines:
            builds.ensure(CPU_TARGET, engine, "onnx", partial(_cpu_graph, bundle, engine))


def _cpu_graph(bundle: Bundle, engine: str) -> bytes:
    with needs_extra("export"):
        import onnx

        from ccr_export.widen import widen
    return bytes(widen(onnx.load_from_string(bundle.onnx(engine))).SerializeToString())
