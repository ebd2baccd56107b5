"""The graphs that CPU backends run."""

from functools import partial
from importlib import import_module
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

    current = {engine: build for engine in heavy if (build := bundle.find_build(INT8_TARGET, engine))}
    incomplete = len(current) < len(heavy)
    if int8:
        with needs_extra("openvino"):
            import_module("ccr_runtime.backends.openvino")  # nothing else could run or check the graphs
    if (incomplete and (int8 or current)) or calibration:
        kept = {engine: bundle.read(build.file) for engine, build in current.items() if incomplete}
        _build_int8(builds, heavy, kept, calibration)
    elif incomplete and any(build.target == INT8_TARGET for build in builds.earlier):
        builds.report("the INT8 graphs were of other weights and are gone; add --int8 for new ones")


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


def _build_int8(builds: Builds, engines: list[str], kept: dict[str, bytes], calibration: Path | None) -> None:
    with needs_extra("cpu"):
        import_module("ccr_runtime.backends.ort_cpu")  # it runs the calibration
    with needs_extra("export"):
        from ccr_export.calibration import calibration_faces
        from ccr_export.int8 import quantised_graphs
    bundle = builds.bundle
    faces = calibration_faces(calibration, bundle.manifest.size)
    builds.report(f"calibrating INT8 on {f'{len(faces)} faces' if calibration else 'the embedded portrait'}")
    for engine, graph in quantised_graphs(bundle, engines, kept, faces, builds.report).items():
        builds.put(INT8_TARGET, engine, "onnx", graph)
        _put_tiled(builds, INT8_TARGET, engine, graph)
