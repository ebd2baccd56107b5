"""Finding faces with the bundle's MTCNN cascade, largest first and at any roll."""

import cmath
import math
import threading
from collections.abc import Iterator, Mapping

import cv2
import numpy as np

from ccr_runtime.errors import BundleError, PhotoError
from ccr_runtime.photos.alignment import Face, similarity
from ccr_runtime.photos.colour import to_array, to_image
from ccr_runtime.photos.photo import Photo, warp
from ccr_runtime.photos.reading import PhotoSource, read_photo

MIN_FACE_PIXELS = 20
MIN_FACE_SHARE = 1 / 100
"""Of the photo's longer side. It bounds the search, whatever the photo's size."""
MIN_ROLLED_SHARE = 1 / 16
NEIGHBOUR_SHARE = 0.5
"""Faces down to this share of the largest one's size are found even when only the largest is wanted."""

_STAGES = ("pnet", "rnet", "onet")
_ROLLS = tuple(math.radians(angle) for angle in (90, -90, 45, -45, 180, 135, -135))
# Thresholds on the logit of "this is a face".
_PROPOSED, _REFINED, _PLAUSIBLE, _ACCEPTED, _CERTAIN = 0.4, 0.5, -1.0, 2.0, 7.0
_MAX_PROPOSALS = 2000
_TIGHT = 0.8  # landmarks lean towards the size of their window, and in a loose one they drift outwards
_SETTLED = 0.04
_BATCH = 256
_WINDOW_SIDE = 0.72
_WINDOW_DROP = -0.057


class FaceFinder:
    """Detects and aligns faces. `files` are the ONNX files of a bundle's detector. Threads may share it."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        if not all(name in files for name in _STAGES):
            raise BundleError("this bundle has no face detector; export it again, or edit aligned faces")
        self._networks = {
            name: cv2.dnn.readNetFromONNX(np.frombuffer(files[name], np.uint8)) for name in _STAGES
        }
        self._lock = threading.Lock()

    def align_largest(self, source: PhotoSource, size: int) -> np.ndarray:
        """The largest face of a picture as sRGB uint8 size,size,3. Raises PhotoError if it shows none."""
        photo = read_photo(source)
        return largest(self.find(photo, small_too=False)).crop(photo, size)

    def find(self, photo: Photo, small_too: bool = True) -> list[Face]:
        """The faces from left to right, at least one. Without `small_too` the search ends early."""
        search = _Search(self, photo)
        faces = search.run(0, MIN_FACE_SHARE, small_too)
        if not faces:
            for roll in _ROLLS:
                faces = search.run(roll, MIN_ROLLED_SHARE, small_too)
        if not faces:
            raise PhotoError(f"no face found in {photo.name}")
        return sorted(faces, key=lambda face: face.centre.real)

    def infer(self, stage: str, pixels: np.ndarray) -> np.ndarray:
        """uint8 N,H,W,3 -> the stage's float32 N,K,h,w."""
        outputs = []
        for start in range(0, len(pixels), _BATCH):
            batch = pixels[start : start + _BATCH].transpose(0, 3, 1, 2).astype(np.float32, order="C")
            with self._lock:
                self._networks[stage].setInput(batch)
                outputs.append(self._networks[stage].forward().copy())
        return np.concatenate(outputs)


def largest(faces: list[Face]) -> Face:
    return max(faces, key=lambda face: face.side)


class _Search:
    """One photo's search. A window is a square: its centre and its top edge, as complex numbers."""

    def __init__(self, finder: FaceFinder, photo: Photo) -> None:
        self.infer = finder.infer
        self.photo = photo
        self.faces: list[Face] = []
        self.levels: dict[int, np.ndarray] = {}

    def run(self, roll: float, min_share: float, small_too: bool) -> list[Face]:
        # An octave never changes what a larger one found, so a face is the same however far the search goes.
        for side in self.octaves(min_share):
            if self.faces and not small_too:
                wanted = largest(self.faces).side * _WINDOW_SIDE * NEIGHBOUR_SHARE
                if side * math.sqrt(2) < wanted:
                    break
            windows = self.unknown(self.propose(side, cmath.rect(1, roll)))
            windows = self.unknown(self.refine("rnet", 24, windows, _REFINED, 0.6)[0])
            for window in self.refine("onet", 48, windows, _PLAUSIBLE, 0.3)[0]:
                if len(self.unknown(window[None])) and (face := self.settle(window)):
                    self.add(face)
        return self.faces

    def octaves(self, min_share: float) -> Iterator[float]:
        """The smaller of two window sides for each octave."""
        smallest = max(MIN_FACE_PIXELS, max(self.photo.size) * min_share)
        side = min(self.photo.size) / 1.5
        while side * math.sqrt(2) >= smallest:
            yield side
            side /= 2

    def level(self, zoom: float) -> tuple[np.ndarray, int]:
        """The smallest RGB copy with at most `zoom` photo pixels to one of its own, and its factor."""
        factor = 2 ** max(0, math.floor(math.log2(zoom)))
        if factor not in self.levels:
            pixels, space = self.photo.reduced(factor), self.photo.colours.space
            self.levels[factor] = (
                pixels if space == "RGB" else to_array(to_image(pixels, space).convert("RGB"))
            )
        return self.levels[factor], factor

    def sample(
        self, centre: complex, step: complex, size: tuple[int, int], border: int = cv2.BORDER_CONSTANT
    ) -> np.ndarray:
        pixels, factor = self.level(abs(step) * 1.2)
        corner = centre - step * complex(*size) / 2
        return warp(pixels, similarity(corner / factor, step / factor), size, border=border)

    def propose(self, smaller_side: float, turn: complex) -> np.ndarray:
        width, height = self.photo.size
        centre, cos, sin = complex(width, height) / 2, abs(turn.real), abs(turn.imag)
        found = []
        for side in (smaller_side * math.sqrt(2), smaller_side):
            step = turn * side / 12
            # The margin lets a window hang over the edge, for faces that the frame cuts.
            columns = math.ceil((width * cos + height * sin) / abs(step)) + 6
            rows = math.ceil((width * sin + height * cos) / abs(step)) + 6
            (output,) = self.infer("pnet", self.sample(centre, step, (columns, rows))[None])
            ys, xs = np.nonzero(output[0] > _PROPOSED)
            centres = centre + step * (2 * (xs + 1j * ys) + 6 + 6j - complex(columns, rows) / 2)
            windows = np.stack([centres, np.full_like(centres, 12 * step)], axis=1)
            found.append(_best(windows, output[:, ys, xs].T, _PROPOSED, 0.5)[0][:_MAX_PROPOSALS])
        return np.concatenate(found)

    def judge(self, stage: str, size: int, windows: np.ndarray) -> np.ndarray:
        crops = [self.sample(centre, edge / size, (size, size)) for centre, edge in windows.tolist()]
        return self.infer(stage, np.stack(crops))[:, :, 0, 0]

    def refine(
        self, stage: str, size: int, windows: np.ndarray, threshold: float, overlap: float
    ) -> tuple[np.ndarray, np.ndarray]:
        if not len(windows):
            return windows, np.empty(0)
        return _best(windows, self.judge(stage, size, windows), threshold, overlap)

    def settle(self, window: np.ndarray) -> Face | None:
        """Level the face and look again: landmarks are only accurate on an upright, centred face."""
        face = self.follow(window)
        if face.score >= _CERTAIN:
            return face
        face = self.reconsider(face)
        if face.score < _ACCEPTED - 2:
            return None
        # A face on its side or upside down can pass, weakly, for an upright one.
        turned = window * np.array([[1, cmath.rect(1, roll)] for roll in _ROLLS])
        logits = self.judge("onet", 48, turned)[:, 0]
        if logits.max() > max(_PLAUSIBLE, face.score - 1):
            other = self.reconsider(self.follow(turned[logits.argmax()]))
            face = other if other.score > face.score + 1 else face
        return face if face.score > _ACCEPTED else None

    def follow(self, window: np.ndarray) -> Face:
        face = self.locate(*window)
        for _ in range(2):
            centre, edge = _window_of(face)
            closer = self.locate(centre, edge * _TIGHT)
            if closer.score < face.score - 4:
                break
            face = Face(closer.landmarks, max(face.score, closer.score))
            if np.abs(np.subtract(_window_of(face), (centre, edge))).max() < _SETTLED * abs(edge):
                break
        return face

    def reconsider(self, face: Face) -> Face:
        """Score a doubtful face by two networks, at three sizes, in colour and in levelled grey.

        One look misses dark, painted and dimly lit faces, and takes the odd texture for a face.
        """
        centre, edge = _window_of(face)
        logits = []
        for stage, size in (("rnet", 24), ("onet", 48)):
            steps = [edge * zoom / size for zoom in (0.86, 1, 1.16)]
            crops = [self.sample(centre, step, (size, size)) for step in steps]
            # Mirroring at the frame completes a face that the frame cuts.
            crops += [
                _levelled(self.sample(centre, step, (size, size), cv2.BORDER_REFLECT)) for step in steps
            ]
            crops[1::2] = [crop[:, ::-1] for crop in crops[1::2]]
            logits.append(self.infer(stage, np.stack(crops))[:, 0])
        return Face(face.landmarks, float(np.mean(logits)))

    def locate(self, centre: complex, edge: complex) -> Face:
        """The mean of the landmarks in a window and in its mirror image."""
        crop = self.sample(centre, edge / 48, (48, 48))
        plain, mirrored = self.infer("onet", np.stack([crop, crop[:, ::-1]]))[:, :, 0, 0].astype(float)
        swapped = np.array([1, 0, 2, 4, 3])
        across = (plain[5:10] - mirrored[5 + swapped]) / 2
        down = (plain[10:] + mirrored[10 + swapped]) / 2 - 0.5
        points = centre + edge * (across + 1j * down)
        return Face(np.stack([points.real, points.imag], axis=1), float(plain[0] + mirrored[0]) / 2)

    def unknown(self, windows: np.ndarray) -> np.ndarray:
        """The windows that are not centred on a face already found."""
        if not self.faces:
            return windows
        centres, sides = np.array([(face.centre, face.side) for face in self.faces]).T
        far = np.abs(windows[:, :1] - centres) > 0.25 * sides.real
        return np.asarray(windows[far.all(axis=1)])

    def add(self, face: Face) -> None:
        width, height = self.photo.size
        inside = 0 <= face.centre.real <= width and 0 <= face.centre.imag <= height
        if inside and len(self.unknown(np.array([[face.centre, face.across]]))):
            self.faces.append(face)


def _window_of(face: Face) -> tuple[complex, complex]:
    """The window that the last network settles on for such a face."""
    across = face.across
    return face.centre + 1j * _WINDOW_DROP * across, _WINDOW_SIDE * across


def _levelled(crop: np.ndarray) -> np.ndarray:
    grey = crop.mean(axis=2, keepdims=True)
    margin = len(grey) // 4
    middle = grey[margin:-margin, margin:-margin]
    levelled = (grey - middle.mean()) * min(3, 40 / (middle.std() + 1)) + 140
    return np.repeat(np.clip(levelled, 0, 255), 3, axis=2).astype(np.uint8)


def _best(
    windows: np.ndarray, outputs: np.ndarray, threshold: float, overlap: float
) -> tuple[np.ndarray, np.ndarray]:
    """Move the windows as the network asks, and keep the best of each overlapping group, best first."""
    logits, left, top, right, bottom = outputs[:, :5].T
    centres = windows[:, 0] + windows[:, 1] * (left + right + 1j * (top + bottom)) / 2
    edges = windows[:, 1] * np.maximum(1 + np.maximum(right - left, bottom - top), 0.1)
    sides = np.abs(edges)
    boxes = np.stack([centres.real - sides / 2, centres.imag - sides / 2, sides, sides], axis=1)
    kept = np.array(cv2.dnn.NMSBoxes(boxes.tolist(), (logits - threshold).tolist(), 0, overlap), int)
    return np.stack([centres, edges], axis=1)[kept], logits[kept]
