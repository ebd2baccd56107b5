"""Real photos: reading and writing files, finding and aligning faces, pasting edits back."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ccr_runtime.photos.detection import FaceFinder
    from ccr_runtime.photos.formats import PICTURE_SUFFIXES
    from ccr_runtime.photos.reading import TooLargeError, read_rgb

__all__ = ["PICTURE_SUFFIXES", "FaceFinder", "TooLargeError", "read_rgb"]

_MODULES = {
    "PICTURE_SUFFIXES": "formats",
    "FaceFinder": "detection",
    "TooLargeError": "reading",
    "read_rgb": "reading",
}


def __getattr__(name: str) -> object:
    # Lazy, so that `photos.samples` loads no image library.
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
