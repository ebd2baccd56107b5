"""One face of a photo in the model's hands: its latents so far, and the patches for a path."""

import threading
from collections.abc import Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from ccr_runtime.editor import Editor
from ccr_runtime.errors import PhotoError, UsageError
from ccr_runtime.photos.alignment import Face
from ccr_runtime.photos.detection import FaceFinder, largest
from ccr_runtime.photos.pasting import Placement
from ccr_runtime.photos.patches import Patch
from ccr_runtime.photos.photo import Photo
from ccr_runtime.recipe import FaceChoice
from ccr_runtime.steps import Forward

_finders: WeakKeyDictionary[Editor, FaceFinder] = WeakKeyDictionary()
_finders_lock = threading.Lock()


def face_finder(editor: Editor) -> FaceFinder:
    """The detector of an editor's bundle, loaded on first use."""
    with _finders_lock:
        if editor not in _finders:
            files = editor.bundle.manifest.detector
            _finders[editor] = FaceFinder({name: editor.bundle.read(file) for name, file in files.items()})
        return _finders[editor]


def check_choice(choice: object) -> None:
    is_number = isinstance(choice, int) and not isinstance(choice, bool)
    if not (choice >= 1 if is_number else choice in ("largest", "all")):  # type: ignore[operator]
        raise UsageError(f"the face must be 'largest', 'all' or a number from 1, not {choice!r}")


def choose(faces: list[Face], choice: FaceChoice, photo: Photo) -> list[Face]:
    if choice == "largest":
        return [largest(faces)]
    if choice == "all":
        return faces
    if choice > len(faces):
        raise PhotoError(f"there is no face {choice} in {photo.name}, which shows {len(faces)}")
    return [faces[choice - 1]]


class Subject:
    def __init__(self, editor: Editor, photo: Photo, face: Face, others: Sequence[Face]) -> None:
        self.face = face
        self.placement = Placement(photo, face, others, editor.size)
        self._editor = editor
        self._done: list[tuple[object, np.ndarray, np.ndarray]] = []
        self._patches: tuple[object, list[Patch]] = ((), [])

    @cached_property
    def latent(self) -> np.ndarray:
        return self._editor.encode(self.placement.crop[None])

    @cached_property
    def _reconstruction(self) -> np.ndarray:
        return np.asarray(self._editor.decode(self.latent)[0])

    def attentions(self, steps: Sequence[Forward]) -> list[np.ndarray]:
        """Each step's attention, h,w. Steps that the last path began with are not run again."""
        for index, step in enumerate(steps):
            if index >= len(self._done) or self._done[index][0] != _key(step):
                del self._done[index:]
                latent, attention = self._editor.translate(self._done[-1][1] if index else self.latent, step)
                self._done.append((_key(step), latent, attention[0]))
        return [attention for _, _, attention in self._done[: len(steps)]]

    def patches(self, steps: Sequence[Forward]) -> list[Patch]:
        if not steps:
            return []
        key = tuple(map(_key, steps))
        if key != self._patches[0]:
            attention = np.max(self.attentions(steps), axis=0)
            self._patches = key, self._paste(self._done[len(steps) - 1][1], attention)
        return self._patches[1]

    def path_patches(self, steps: Sequence[Forward], through_pixels: bool) -> list[Patch]:
        """For a literal path, which may be long, so nothing of it is kept."""
        latent, attention = self.latent, None
        for index, step in enumerate(steps):
            if index and through_pixels:
                latent = self._editor.encode(
                    self._editor.decode(latent).round().clip(0, 255).astype(np.uint8)
                )
            latent, (acted,) = self._editor.translate(latent, step)
            if step.strength:
                attention = acted if attention is None else np.maximum(attention, acted)
        return [] if attention is None else self._paste(latent, attention)

    def _paste(self, latent: np.ndarray, attention: np.ndarray) -> list[Patch]:
        return self.placement.patches(self._editor.decode(latent)[0] - self._reconstruction, attention)


def _key(step: Forward) -> object:
    style = step.style and step.style.values.tobytes()
    return step.domain, step.attribute, step.seed, style, step.strength
