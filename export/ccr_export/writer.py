"""Changing a bundle so that it is whole at every instant.

Files are named by their content and never rewritten, so new ones do not disturb the old manifest.
Replacing the manifest is the commit. Only then are files that it no longer names removed.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ccr_runtime.bundle import MANIFEST_NAME, read_manifest
from ccr_runtime.errors import BundleError, UsageError
from ccr_runtime.files import PARTIAL_PREFIX, write_atomically
from ccr_runtime.manifest import ENCODER, FileRef, Manifest, NewerFormatError, format_manifest

LOCK_NAME = ".ccr-lock"
_SUBFOLDERS = ("cpu", "cuda", "detector", "glue", "int8", "probes", "tensorrt")
_OUR_FILE = re.compile(rf".+\.[0-9a-f]{{12}}\.(onnx|npz|zip|engine|json)|{re.escape(PARTIAL_PREFIX)}\w+")


class BundleWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.previous = _previous_manifest(folder)
        self.created: list[Path] = []

    def add(self, name: str, content: bytes) -> FileRef:
        """Store `content` under `name`, with a short hash before the suffix."""
        sha256 = hashlib.sha256(content).hexdigest()
        stem, suffix = name.rsplit(".", 1)
        file = FileRef(f"{stem}.{sha256[:12]}.{suffix}", sha256)
        path = self.folder / file.path
        if not path.exists():
            self.created.append(path)
        elif path.read_bytes() == content:
            return file
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, content)
        return file

    def commit(self, manifest: Manifest) -> None:
        # Cleared first: an interrupt just after the swap must not remove what the new manifest names.
        created, self.created = self.created, []
        try:
            write_atomically(self.folder / MANIFEST_NAME, format_manifest(manifest))
        except OSError:
            self.created = created
            raise
        files = (*manifest.source_files(), *(build.file for build in manifest.builds))
        named = {self.folder / file.path for file in files}
        for folder in self._folders():
            for path in folder.iterdir():
                if _OUR_FILE.fullmatch(path.name) and path not in named:
                    with suppress(OSError):
                        path.unlink()

    def tidy(self) -> None:
        """Remove what was added but never committed."""
        for path in self.created:
            path.unlink(missing_ok=True)
        for folder in self._folders()[1:]:
            with suppress(OSError):
                folder.rmdir()

    def _folders(self) -> list[Path]:
        subfolders = [self.folder / name for name in _SUBFOLDERS]
        return [self.folder, *(path for path in subfolders if path.is_dir() and not path.is_symlink())]


def check_destination(folder: Path) -> None:
    """Refuse anything but a bundle, an empty or new folder, or what a killed export left."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file; --out needs a folder")
    names = [path.name for path in folder.iterdir()]
    if names and LOCK_NAME not in names and not any(_is_encoder(name) for name in names):
        try:
            read_manifest(folder)
        except BundleError as error:
            raise UsageError(
                f"{folder} holds other files and is not a bundle; choose another --out"
            ) from error


@contextmanager
def editing(folder: Path) -> Iterator[BundleWriter]:
    """Hold the bundle's lock, so that a second exporter waits and then builds on the first one's result."""
    check_destination(folder)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK_NAME):
        writer = BundleWriter(folder)
        try:
            yield writer
        finally:
            writer.tidy()
            if [path.name for path in folder.iterdir()] == [LOCK_NAME]:
                with suppress(OSError):
                    (folder / LOCK_NAME).unlink()
                    if is_new:
                        folder.rmdir()


def _is_encoder(name: str) -> bool:
    return name.startswith(f"{ENCODER}.") and bool(_OUR_FILE.fullmatch(name))


def _previous_manifest(folder: Path) -> Manifest | None:
    try:
        return read_manifest(folder)
    except NewerFormatError:
        raise
    except BundleError:
        return None  # absent, or damaged beyond use: exporting again is the repair
