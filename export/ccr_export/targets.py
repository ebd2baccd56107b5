"""A bundle's ONNX -> what each target runs. It needs no torch, so it also works on the target machine."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ccr_export.builds import Builds, Report
from ccr_export.cpu_targets import build_cpu_targets
from ccr_export.gpu_targets import GpuTargets
from ccr_export.writer import BundleWriter, editing
from ccr_runtime.backends import create_backend, variants
from ccr_runtime.backends.base import Backend, Options
from ccr_runtime.bundle import Bundle
from ccr_runtime.errors import BackendError
from ccr_runtime.probe import check_once


@dataclass(frozen=True)
class Targets:
    gpu: GpuTargets
    int8: bool = False
    calibration: Path | None = None  # aligned faces; none means the embedded portrait


def build_targets(writer: BundleWriter, bundle: Bundle, targets: Targets, report: Report) -> Bundle:
    builds = Builds(writer, bundle, report)
    build_cpu_targets(builds, targets.int8, targets.calibration)
    targets.gpu.build(builds)
    return builds.bundle


def runnable_backends(bundle: Bundle, report: Report) -> Iterator[tuple[str, Backend]]:
    """The backends that can check the bundle here. Each takes one thread, as checks run side by side."""
    built = {build.target for build in bundle.manifest.builds}
    for label, (name, options) in reversed(variants(bundle).items()):
        if name == "tensorrt" and name not in built:
            continue  # loading it would build engines that nobody asked for
        try:
            backend = create_backend(name, bundle, Options(threads=1, **options))
        except BackendError as error:
            if name == "onnxruntime-cpu" and not isinstance(error.__cause__, ImportError):
                raise  # the reference backend must load
            if name in built:
                report(f"{name} is built but not run here, and checks itself at its first load: {error}")
        else:
            yield label, backend


def build_from_onnx(folder: Path, targets: Targets, report: Report) -> Bundle:
    """Add targets to a bundle without its checkpoint. The stored probe stands in for the checkpoint."""
    with editing(folder) as writer:
        bundle = build_targets(writer, Bundle.open(folder), targets, report)
        for name, backend in runnable_backends(bundle, report):
            report(f"checking on {name}")
            with closing(backend):
                check_once(backend, bundle)
        writer.commit(bundle.manifest)
    return bundle
