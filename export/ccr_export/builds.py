"""The list of builds in a bundle that is being written."""

from collections.abc import Callable

from msgspec.structs import replace

from ccr_export.writer import BundleWriter
from ccr_runtime.bundle import Bundle
from ccr_runtime.errors import BundleError
from ccr_runtime.manifest import Build

Report = Callable[[str], None]


class Builds:
    """The bundle's builds so far. Stale ones are dropped, and current ones are not made again."""

    def __init__(self, writer: BundleWriter, bundle: Bundle, report: Report) -> None:
        self.report = report
        self._writer = writer
        self.earlier = bundle.manifest.builds
        current = [build for build in self.earlier if _is_current(bundle, build)]
        self.bundle = Bundle(bundle.folder, replace(bundle.manifest, builds=tuple(current)))

    def ensure(
        self,
        target: str,
        engine: str,
        suffix: str,
        make: Callable[[], bytes],
        library: str = "",
        device: str = "",
    ) -> None:
        if not self.bundle.find_build(target, engine, library, device):
            self.put(target, engine, suffix, make(), library, device)

    def put(
        self, target: str, engine: str, suffix: str, content: bytes, library: str = "", device: str = ""
    ) -> None:
        file = self._writer.add(f"{target}/{engine}.{suffix}", content)
        build = Build(target, engine, self.bundle.source_sha256(engine), library, device, file)
        manifest, replaced = self.bundle.manifest, self.bundle.find_build(target, engine, library, device)
        builds = (*(other for other in manifest.builds if other != replaced), build)
        self.bundle = Bundle(self.bundle.folder, replace(manifest, builds=builds))


def _is_current(bundle: Bundle, build: Build) -> bool:
    try:
        bundle.read(build.file)
    except BundleError:
        return False
    return build.source_sha256 == bundle.source_sha256(build.engine)
