"""Where a face is, and the crop of it that the model was trained on."""

from dataclasses import dataclass

import numpy as np

from ccr_runtime.photos.photo import Photo

# The detector's mean landmarks on aligned training faces, as fractions of the crop's side.
_EYE_DISTANCE = 64.6 / 256
_EYES_TO_MOUTH = 65.2 / 256
_EYES = (128.4 + 122.4j) / 256
# Turning the head shortens one of the two distances, so the longer decides, as in CelebA-HQ's own crops.
_MOUTH_WEIGHT = 0.94


@dataclass(frozen=True, eq=False)
class Face:
    """A face in the upright photo, in pixels from its top left corner."""

    landmarks: np.ndarray
    """5,2: the x and y of the eyes, the nose tip and the mouth corners, from the viewer's left."""
    score: float

    @property
    def centre(self) -> complex:
        return complex(*self.landmarks.mean(axis=0))

    @property
    def across(self) -> complex:
        """The crop's top edge as a vector x + iy: its length is the crop's side, and its angle the roll."""
        left_eye, right_eye, _, left_mouth, right_mouth = self.landmarks @ [1, 1j]
        by_eyes = (right_eye - left_eye) / _EYE_DISTANCE
        by_mouth = (left_mouth + right_mouth - left_eye - right_eye) / 2j / _EYES_TO_MOUTH
        side = max(abs(by_eyes), abs(by_mouth) * _MOUTH_WEIGHT)
        return complex(side * np.exp(1j * np.angle(by_eyes + by_mouth)))

    @property
    def side(self) -> float:
        return abs(self.across)

    @property
    def box(self) -> tuple[float, float, float, float]:
        """Left, top, right and bottom of a square round the face."""
        centre, reach = self.centre, self.side * 0.3
        return centre.real - reach, centre.imag - reach, centre.real + reach, centre.imag + reach

    def to_photo(self, size: int, corner: complex = 0) -> np.ndarray:
        """The 2,3 map from a crop of `size` pixels to the photo. `corner` shifts it, in crop sides."""
        across, eyes = self.across, complex(*self.landmarks[:2].mean(axis=0))
        return similarity(eyes + (corner - _EYES) * across, across / size)

    def crop(self, photo: Photo, size: int) -> np.ndarray:
        """The aligned face: sRGB uint8 size,size,3."""
        return photo.colours.to_srgb(photo.view(self.to_photo(size), (size, size)))


def similarity(corner: complex, step: complex) -> np.ndarray:
    """The 2,3 map of pixel centres, for a grid that starts at `corner` and moves by `step` along a row."""
    first = corner + (step - 1) * (0.5 + 0.5j)
    return np.array([[step.real, -step.imag, first.real], [step.imag, step.real, first.imag]])
