"""Reading a bundle: nothing leaves it unless it matches its hash."""

import hashlib
import io
import os
from pathlib import Path

import msgspec
import numpy as np

from ccr_runtime.errors import BundleError
from ccr_runtime.manifest import ENCODER, GLUE, Build, FileRef, Manifest, parse_manifest, translator

MANIFEST_NAME = "manifest.json"
MAX_MANIFEST_BYTES = 16 << 20


class Bundle:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder.resolve()
        self.manifest = manifest

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "Bundle":
        bundle = cls(Path(folder), read_manifest(Path(folder)))
        bundle.check_sources()
        return bundle

    def check_sources(self) -> None:
        for file in self.manifest.source_files():
            self.read(file)

    def read(self, file: FileRef) -> bytes:
        path = Path(os.path.realpath(self.folder / file.path))
        if not path.is_relative_to(self.folder):
            raise BundleError(f"{file.path} links to a file outside the bundle {self.folder}; copy it in")
        if not path.is_file():
            raise BundleError(f"{path} is missing; copy or export the bundle again")
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != file.sha256:
            raise BundleError(f"{path} is damaged (wrong SHA-256); copy or export the bundle again")
        return content

    def read_arrays(self, file: FileRef) -> dict[str, np.ndarray]:
        return dict(np.load(io.BytesIO(self.read(file)), allow_pickle=False))

    def onnx(self, engine: str) -> bytes:
        return self.read(self.manifest.engines[engine].onnx)

    def source_sha256(self, engine: str) -> str:
        if engine == GLUE:  # these kernels depend on shapes and types alone
            served = [self.manifest.engines[name] for name in (ENCODER, translator(self.manifest.order[0]))]
            return hashlib.sha256(
                msgspec.json.encode([(one.inputs, one.outputs) for one in served])
            ).hexdigest()
        source = self.manifest.engines.get(engine)
        return source.onnx.sha256 if source else ""

    def find_build(self, target: str, engine: str, library: str = "", device: str = "") -> Build | None:
        """The build of this very ONNX for this library and device, if the bundle has one."""
        key = (target, engine, self.source_sha256(engine), library, device)
        for build in self.manifest.builds:
            if (build.target, build.engine, build.source_sha256, build.library, build.device) == key:
                return build
        return None


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_NAME
    if not path.is_file():
        raise BundleError(f"no bundle at {folder} (no {MANIFEST_NAME}); make one with ccr-export --fp16")
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise BundleError(f"{path} is too large to be the manifest of a CCR bundle")
    return parse_manifest(path.read_bytes(), path)
