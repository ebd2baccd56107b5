"""The graphs that CPU backends run."""

from pathlib import Path

from ccr_export.builds import Builds
from ccr_runtime.backends.cpu_graphs import TILED
from ccr_runtime.backends.host import CPU_TARGET
from ccr_runtime.errors import needs_extra
from ccr_runtime.manifest import ENCODER, GENERATOR, translator


def build_cpu_targets(builds: Builds, int8: bool, calibration: Path | None) -> None:
    with needs_extra("export"):
        import onnx

        from ccr_export.tiled_graph import tiled_graph
        from ccr_export.widen import widen
    bundle = builds.bundle
    # Mappers and extractors run once per style, and are too narrow or too small for tiles.
    per_face = (ENCODER, GENERATOR, *map(translator, bundle.manifest.order))
    for engine in bundle.manifest.engines:
        source = onnx.load_from_string(bundle.onnx(engine))
        if bundle.manifest.precision == "fp16" and not bundle.find_build(CPU_TARGET, engine):
            builds.put(CPU_TARGET, engine, "onnx", widen(source).SerializeToString())
        if engine in per_face and not bundle.find_build(CPU_TARGET, engine, TILED):
            if tiled := tiled_graph(source):
                builds.put(CPU_TARGET, engine, "npz", tiled, TILED)
