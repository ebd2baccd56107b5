"""Which files `ccr-edit` reads and writes, settled before any work starts."""

import errno
import os
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ccr_runtime.errors import PhotoError, UsageError
from ccr_runtime.photos.formats import PICTURE_SUFFIXES, format_named


@dataclass(frozen=True)
class Job:
    photo: Path
    output: Path


def pictures_in(folder: Path) -> list[Path]:
    """Hidden files are left out: macOS puts a `._NAME.jpg` that is no picture beside each photo."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in PICTURE_SUFFIXES and not path.name.startswith(".") and not path.is_dir()
    )


def plan_jobs(inputs: list[Path], output: str, format_name: str | None) -> tuple[list[Job], bool]:
    """The jobs, and whether the output is a folder."""
    photos: list[Path] = []
    for path in inputs:
        found = pictures_in(path) if path.is_dir() else [path]
        if not found:
            raise PhotoError(f"{path} holds no pictures (subfolders are not searched)")
        photos += found
    kind = format_named(format_name) if format_name else None
    target = Path(output)
    many = len(inputs) > 1 or inputs[0].is_dir()
    names_a_picture = target.suffix.lower() in PICTURE_SUFFIXES
    if not (target.is_dir() or output.endswith(("/", os.sep)) or not target.suffix):
        if many and names_a_picture:
            raise UsageError(f"several photos need a folder as -o, and {output} names one file")
        if not many:
            if format_named(target.suffix) is not kind and kind:
                raise UsageError(f"--format {format_name} does not match the name {output}")
            return [Job(photos[0], target)], False

    def name(photo: Path) -> str:
        if kind is None or photo.suffix.lower() in kind.suffixes:
            return photo.name
        return photo.stem + kind.suffixes[0]

    distinct = {photo.absolute(): photo for photo in photos}.values()
    return [Job(photo, target / name(photo)) for photo in distinct], True


def check_nothing_is_lost(read: Iterable[Path], written: Iterable[tuple[Path, object]]) -> None:
    """Refuse outputs, each given with where it comes from, that would replace an input or each other."""
    inputs = {identity: path for path in read if (identity := _identity(path))}
    taken: dict[str, object] = {}
    for output, origin in written:
        if (identity := _identity(output)) in inputs:
            raise UsageError(f"{output} would overwrite the input {inputs[identity]}; choose another output")
        # Most desktops' disks tell neither case nor Unicode forms apart.
        key = _folded(str(output.absolute()))
        if key in taken:
            raise UsageError(f"{taken[key]} and {origin} would both be saved as {output}; edit them apart")
        taken[key] = origin


def prepare_folder(folder: Path, create: bool) -> None:
    if create:
        folder.mkdir(parents=True, exist_ok=True)
    if not folder.is_dir():
        raise OSError(errno.ENOENT, "no such folder to write into", str(folder))
    if not os.access(folder, os.W_OK | os.X_OK):
        raise OSError(errno.EACCES, "cannot write into this folder", str(folder))


class Sources:
    """The `--source` of each photo: one file for all, or a folder matched by file stem."""

    def __init__(self, path: Path) -> None:
        path.stat()
        self._path = path
        self._is_folder = path.is_dir()
        self.files = pictures_in(path) if self._is_folder else [path]
        self._by_stem: dict[str, list[Path]] = {}
        for file in self.files:
            self._by_stem.setdefault(_folded(file.stem), []).append(file)

    def of(self, photo: Path) -> Path:
        if not self._is_folder:
            return self._path
        matches = self._by_stem.get(_folded(photo.stem), [])
        matches = [match for match in matches if match.name == photo.name] or matches
        if len(matches) != 1:
            raise PhotoError(f"{photo}: {self._path} has {len(matches) or 'no'} pictures named {photo.stem}")
        return matches[0]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None
