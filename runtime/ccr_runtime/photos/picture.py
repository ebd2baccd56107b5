"""A finished picture, ready to show or save."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
from PIL import Image

from ccr_runtime.errors import UsageError
from ccr_runtime.files import write_atomically
from ccr_runtime.photos.formats import PNG, format_named
from ccr_runtime.photos.photo import Photo, Tile
from ccr_runtime.photos.writing import encode_photo


class Picture:
    """The result of an edit, with its source's mode, depth and profile."""

    def __init__(
        self,
        photo: Photo,
        tiles: Sequence[Tile] = (),
        source_path: Path | None = None,
        lock: AbstractContextManager[object] | None = None,
    ) -> None:
        """`lock` is the one that every reader of `photo` holds."""
        self._photo, self._tiles, self._lock = photo, list(tiles), lock or nullcontext()
        self._source_path = source_path
        self.size = photo.size
        self.format = (photo.origin.format or PNG).name

    def image(self) -> Image.Image:
        """As a PIL image, with the profile in its `info`. Pillow holds grey at 16 bits, but colour at 8."""
        photo = self._edited()
        if isinstance(photo.pixels, np.ndarray) and photo.mode == "L":
            image = Image.fromarray(photo.pixels[..., 0])
        else:
            image = photo.image()
        if photo.colours.profile:
            image.info["icc_profile"] = photo.colours.profile
        return image

    def array(self) -> np.ndarray:
        """As H,W,C at full depth: uint8, or uint16 over its whole range."""
        return np.atleast_3d(np.array(self._edited().pixels))

    def encode(self, format: str | None = None, *, keep_location: bool = False) -> bytes:
        """As a file's bytes, by default in the source's format."""
        kind = format_named(self.format if format is None else format)
        with self._lock, self._photo.showing(self._tiles):
            return encode_photo(self._photo, kind, keep_location)

    def media_type(self, format: str | None = None) -> str:
        return format_named(format or self.format).media_type

    def save(self, path: str | os.PathLike[str], *, keep_location: bool = False) -> None:
        """Write atomically, in the format that the suffix names, or without one in the source's."""
        content = self.encode(Path(path).suffix or None, keep_location=keep_location)
        write_beside(self._source_path, Path(path), content)

    def _edited(self) -> Photo:
        with self._lock:
            return self._photo.with_tiles(self._tiles)


def write_beside(photo: Path | None, output: Path, content: bytes) -> None:
    """Write a file, but never over the photo that it came from."""
    if photo and output.exists() and photo.exists() and output.samefile(photo):
        raise UsageError(f"{output} is the photo being edited; save under another name")
    write_atomically(output, content)
