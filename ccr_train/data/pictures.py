"""Decodes every picture once, into a memory-mapped array in the user's cache."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image
from rich.console import Console
from rich.progress import track

from ccr_runtime.bundle import Bundle
from ccr_runtime.command import describe
from ccr_runtime.errors import PhotoError
from ccr_runtime.files import PARTIAL_PREFIX, atomic_path, cache_path, write_atomically
from ccr_runtime.photos import FaceFinder, read_rgb

Pixels = NDArray[np.uint8]
Reader = Callable[[Sequence[Path]], Pixels]
"""Makes one array from one item's files, or raises PhotoError."""

_CHUNK = 256  # bounds the decoded pictures that wait to be written


def with_progress(steps: range, title: str) -> Iterable[int]:
    """Shows a bar, on a terminal only."""
    console = Console(stderr=True)
    return track(steps, title, console=console, transient=True) if console.is_terminal else steps


def resize(pixels: Pixels, size: int) -> Pixels:
    if pixels.shape[:2] == (size, size):
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((size, size), Image.Resampling.LANCZOS, reducing_gap=3))


def face_reader(size: int, align_with: Path | None) -> Reader:
    """Reads aligned crops, or with a bundle, finds and aligns each photo's largest face."""
    if align_with:
        bundle = Bundle.open(align_with)
        finder = FaceFinder({name: bundle.read(file) for name, file in bundle.manifest.detector.items()})
        return lambda files: finder.align_largest(files[0], size)

    def read_aligned(files: Sequence[Path]) -> Pixels:
        pixels = read_rgb(files[0])
        height, width = pixels.shape[:2]
        if height != width:
            raise PhotoError(f"{files[0]} is {width}x{height}, so it is no aligned crop; pass --align")
        return resize(pixels, size)

    return read_aligned


def signature(items: Sequence[Sequence[Path]]) -> str:
    """Changes when any of the files does."""
    digest = hashlib.sha256()
    for files in items:
        for file in files:
            try:
                status = file.stat()
                digest.update(
                    os.fsencode(f"{file.name} {status.st_size} {status.st_mtime_ns} {status.st_ino}")
                )
            except OSError:
                digest.update(b"unreadable")  # reading it will say why
        digest.update(b"\n")
    return digest.hexdigest()[:16]


def cached_stack(
    name: str, items: Sequence[Sequence[Path]], read: Reader, shape: tuple[int, ...]
) -> tuple[Pixels, dict[int, str]]:
    """All items as one array, and why each failed item (left black) could not be read.

    The cache keeps one array per `name`, so a changed data set replaces its old copy.
    """
    folder = cache_path("faces") / hashlib.sha256(os.fsencode(f"{name} {shape}")).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    array = folder / f"{signature(items)}.uint8"
    notes = array.with_suffix(".json")
    with FileLock(folder / "lock"):
        if not (notes.is_file() and array.is_file() and array.stat().st_size == len(items) * np.prod(shape)):
            for pattern in ("*.json", "*.uint8", f"{PARTIAL_PREFIX}*"):
                for stale in folder.glob(pattern):
                    stale.unlink()
            write_atomically(notes, json.dumps(_decode_into(array, items, read, shape)).encode())
        failures = {int(row): why for row, why in json.loads(notes.read_text()).items()}
        return np.asarray(np.memmap(array, np.uint8, "r", shape=(len(items), *shape))), failures


def _decode_into(
    array: Path, items: Sequence[Sequence[Path]], read: Reader, shape: tuple[int, ...]
) -> dict[int, str]:
    failures = {}

    def attempt(row: int) -> bytes:
        try:
            return read(items[row]).tobytes()
        except (PhotoError, OSError) as error:
            failures[row] = describe(error)
            return np.zeros(shape, np.uint8).tobytes()

    threads = min(os.cpu_count() or 1, 16)
    with atomic_path(array) as partial, partial.open("wb") as file, ThreadPoolExecutor(threads) as pool:
        for start in with_progress(range(0, len(items), _CHUNK), "Reading"):
            file.writelines(pool.map(attempt, range(start, min(start + _CHUNK, len(items)))))
    return dict(sorted(failures.items()))
