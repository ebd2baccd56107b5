"""From the model's change to one aligned face, to the patches that put it into the photo."""

from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np

from ccr_runtime.photos.alignment import Face
from ccr_runtime.photos.detection import NEIGHBOUR_SHARE
from ccr_runtime.photos.patches import Patch, channel_mean, make_patch, per_channel, smoothstep
from ccr_runtime.photos.photo import Photo
from ccr_runtime.photos.spread import CELLS, CROP, GRID, Surroundings, grid_to_photo

_ATTENTION_RAMP = (0.08, 0.4)
_FEATHER_CELLS = 6
_MIN_CHANGE_TO_CARRY = 3.0
_MONOCHROME_RESIDUAL = 0.036


class Placement:
    """One face's crop, and everything about putting a change to it back that no edit affects."""

    def __init__(self, photo: Photo, face: Face, others: Sequence[Face], size: int) -> None:
        self._photo, self._face, self._size = photo, face, size
        self.to_photo = face.to_photo(size)
        self._native = photo.view(self.to_photo, (size, size))
        self.crop = photo.colours.to_srgb(self._native)
        self._tone = _monochrome_projection(self.crop)

        (a, b, x), (c, d, y) = grid_to_photo(face).astype(np.float32)
        rows, columns = np.indices(GRID[::-1], np.float32)
        xs, ys = a * columns + b * rows + x, c * columns + d * rows + y
        slack = np.float32(face.side / CELLS)
        in_photo = (xs > -slack) & (xs < photo.size[0] + slack) & (ys > -slack) & (ys < photo.size[1] + slack)
        self._in_photo = in_photo.astype(np.float32)
        self._owned = _ownership(xs, ys, face, others)

        # The model's change hands over to the carried one, except where the photo ends before the crop does.
        beyond = in_photo.copy()
        beyond[CROP] = False
        distance = cv2.distanceTransform((~beyond).view(np.uint8), cv2.DIST_L2, 3)
        self._inner = smoothstep(np.minimum(distance, 100), 0.9, _FEATHER_CELLS + 0.9)
        self._inner_at_size = self._enlarged((self._inner * self._owned)[CROP])

    def patches(self, change: np.ndarray, attention: np.ndarray) -> list[Patch]:
        """`change` is G(edited z) - G(z), size,size,3; `attention` is where any edit acts, h,w."""
        # A latent cell also draws a little of its neighbours' pixels.
        widened = np.maximum(attention, cv2.GaussianBlur(cv2.dilate(attention, np.ones((3, 3))), (3, 3), 0))
        # Against its peak, because a model that attends channel by channel never comes near 1 on average.
        gate = self._enlarged(smoothstep(widened / max(float(attention.max()), 0.2), *_ATTENTION_RAMP))
        change = change * per_channel(gate)
        if self._tone is not None:
            change = cv2.transform(change, self._tone)
        inner = self._in_own_channels(change, self.crop, self._native, self._inner_at_size)
        patches = [make_patch(self._native, inner, self.to_photo)]

        coarse = cv2.resize(change, (CELLS, CELLS), interpolation=cv2.INTER_AREA)
        if (channel_mean(np.abs(coarse)) * (1 - self._inner[CROP])).max() > _MIN_CHANGE_TO_CARRY:
            around = self._surroundings
            carried = around.carry(coarse, self._known)
            outer = self._in_own_channels(
                carried, around.srgb, around.native, (1 - self._inner) * self._owned
            )
            patches.append(make_patch(around.native, outer, around.to_photo))
        return [patch for patch in patches if patch]

    @cached_property
    def _known(self) -> np.ndarray:
        """The model is unsure in the crop's outermost cell, where its convolutions see padding."""
        return smoothstep(self._inner[CROP], 0, 0.1)

    @cached_property
    def _surroundings(self) -> Surroundings:
        return Surroundings(self._photo, self._face, self._in_photo)

    def _enlarged(self, plane: np.ndarray) -> np.ndarray:
        return cv2.resize(plane, (self._size, self._size))

    def _in_own_channels(
        self, change: np.ndarray, srgb: np.ndarray, native: np.ndarray, share: np.ndarray
    ) -> np.ndarray:
        """A share of a change in sRGB, as a change in the photo's own channels."""
        colours = self._photo.colours
        if colours.is_srgb:
            return np.asarray(change * per_channel(share))
        before, after = colours.from_srgb(srgb), colours.from_srgb(cv2.add(srgb, change, dtype=cv2.CV_8U))
        converted = np.subtract(after, before, dtype=np.float32)
        if colours.space == "CMYK":
            # Many mixes of ink give one colour, and a change only makes sense from the mix it was found for.
            moved = smoothstep(channel_mean(np.abs(change)), 0.5, 6)[..., None]
            converted += moved * np.subtract(before, native, dtype=np.float32)
        return np.asarray(converted * per_channel(share, converted.shape[2]))


def _ownership(xs: np.ndarray, ys: np.ndarray, face: Face, others: Sequence[Face]) -> np.ndarray:
    """1 near this face and 0 near another's, so that an edit stays off the next person's hair."""

    def distance(one: Face) -> np.ndarray:
        return np.asarray(np.hypot(xs - one.centre.real, ys - one.centre.imag) / one.side)

    owned = np.ones_like(xs)
    for other in others:
        near = 0 < abs(other.centre - face.centre) < 2.5 * (face.side + other.side)
        if near and other.side >= NEIGHBOUR_SHARE * face.side:
            owned *= smoothstep(distance(other) - distance(face), -0.1, 0.1)
    return owned


def _monochrome_projection(crop: np.ndarray) -> np.ndarray | None:
    """For a grey or toned picture, the 3,3 matrix that keeps a change within its tones."""
    colours = crop[::4, ::4].reshape(-1, 3).astype(float)
    lightness = colours.mean(axis=1)
    powers = np.vander((lightness - lightness.mean()) / 128, 3)
    curve = np.linalg.lstsq(powers, colours)[0]
    if (powers @ curve - colours).std() > _MONOCHROME_RESIDUAL * lightness.std():
        return None
    return np.outer(curve[1] / 128, (0.299, 0.587, 0.114))
