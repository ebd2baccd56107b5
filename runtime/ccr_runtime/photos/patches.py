"""A change worked out at low resolution, and how it lands on the photo's own pixels."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from ccr_runtime.photos.colour import to_image
from ccr_runtime.photos.photo import Box, Photo, Tile, blur_for_zoom, footprint, warp, zoom_of

_TILE = 360
_STEPS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20)  # divisors of a tile, so tiles share one lattice
_MIN_TILES_FOR_THREADS = 8
_MIN_ZOOM_FOR_DETAIL = 1.2
_FLAT_VARIANCE = 2.0
_MAX_GAIN = 1.0
_INVISIBLE = 0.05


@dataclass(frozen=True)
class Patch:
    """Adds `gain * pixel + offset` to each pixel: float32 H,W and H,W,C, in levels of 0 to 255."""

    offset: np.ndarray
    gain: np.ndarray | None
    to_photo: np.ndarray

    @property
    def size(self) -> tuple[int, int]:
        return self.offset.shape[1], self.offset.shape[0]

    @cached_property
    def support(self) -> np.ndarray:
        """H,W: where the patch could move a pixel."""
        moves = channel_mean(np.abs(self.offset)) > _INVISIBLE
        return moves if self.gain is None else moves | (np.abs(self.gain) > _INVISIBLE / 255)

    @cached_property
    def extent(self) -> Box:
        return footprint(self.to_photo, self.size)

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
    left, top, width, height = cv2.boundingRect((channel_mean(np.abs(change)) > _INVISIBLE).view(np.uint8))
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
    gain = _detail_gain(channel_mean(source), channel_mean(change))
    return Patch(change - per_channel(gain, source.shape[2]) * source, gain, to_photo)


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
    return np.asarray(cv2.GaussianBlur(np.clip(gain, -1, _MAX_GAIN), (3, 3), 0))


def paste(photo: Photo, patches: Sequence[Patch]) -> list[Tile]:
    """The new pixels of each tile that the patches touch. No other part of the photo is read."""
    touching: dict[Box, list[tuple[Patch, np.ndarray]]] = {}
    for patch in patches:
        to_patch = cv2.invertAffineTransform(patch.to_photo)
        for box in _touched(photo, patch, to_patch):
            touching.setdefault(box, []).append((patch, to_patch))
    finest = min((zoom_of(patch.to_photo) for patch in patches), default=1)
    step = max(step for step in _STEPS if step == 1 or step <= finest / 1.2)

    def patched(box: Box) -> Tile | None:
        return _patched(photo, box, touching[box], step)

    if len(touching) < _MIN_TILES_FOR_THREADS:
        return list(filter(None, map(patched, touching)))
    with ThreadPoolExecutor(min(4, cv2.getNumThreads())) as pool:
        return list(filter(None, pool.map(patched, touching)))


def _touched(photo: Photo, patch: Patch, to_patch: np.ndarray) -> list[Box]:
    left, top, right, bottom = photo.bounds(patch.to_photo, patch.size)
    corners = (
        np.mgrid[left - left % _TILE : right : _TILE, top - top % _TILE : bottom : _TILE].reshape(2, -1).T
    )
    centres = (corners + _TILE / 2) @ to_patch[:, :2].T + to_patch[:, 2]
    reach = np.abs(to_patch[:, :2]).sum(axis=1) * _TILE / 2 + 3
    windows = np.maximum(np.hstack([centres - reach, centres + reach + 1]), 0).astype(int)
    width, height = photo.size
    return [
        (x, y, min(x + _TILE, width), min(y + _TILE, height))
        for (x, y), (x0, y0, x1, y1) in zip(corners.tolist(), windows.tolist(), strict=True)
        if patch.support[y0:y1, x0:x1].any()
    ]


def _patched(photo: Photo, box: Box, layers: list[tuple[Patch, np.ndarray]], step: int) -> Tile | None:
    """Patches are turned and summed on a lattice of every `step`th pixel, which is then cheap to enlarge."""
    lefts, tops, rights, bottoms = zip(*(patch.extent for patch, _ in layers), strict=True)
    left, top = max(box[0], min(lefts) // step * step), max(box[1], min(tops) // step * step)
    box = left, top, min(box[2], max(rights)), min(box[3], max(bottoms))
    if box[2] <= left or box[3] <= top:
        return None
    size = -((left - box[2]) // step) + 2, -((top - box[3]) // step) + 2
    from_lattice = np.array(
        [[step, 0, box[0] - (step + 1) / 2], [0, step, box[1] - (step + 1) / 2], [0, 0, 1]]
    )
    method = cv2.INTER_CUBIC if step > 2 else cv2.INTER_LINEAR
    offset = np.zeros((*size[::-1], layers[0][0].offset.shape[2]), np.float32)
    gain = np.zeros(size[::-1], np.float32)
    for patch, to_patch in layers:
        offset += warp(patch.offset, to_patch @ from_lattice, size, method)
        if patch.gain is not None:
            gain += warp(patch.gain, to_patch @ from_lattice, size, method)[..., 0]

    deep = isinstance(photo.pixels, np.ndarray)
    moves = channel_mean(np.abs(offset)) * offset.shape[2] + 255 * np.abs(gain) > (0 if deep else 0.49)
    x, y, columns, rows = cv2.boundingRect(moves.view(np.uint8))
    x0, y0 = max(0, x - 2), max(0, y - 2)
    left, top = box[0] + x0 * step, box[1] + y0 * step
    right, bottom = min(box[2], box[0] + (x + columns) * step), min(box[3], box[1] + (y + rows) * step)
    if right <= left or bottom <= top:
        return None

    def enlarged(lattice: np.ndarray) -> np.ndarray:
        part = lattice[y0 : y + rows + 2, x0 : x + columns + 2]
        whole = cv2.resize(part, None, fx=step, fy=step) if step > 1 else part
        return whole[step : step + bottom - top, step : step + right - left]

    box = left, top, right, bottom
    pixels = photo.read(box)
    total = (pixels[..., :-1] if photo.has_alpha else pixels).astype(np.float32)
    if gain.any():
        total *= enlarged(per_channel(gain + 1, offset.shape[2])).reshape(total.shape)
    total += enlarged(offset * 257 if deep else offset).reshape(total.shape)
    edited = total.round().clip(0, 65535).astype(np.uint16) if deep else _rounded(total)
    if photo.has_alpha:
        alpha = pixels[..., -1:]
        edited = np.where(alpha > 0, np.dstack([edited, alpha]), pixels)
    return box, edited if deep else to_image(edited, photo.mode)


def _rounded(values: np.ndarray) -> np.ndarray:
    """Round and saturate float32 H,W,C to uint8, in a third of NumPy's time."""
    rows = values.reshape(len(values), -1)
    return cv2.convertScaleAbs(cv2.threshold(rows, 0, 0, cv2.THRESH_TOZERO)[1]).reshape(values.shape)
