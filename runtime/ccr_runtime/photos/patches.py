"""A change worked out at low resolution, and how it lands on the photo's own pixels."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ccr_runtime.photos.photo import Box, Photo, blur_for_zoom, warp, zoom_of

_TILE = 192
_MIN_ZOOM_FOR_DETAIL = 1.2
_FLAT_VARIANCE = 2.0
_MAX_GAIN = 1.0


@dataclass(frozen=True)
class Patch:
    """Adds `gain * pixel + offset` to each pixel. Both are float32 H,W,C, in levels of 0 to 255."""

    offset: np.ndarray
    gain: np.ndarray | None
    to_photo: np.ndarray

    @property
    def size(self) -> tuple[int, int]:
        return self.offset.shape[1], self.offset.shape[0]

    def scaled(self, across: float, down: float) -> "Patch":
        """The same patch for a smaller copy of the photo."""
        to_photo = self.to_photo * [[across], [down]]
        to_photo[:, 2] += (across - 1) / 2, (down - 1) / 2
        shrink = 1 / zoom_of(to_photo)
        gain = None if self.gain is None else blur_for_zoom(self.gain, shrink)
        return Patch(blur_for_zoom(self.offset, shrink), gain, to_photo)


def smoothstep(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Exactly 0 up to `low`, exactly 1 from `high`, and smooth between."""
    ramp: np.ndarray = np.clip((values - np.float32(low)) * np.float32(1 / (high - low)), 0, 1)
    return np.asarray(ramp * ramp * (3 - 2 * ramp))


def per_channel(plane: np.ndarray, channels: int = 3) -> np.ndarray:
    """H,W -> H,W,C. NumPy's broadcasting is several times slower along so short an axis."""
    return cv2.merge([plane] * channels).reshape(*plane.shape, channels)


def channel_mean(pixels: np.ndarray) -> np.ndarray:
    return cv2.transform(pixels, np.full((1, pixels.shape[2]), 1 / pixels.shape[2]))


def make_patch(source: np.ndarray, change: np.ndarray, to_photo: np.ndarray) -> Patch | None:
    """The patch for a view's `change` (float32), given its `source` pixels. None if nothing changes."""
    left, top, width, height = cv2.boundingRect((channel_mean(np.abs(change)) > 0.05).view(np.uint8))
    if not width:
        return None
    zoom = zoom_of(to_photo)
    margin = 8 + int(2 / zoom)
    start = max(0, left - margin), max(0, top - margin)
    window = np.s_[start[1] : top + height + margin, start[0] : left + width + margin]
    source, change = source[window], change[window]
    to_photo = to_photo @ [[1, 0, start[0]], [0, 1, start[1]], [0, 0, 1]]
    if zoom < _MIN_ZOOM_FOR_DETAIL:
        return Patch(blur_for_zoom(change, 1 / zoom), None, to_photo)

    source = source.astype(np.float32)
    gain = per_channel(_detail_gain(channel_mean(source), channel_mean(change)), source.shape[2])
    return Patch(change - gain * source, gain, to_photo)


def _detail_gain(source: np.ndarray, change: np.ndarray) -> np.ndarray:
    """How the finest detail that the model saw has changed, which the finer detail then follows.

    It is 0 where detail is kept, above 0 where it is amplified (hair made lighter) and -1 where it is gone.
    That last case is what keeps a removed frame from coming back as a sharp ghost.
    """
    detail, detail_change = (plane - cv2.blur(plane, (3, 3)) for plane in (source, change))
    covariance = cv2.GaussianBlur(detail * detail_change, (7, 7), 1.6)
    variance = cv2.GaussianBlur(detail * detail, (7, 7), 1.6)
    gain = covariance / (variance + _FLAT_VARIANCE)
    gain += np.minimum(gain + 0.55, 0)  # what is mostly gone should leave no sharp trace at all
    return cv2.GaussianBlur(np.clip(gain, -1, _MAX_GAIN), (3, 3), 0)


def apply_patches(source: Photo, patches: Sequence[Patch]) -> Photo:
    """A copy of the photo with the patches added. Only the tiles that they touch are read or written."""
    edited = source.copy()
    tiles: dict[Box, list[tuple[Patch, np.ndarray]]] = {}
    for patch in patches:
        for box, to_patch in _tiles(source, patch):
            tiles.setdefault(box, []).append((patch, to_patch))
    for box, layers in tiles.items():
        edited.write(box, _patched(source.read(box), source.has_alpha, layers))
    return edited


def _tiles(photo: Photo, patch: Patch) -> list[tuple[Box, np.ndarray]]:
    """The tiles that a patch changes, each with the map from its pixels to the patch's."""
    left, top, right, bottom = photo.bounds(patch.to_photo, patch.size)
    (width, height), to_patch = photo.size, cv2.invertAffineTransform(patch.to_photo)
    reach = np.abs(to_patch[:, :2]).sum(axis=1) * _TILE / 2 + 2
    tiles = []
    for y, x in itertools.product(
        range(top - top % _TILE, bottom, _TILE), range(left - left % _TILE, right, _TILE)
    ):
        centre = to_patch @ (x + _TILE / 2, y + _TILE / 2, 1)
        (x0, y0), (x1, y1) = np.maximum([centre - reach, centre + reach + 1], 0).astype(int)
        if patch.offset[y0:y1, x0:x1].any():
            box = x, y, min(x + _TILE, width), min(y + _TILE, height)
            tiles.append((box, to_patch @ [[1, 0, x], [0, 1, y], [0, 0, 1]]))
    return tiles


def _patched(pixels: np.ndarray, has_alpha: bool, layers: list[tuple[Patch, np.ndarray]]) -> np.ndarray:
    size = pixels.shape[1], pixels.shape[0]
    top_level = np.iinfo(pixels.dtype).max
    source = (pixels[..., :-1] if has_alpha else pixels).astype(np.float32)
    total = source.copy()
    for patch, to_patch in layers:
        offset = warp(patch.offset, to_patch, size)
        total += offset if top_level == 255 else offset * np.float32(top_level / 255)
        if patch.gain is not None:
            total += warp(patch.gain, to_patch, size) * source
    depth = cv2.CV_8U if top_level == 255 else cv2.CV_16U
    edited = cv2.add(total, np.zeros_like(total), dtype=depth).reshape(total.shape)  # rounds and saturates
    if not has_alpha:
        return edited
    alpha = pixels[..., -1:]
    return np.where(alpha > 0, np.concatenate([edited, alpha], axis=2), pixels)
