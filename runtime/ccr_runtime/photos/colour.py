"""Between a photo's own colour space and sRGB, which the model works in."""

import io
import struct
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

# The XYZ of red, green and blue under D50, by their ITU-T H.273 code.
_PRIMARIES = {
    9: ("2020", ((0.67348, 0.27904, -0.00193), (0.16567, 0.67534, 0.02998), (0.12505, 0.04561, 0.79685))),
    12: ("D-P3", ((0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407))),
}
_PROFILE_SPACES = {"L": b"GRAY", "RGB": b"RGB ", "CMYK": b"CMYK"}


def to_image(pixels: np.ndarray, mode: str) -> Image.Image:
    """uint8 H,W,C as a PIL image."""
    return Image.frombytes(mode, pixels.shape[1::-1], np.ascontiguousarray(pixels).data)


def to_array(image: Image.Image) -> np.ndarray:
    """An 8-bit PIL image as read-only uint8 H,W,C."""
    return np.asarray(image).reshape(image.height, image.width, -1)


class Colours:
    """Converts uint8 H,W,C pixels of one space: `L`, `RGB` or `CMYK`, with or without an ICC profile."""

    def __init__(self, space: str, profile: bytes | None) -> None:
        self.space = space
        # Viewers ignore a profile that is damaged or is for another space.
        self.profile = profile if profile and profile[16:20] == _PROFILE_SPACES[space] else None
        self._forward, self._back = _transforms(space, self.profile) if self.profile else (None, None)

    @property
    def is_srgb(self) -> bool:
        return self.space == "RGB" and self._forward is None

    def image_to_srgb(self, image: Image.Image) -> Image.Image:
        return self._forward.apply(image) if self._forward else image.convert("RGB")

    def to_srgb(self, pixels: np.ndarray) -> np.ndarray:
        return pixels if self.is_srgb else to_array(self.image_to_srgb(to_image(pixels, self.space)))

    def from_srgb(self, pixels: np.ndarray) -> np.ndarray:
        if self.is_srgb:
            return pixels
        image = to_image(pixels, "RGB")
        return to_array(self._back.apply(image) if self._back else image.convert(self.space))


@lru_cache(8)
def _transforms(
    space: str, profile: bytes
) -> tuple[ImageCms.ImageCmsTransform | None, ImageCms.ImageCmsTransform | None]:
    forward = back = None
    options = (ImageCms.Intent.RELATIVE_COLORIMETRIC, ImageCms.Flags.BLACKPOINTCOMPENSATION)
    srgb = ImageCms.createProfile("sRGB")
    with suppress(OSError, ImageCms.PyCMSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        forward = ImageCms.buildTransform(own, srgb, space, "RGB", *options)
        if space == "RGB" and _changes_nothing(forward):
            return None, None
        # A scanner's profile may have no way back. The change is then applied in sRGB's units.
        back = ImageCms.buildTransform(srgb, own, "RGB", space, *options)
    return forward, back


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    """Most profiles are sRGB under another name, and converting would only cost time and rounding."""
    cube = (np.indices((6, 6, 6)).reshape(3, 1, -1).T * 51).astype(np.uint8)
    return bool(np.abs(to_array(transform.apply(to_image(cube, "RGB"))).astype(int) - cube).max() <= 1)


def profile_for_primaries(code: int) -> bytes | None:
    """An ICC profile for a wide gamut that a file names by code alone, so that any format can carry it."""
    if code not in _PRIMARIES:
        return None
    name, colourants = _PRIMARIES[code]
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, colourant in zip((b"rXYZ", b"gXYZ", b"bXYZ"), colourants, strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in colourant))
    struct.pack_into(">6H", profile, 24, 2000, 1, 1, 0, 0, 0)  # a fixed date, for the same bytes each time
    return bytes(profile).replace("sRGB".encode("utf-16-be"), name.encode("utf-16-be"))
