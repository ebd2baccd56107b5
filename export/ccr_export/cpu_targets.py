"""The graphs that CPU backends run."""

from functools import partial
from pathlib import Path

from ccr_export.builds import Builds
from ccr_runtime.backends.cpu_graphs import INT8_TARGET, TILED
from ccr_runtime.backends.host import CPU_TARGET
from ccr_runtime.bundle import Bundle
from ccr_runtime.errors import needs_extra
from ccr_runtime.manifest import ENCODER, GENERATOR, Manifest, translator


def build_cpu_targets(builds: Builds, int8: bool, calibration: Path | None) -> None:
    bundle = builds.bundle
    heavy = _heavy_engines(bundle.manifest)
    for engine in bundle.manifest.engines:
        if bundle.manifest.precision == "fp16":
            builds.ensure(CPU_TARGET, engine, "onnx", partial(_widened, bundle, engine))
        if engine in heavy and not bundle.find_build(CPU_TARGET, engine, TILED):
            _put_tiled(builds, CPU_TARGET, engine, bundle.onnx(engine))

    missing = [engine for engine in heavy if not bundle.find_build(INT8_TARGET, engine)]
    if int8 and (missing or calibration):
        _build_int8(builds, missing or heavy, calibration)
    elif missing and any(build.target == INT8_TARGET for build in builds.earlier):
        builds.report(f"not in INT8, since --int8 was not given: {', '.join(missing)}")


def _heavy_engines(manifest: Manifest) -> list[str]:
    """Those that every face goes through. Mappers and extractors are small, and run once per style."""
    return [ENCODER, GENERATOR, *map(translator, manifest.order)]


def _widened(bundle: Bundle, engine: str) -> bytes:
    with needs_extra("export"):
        import onnx

        from ccr_export.widen import widen
    return bytes(widen(onnx.load_from_string(bundle.onnx(engine))).SerializeToString())


def _put_tiled(builds: Builds, target: str, engine: str, graph: bytes) -> None:
    with needs_extra("export"):
        from ccr_export.tiled_graph import tiled_graph
    if archive := tiled_graph(graph):
        builds.put(target, engine, "npz", archive, TILED)


def _build_int8(builds: Builds, engines: list[str], calibration: Path | None) -> None:
    with needs_extra("openvino"):
        import ccr_runtime.backends.openvino  # noqa: F401 - the graphs must not go unchecked
    with needs_extra("cpu"):
        import ccr_runtime.backends.ort_cpu  # noqa: F401, RUF100 - it runs the calibration
    with needs_extra("export"):
        from ccr_export.calibration import calibration_faces
        from ccr_export.int8 import quantised_graphs
    bundle = builds.bundle
    faces = calibration_faces(calibration, bundle.manifest.size)
    builds.report(f"calibrating INT8 on {f'{len(faces)} faces' if calibration else 'the embedded portrait'}")
    for engine, graph in quantised_graphs(bundle, engines, faces, builds.report).items():
        builds.put(INT8_TARGET, engine, "onnx", graph)
        _put_tiled(builds, INT8_TARGET, engine, graph)
