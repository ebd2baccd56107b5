"""An upright picture in its own colour space and depth, and cheap access to parts of it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import cv2
import numpy as np
from PIL import Image

from ccr_runtime.photos.colour import Colours, to_array, to_image
from ccr_runtime.photos.formats import Format

Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels."""
Tile = tuple[Box, Image.Image | np.ndarray]
"""New pixels for a box, held as the photo holds its own."""

OVERVIEW_SIDE = 700
_STRIP_PIXELS = 2**22


@dataclass(frozen=True)
class Origin:
    """What a photo's file said besides its pixels, as far as it goes into the edited file."""

    format: Format | None = None
    bits: int = 8
    lossless: bool = True
    exif: Image.Exif = field(default_factory=Image.Exif)
    dpi: tuple[float, float] | None = None
    jpeg_tables: list[list[int]] | None = None
    jpeg_subsampling: int = 0
    png_colour_chunks: tuple[tuple[bytes, bytes], ...] = ()


@dataclass(frozen=True, eq=False)
class Photo:
    pixels: Image.Image | np.ndarray
    """8-bit pixels stay in Pillow, which spares two copies of the whole. Deeper ones are uint16 H,W,C."""
    mode: str
    """L, LA, RGB, RGBA or CMYK."""
    colours: Colours
    origin: Origin
    name: str

    @property
    def size(self) -> tuple[int, int]:
        if isinstance(self.pixels, np.ndarray):
            return self.pixels.shape[1], self.pixels.shape[0]
        return self.pixels.size

    @property
    def has_alpha(self) -> bool:
        return self.mode.endswith("A")

    def read(self, box: Box) -> np.ndarray:
        """H,W,C at full depth, with alpha."""
        if isinstance(self.pixels, np.ndarray):
            return self.pixels[box[1] : box[3], box[0] : box[2]]
        return to_array(self.pixels.crop(box))

    def with_tiles(self, tiles: list[Tile]) -> "Photo":
        edited = replace(self, pixels=self.pixels.copy())
        for box, pixels in tiles:
            edited._write(box, pixels)
        return edited

    @contextmanager
    def showing(self, tiles: list[Tile]) -> Iterator[None]:
        """Put the tiles in for a while. Copying a large photo takes as long as encoding it."""
        covered: list[Tile] = []
        try:
            for box, pixels in tiles:
                own = self.pixels.crop(box) if isinstance(self.pixels, Image.Image) else self.read(box).copy()
                covered.append((box, own))
                self._write(box, pixels)
            yield
        finally:
            for box, own in covered:
                self._write(box, own)

    def _write(self, box: Box, pixels: Image.Image | np.ndarray) -> None:
        if isinstance(self.pixels, np.ndarray):
            self.pixels[box[1] : box[3], box[0] : box[2]] = pixels
        else:
            self.pixels.paste(cast(Image.Image, pixels), box)

    def image(self) -> Image.Image:
        """The whole picture at 8 bits. It may be the photo's own, so do not change it."""
        if isinstance(self.pixels, np.ndarray):
            return to_image(_to_bytes(self.pixels), self.mode)
        return self.pixels

    def shrunk(self, max_side: int) -> "Photo":
        """An 8-bit copy that fits in a square, or the photo itself if it does already."""
        if max_side >= max(self.size):
            return self
        scale = max_side / max(self.size)
        width, height = (max(1, round(side * scale)) for side in self.size)
        image = self.image().resize((width, height), Image.Resampling.BICUBIC, reducing_gap=1.5)
        return replace(self, pixels=image, origin=replace(self.origin, bits=8, dpi=None, jpeg_tables=None))

    def srgb(self) -> np.ndarray:
        """The whole picture as a viewer shows it on white: uint8 H,W,3."""
        return self.colours.to_srgb(self.reduced(1))

    def reduced(self, factor: int, box: Box | None = None) -> np.ndarray:
        """uint8 H,W,C in the photo's own space, on white, with `factor` (a power of two) pixels to one."""
        box = box or (0, 0, *self.size)
        if factor < self._overview_factor:
            return self._reduce(factor, box)
        left, top, right, bottom = box
        return self._level(factor)[top // factor : -(-bottom // factor), left // factor : -(-right // factor)]

    def view(self, to_photo: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Resample as `reduced` does, through a 2,3 similarity from the view's pixels to the photo's."""
        zoom = zoom_of(to_photo)
        factor = 2 ** max(0, math.floor(math.log2(zoom)))
        left, top, right, bottom = self.bounds(to_photo, size, margin=8 * factor)
        left, top = left - left % factor, top - top % factor
        part = self.reduced(factor, (left, top, right, bottom))
        scales = np.full(2, 1 / factor)
        if zoom / factor > 1.05:
            own = part.shape[1::-1]
            width, height = (max(1, round(side * factor / zoom)) for side in own)
            part = to_array(
                to_image(part, self.colours.space).resize((width, height), Image.Resampling.LANCZOS)
            )
            scales *= np.divide((width, height), own)
        to_part = to_photo * scales[:, None]
        to_part[:, 2] += (0.5 - np.array([left, top])) * scales - 0.5
        return warp(part, to_part, size, cv2.INTER_CUBIC, cv2.BORDER_REFLECT)

    def bounds(self, to_photo: np.ndarray, size: tuple[int, int], margin: int = 0) -> Box:
        """The part of the photo, never empty, that a view touches."""
        (width, height), (left, top, right, bottom) = self.size, footprint(to_photo, size, margin)
        left, top = min(max(left, 0), width - 1), min(max(top, 0), height - 1)
        return left, top, min(max(right, left + 1), width), min(max(bottom, top + 1), height)

    @cached_property
    def _overview_factor(self) -> int:
        return 1 << max(0, (max(self.size) // OVERVIEW_SIDE).bit_length() - 1)

    @cached_property
    def _levels(self) -> dict[int, np.ndarray]:
        return {self._overview_factor: self._reduce(self._overview_factor, (0, 0, *self.size))}

    def _level(self, factor: int) -> np.ndarray:
        if factor not in self._levels:
            self._levels[factor] = _halve(self._level(factor // 2))
        return self._levels[factor]

    def _reduce(self, factor: int, box: Box) -> np.ndarray:
        # In strips, so that no copy of a huge photo is made at full size.
        left, top, right, bottom = box
        rows = factor * max(1, _STRIP_PIXELS // (factor * (right - left)))
        strips = [
            self._reduce_strip(factor, (left, start, right, min(start + rows, bottom)))
            for start in range(top, bottom, rows)
        ]
        return np.concatenate(strips) if len(strips) > 1 else strips[0]

    def _reduce_strip(self, factor: int, box: Box) -> np.ndarray:
        if isinstance(self.pixels, Image.Image) and factor > 1 and not self.has_alpha:
            return to_array(self.pixels.reduce(factor, box))
        strip = on_white(to_image(_to_bytes(self.read(box)), self.mode))
        return to_array(strip.reduce(factor) if factor > 1 else strip)


def on_white(image: Image.Image) -> Image.Image:
    if not image.mode.endswith("A"):
        return image
    page = Image.new(image.mode[:-1], image.size, "white")
    page.paste(image.convert(page.mode), mask=image.getchannel("A"))
    return page


def footprint(to_photo: np.ndarray, size: tuple[int, int], margin: int = 0) -> Box:
    """The box that a view's interpolated pixels can reach, whether in the photo or not."""
    corners = np.array([[-1, -1, 1], [size[0], -1, 1], [-1, size[1], 1], [*size, 1]]) @ to_photo.T
    (left, top), (right, bottom) = np.floor(corners.min(0)) - margin, np.ceil(corners.max(0)) + margin
    return int(left), int(top), int(right), int(bottom)


def zoom_of(similarity: np.ndarray) -> float:
    return math.hypot(similarity[0, 0], similarity[1, 0])


def blur_for_zoom(pixels: np.ndarray, zoom: float) -> np.ndarray:
    """Remove the detail that would alias when `zoom` pixels become one."""
    if zoom < 1.1:
        return pixels
    return cv2.GaussianBlur(pixels, (0, 0), 0.45 * math.sqrt(zoom**2 - 1)).reshape(pixels.shape)


def warp(
    pixels: np.ndarray,
    to_source: np.ndarray,
    size: tuple[int, int],
    method: int = cv2.INTER_LINEAR,
    border: int = cv2.BORDER_CONSTANT,
) -> np.ndarray:
    """Sample H,W,C pixels where a 2,3 matrix sends the result's pixel centres."""
    warped = cv2.warpAffine(pixels, to_source, size, flags=method | cv2.WARP_INVERSE_MAP, borderMode=border)
    return warped.reshape(size[1], size[0], -1)


def _halve(pixels: np.ndarray) -> np.ndarray:
    height, width, channels = pixels.shape
    even = cv2.copyMakeBorder(pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
    size = (width + 1) // 2, (height + 1) // 2
    return cv2.resize(even, size, interpolation=cv2.INTER_AREA).reshape(size[1], size[0], channels)


def _to_bytes(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    return cv2.convertScaleAbs(pixels, alpha=1 / 257).reshape(pixels.shape)
