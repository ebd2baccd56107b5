"""The file formats that are read and written, and what each can hold."""

import re
from dataclasses import dataclass

from ccr_runtime.errors import UsageError


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]
    media_type: str
    signature: bytes
    """A pattern for the file's first bytes. Names lie: phones and browsers save one format as another."""
    modes: tuple[str, ...]
    max_bits: int = 8
    max_side: int = 2**31 - 1
    holds_profile: bool = True


_PLAIN = ("L", "LA", "RGB", "RGBA")
JPEG = Format(
    "JPEG", (".jpg", ".jpeg", ".jpe", ".jfif"), "image/jpeg", rb"\xff\xd8\xff", ("L", "RGB", "CMYK"), 8, 65500
)
PNG = Format("PNG", (".png",), "image/png", rb"\x89PNG", _PLAIN, 16)
WEBP = Format("WEBP", (".webp",), "image/webp", rb"RIFF....WEBP", ("RGB", "RGBA"), 8, 16383)
AVIF = Format("AVIF", (".avif",), "image/avif", rb"....ftyp(....)*avi[fs]", ("L", "RGB", "RGBA"), 12, 32768)
HEIC = Format(
    "HEIC", (".heic", ".heif", ".hif"), "image/heic", rb"....ftyp(he[iv].|m[is]f1)", _PLAIN, 12, 16384
)
TIFF = Format("TIFF", (".tif", ".tiff"), "image/tiff", rb"II[*+]\0|MM\0[*+]", (*_PLAIN, "CMYK"), 16)
BMP = Format("BMP", (".bmp",), "image/bmp", rb"BM", ("L", "RGB"), holds_profile=False)
GIF = Format("GIF", (".gif",), "image/gif", rb"GIF8", ("L", "RGB", "RGBA"), 8, 65535, holds_profile=False)

FORMATS = (JPEG, PNG, WEBP, AVIF, HEIC, TIFF, BMP, GIF)
PICTURE_SUFFIXES = frozenset(suffix for kind in FORMATS for suffix in kind.suffixes)


def format_of_content(start: bytes) -> Format | None:
    return next((kind for kind in FORMATS if re.match(kind.signature, start, re.DOTALL)), None)


def format_named(name: str) -> Format:
    """The format that a suffix or a name such as `png` means."""
    suffix = "." + name.lower().removeprefix(".")
    for kind in FORMATS:
        if suffix in kind.suffixes:
            return kind
    known = ", ".join(kind.suffixes[0][1:] for kind in FORMATS)
    raise UsageError(f"unknown picture format {name!r}; choose from {known}")
