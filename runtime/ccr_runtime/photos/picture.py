"""A finished picture, ready to show or save."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from ccr_runtime.errors import UsageError
from ccr_runtime.files import write_atomically
from ccr_runtime.photos.formats import PNG, format_named
from ccr_runtime.photos.photo import Photo
from ccr_runtime.photos.writing import encode_photo


class Picture:
    """The result of an edit, with its source's mode, depth and profile."""

    def __init__(self, photo: Photo, source_path: Path | None = None) -> None:
        self._photo = photo
        self._source_path = source_path
        self.size = photo.size
        self.has_alpha = photo.has_alpha
        self.format = (photo.origin.format or PNG).name

    def image(self) -> Image.Image:
        """As a PIL image, with the profile in its `info`. Pillow holds grey at 16 bits, but colour at 8."""
        photo = self._photo
        if isinstance(photo.pixels, np.ndarray) and photo.mode == "L":
            image = Image.fromarray(photo.pixels[..., 0])
        else:
            image = photo.image()
        if photo.colours.profile:
            image.info["icc_profile"] = photo.colours.profile
        return image

    def array(self) -> np.ndarray:
        """As H,W,C at full depth: uint8, or uint16 over its whole range."""
        pixels = self._photo.pixels
        return np.atleast_3d(np.array(pixels))

    def encode(self, format: str | None = None, *, keep_location: bool = False) -> bytes:
        """As a file's bytes, by default in the source's format."""
        return encode_photo(
            self._photo, format_named(self.format if format is None else format), keep_location
        )

    def save(self, path: str | os.PathLike[str], *, keep_location: bool = False) -> None:
        """Write atomically, in the format that the suffix names, or without one in the source's."""
        content = self.encode(Path(path).suffix or None, keep_location=keep_location)
        write_beside(self._source_path, Path(path), content)


def write_beside(photo: Path | None, output: Path, content: bytes) -> None:
    """Write a file, but never over the photo that it came from."""
    if photo and output.exists() and photo.exists() and output.samefile(photo):
        raise UsageError(f"{output} is the photo being edited; save under another name")
    write_atomically(output, content)
