"""The canvas: a photo and at most one edit per domain, with exact reorder and undo."""

import os
import threading
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Self, cast

import numpy as np
from PIL import Image

from ccr_runtime.editor import Editor
from ccr_runtime.errors import UsageError
from ccr_runtime.names import find_name
from ccr_runtime.photos.alignment import Face
from ccr_runtime.photos.patches import Patch, paste
from ccr_runtime.photos.photo import Photo
from ccr_runtime.photos.picture import Picture, write_beside
from ccr_runtime.photos.reading import MAX_PIXELS, PhotoSource, read_photo
from ccr_runtime.photos.subject import Subject, check_choice, choose, face_finder
from ccr_runtime.recipe import MAX_RECIPE_BYTES, FaceChoice, Recipe, RecipeEdit, checked_strength
from ccr_runtime.steps import MAX_STEPS, Forward, Reverse, Step, Style


class Canvas:
    """Edits a photo at its own resolution. The picture depends on which edits are set, not on their history.

    `photo` is a path, a file's bytes, a PIL image or an array. `face` is "largest", "all", or a number
    that counts from the left, starting at 1. Threads may share a canvas; their calls take turns.
    """

    def __init__(
        self,
        editor: Editor,
        photo: PhotoSource,
        *,
        face: FaceChoice = "largest",
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        check_choice(face)
        self._editor = editor
        self._lock = threading.RLock()
        self._path = Path(photo).absolute() if isinstance(photo, str | os.PathLike) else None
        self._photo = self._shrunk = read_photo(photo, max_pixels)
        self._found: dict[bool, list[Face]] = {}
        self._edits: dict[str, Forward] = {}
        self._subjects: list[Subject] = []
        self.select(face)

    @property
    def size(self) -> tuple[int, int]:
        """The upright photo's width and height."""
        return self._photo.size

    @property
    def format(self) -> str:
        """The name of the photo's file format; PNG for an image or an array."""
        return Picture(self._photo).format

    @property
    def has_alpha(self) -> bool:
        return self._photo.has_alpha

    @property
    def faces(self) -> list[Face]:
        """Every face in the photo, from left to right."""
        return list(self._find(small_too=True))

    @property
    def selected(self) -> list[Face]:
        """The faces that the edits apply to."""
        return [subject.face for subject in self._subjects]

    @property
    def edits(self) -> dict[str, Forward]:
        """The edits, in the bundle's order."""
        with self._lock:
            return {name: self._edits[name] for name in self._editor.domains if name in self._edits}

    def select(self, face: FaceChoice) -> Self:
        """Apply the same edits to another face, or to all."""
        with self._lock:
            subjects = self._subjects_for(face)
            for step in self._edits.values():
                _check_style_count(step, len(subjects))
            self._face, self._subjects = face, subjects
        return self

    def set(
        self,
        domain: str,
        attribute: str | None = None,
        *,
        seed: int = 0,
        reference: PhotoSource | None = None,
        style: Style | None = None,
        strength: float = 1.0,
    ) -> Self:
        """Set or replace a domain's edit: an attribute, the look of a photo's largest face, or a style."""
        step = Forward(domain, attribute, seed=seed, reference=reference, style=style, strength=strength)
        return self._put(step)

    def reverse(self, domain: str, source: PhotoSource, *, strength: float = 1.0) -> Self:
        """Give each selected face the domain as it is in `source`, the photo before it was edited."""
        return self._put(Reverse(domain, source, strength=strength))

    def style(self, domain: str) -> Style:
        """The style that the selected faces have now in the photo, to set on another canvas."""
        with self._lock:
            return self._editor.extract_style(domain, self._source_crops(None))

    def remove(self, domain: str) -> Self:
        """Take a domain's edit away, if it has one."""
        with self._lock:
            self._edits.pop(self._domain(domain), None)
        return self

    def clear(self) -> Self:
        with self._lock:
            self._edits = {}
        return self

    def render(self) -> Image.Image:
        """The edited picture as a PIL image."""
        return self.result().image()

    def save(self, path: str | os.PathLike[str], *, keep_location: bool = False) -> None:
        """Write the edited picture atomically, in the format that the suffix names."""
        self.result().save(path, keep_location=keep_location)

    def result(self, max_side: int | None = None) -> Picture:
        """The edited picture. With `max_side` it is a preview, whose cost does not grow with the photo."""
        with self._lock:
            steps = self._acting()
            patches = [
                patch
                for index, subject in enumerate(self._subjects)
                for patch in subject.patches(_for_face(steps, index))
            ]
            return self._pasted(self._preview(max_side), patches)

    def run(self, steps: Iterable[Step], *, through_pixels: bool = False) -> Picture:
        """Paste back a literal path's change, ignoring the canvas's edits. Its references are photos."""
        steps = list(steps)
        if len(steps) > MAX_STEPS:
            raise UsageError(f"a path may have at most {MAX_STEPS} steps")
        with self._lock:
            path = [self._resolved(step, len(self._subjects)) for step in steps]
            patches = [
                patch
                for index, subject in enumerate(self._subjects)
                for patch in subject.path_patches(_for_face(path, index), through_pixels)
            ]
            return self._pasted(self._photo, patches)

    def attention(self, domain: str, max_side: int | None = None) -> Image.Image:
        """Where a domain's edit acts, as a grey picture of the photo's size: 255 is fully, 0 not at all."""
        domain = self._domain(domain)
        patches = []
        with self._lock:
            if domain not in self._edits:
                raise UsageError(f"{domain} has no edit, so it has no attention map")
            order = list(self._editor.domains)
            steps = [step for step in self._acting() if order.index(step.domain) < order.index(domain)]
            for index, subject in enumerate(self._subjects):
                attention = subject.attentions(_for_face([*steps, self._edits[domain]], index))[-1]
                patches.append(Patch(255 * attention[..., None], None, subject.face.to_photo(len(attention))))
            blank = read_photo(Image.new("L", self._preview(max_side).size))
        return self._pasted(blank, patches).image()

    def recipe(self) -> Recipe:
        with self._lock:
            return Recipe(face=self._face, edits=recipe_edits(self._editor, self.edits.values()))

    def apply(self, recipe: Recipe) -> Self:
        """Replace the choice of face and all edits. A recipe that does not fit changes nothing."""
        steps = recipe_steps(self._editor, recipe)
        with self._lock:
            subjects = self._subjects_for(recipe.face)
            edits = [self._resolved(step, len(subjects)) for step in steps]
            self._face, self._subjects = recipe.face, subjects
            self._edits = {step.domain: step for step in edits}
        return self

    def save_recipe(self, path: str | os.PathLike[str]) -> None:
        write_beside(self._path, Path(path), self.recipe().to_json().encode())

    def load_recipe(self, path: str | os.PathLike[str]) -> Self:
        return self.apply(read_recipe(Path(path)))

    def _preview(self, max_side: int | None) -> Photo:
        if max_side is None:
            return self._photo
        if not isinstance(max_side, Integral) or max_side < 1:
            raise UsageError(f"max_side must be a whole number from 1, not {max_side!r}")
        if max(self._shrunk.size) != min(max_side, max(self.size)):
            self._shrunk = self._photo.shrunk(max_side)
        return self._shrunk

    def _pasted(self, photo: Photo, patches: list[Patch]) -> Picture:
        if photo.size != self.size:
            across, down = np.divide(photo.size, self.size)
            patches = [patch.scaled(across, down) for patch in patches]
        return Picture(photo, paste(photo, patches), self._path, self._lock)

    def _domain(self, name: str) -> str:
        return find_name(name, self._editor.domains, "domain")

    def _acting(self) -> list[Forward]:
        return [step for step in self.edits.values() if step.strength]

    def _find(self, small_too: bool) -> list[Face]:
        with self._lock:
            if small_too not in self._found:
                self._found[small_too] = face_finder(self._editor).find(self._photo, small_too)
            return self._found[small_too]

    def _subjects_for(self, choice: FaceChoice) -> list[Subject]:
        check_choice(choice)
        faces = self._find(small_too=choice != "largest")
        ready = {subject.face: subject for subject in self._subjects}
        return [
            ready.get(face) or Subject(self._editor, self._photo, face, faces)
            for face in choose(faces, choice, self._photo)
        ]

    def _put(self, step: Step) -> Self:
        with self._lock:
            edit = self._resolved(step, len(self._subjects))
            self._edits[edit.domain] = edit
        return self

    def _resolved(self, step: Step, face_count: int) -> Forward:
        """The step with its names checked and its pictures turned into a style."""
        if isinstance(step, Reverse):
            domain = self._domain(step.domain)
            style = self._editor.extract_style(domain, self._source_crops(step.source))
            step = Forward(domain, style=style, strength=step.strength)
        step = checked_step(self._editor, step)
        _check_style_count(step, face_count)
        return step

    def _source_crops(self, source: PhotoSource | None) -> np.ndarray:
        """For each selected face, the face at the same place in the source."""
        if source is None:
            return np.stack([subject.placement.crop for subject in self._subjects])
        photo = read_photo(source)
        faces = face_finder(self._editor).find(photo, small_too=self._face != "largest")
        if len(self._subjects) == 1 and not _same_shape(photo.size, self.size):
            return np.stack([choose(faces, "largest", photo)[0].crop(photo, self._editor.size)])
        scale = photo.size[0] / self.size[0]
        nearest = [
            min(faces, key=lambda face: abs(face.centre - own.centre * scale)) for own in self.selected
        ]
        return np.stack([face.crop(photo, self._editor.size) for face in nearest])


def checked_step(editor: Editor, step: Forward) -> Forward:
    """A step in the bundle's spelling, with its reference photo, if any, turned into a style."""
    if not isinstance(step, Forward):
        raise UsageError(f"a step must be a Forward or a Reverse, not {step!r}")
    domain = find_name(step.domain, editor.domains, "domain")
    strength = checked_strength(step.strength)
    if step.attribute is not None:
        if not isinstance(step.seed, Integral):
            raise UsageError(f"a seed must be a whole number, not {step.seed!r}")
        attribute = find_name(step.attribute, editor.domains[domain], f"{domain} attribute")
        return Forward(domain, attribute, seed=int(step.seed), strength=strength)
    style = step.style or editor.extract_style(
        domain, face_finder(editor).align_largest(step.reference, editor.size)[None]
    )
    if style.domain.casefold() != domain.casefold() or style.values.shape[1:] != (editor.style_dim,):
        raise UsageError(f"{domain} needs a style of its own with {editor.style_dim} values")
    return Forward(domain, style=style, strength=strength)


def read_recipe(path: Path) -> Recipe:
    with path.open("rb") as stream:
        return Recipe.from_json(stream.read(MAX_RECIPE_BYTES + 1))


def recipe_steps(editor: Editor, recipe: Recipe) -> list[Forward]:
    """A recipe's edits, checked against the editor's bundle."""
    steps = [checked_step(editor, edit.step(name)) for name, edit in recipe.edits.items()]
    if len({step.domain for step in steps}) < len(steps):
        raise UsageError("the recipe names a domain twice")
    for step, edit in zip(steps, recipe.edits.values(), strict=True):
        if step.style and edit.model not in (None, _model(editor, step.domain)):
            raise UsageError(
                f"the recipe's {step.domain} style is from other weights; set its reference again"
            )
    return steps


def recipe_edits(editor: Editor, steps: Iterable[Forward]) -> dict[str, RecipeEdit]:
    edits = {}
    for step in steps:
        if step.style:
            # A float32's shortest text reads back as the same float32, and is half as long as a float64's.
            values = step.style.values.astype(str).astype(float).tolist()
            edit = RecipeEdit(style=values, model=_model(editor, step.domain), strength=step.strength)
        else:
            edit = RecipeEdit(step.attribute, cast(int, step.seed), step.strength)
        edits[step.domain] = edit
    return edits


def _model(editor: Editor, domain: str) -> str:
    return editor.bundle.manifest.domains[domain].weights.sha256[:12]


def _same_shape(one: tuple[int, int], other: tuple[int, int]) -> bool:
    return abs(one[0] * other[1] / (one[1] * other[0]) - 1) < 0.01


def _check_style_count(step: Forward, face_count: int) -> None:
    if step.style and len(step.style.values) not in (1, face_count):
        raise UsageError(f"{step.domain} has {len(step.style.values)} styles for {face_count} selected faces")


def _for_face(steps: list[Forward], index: int) -> list[Forward]:
    return [
        replace(step, style=Style(step.domain, step.style.values[index]))
        if step.style and len(step.style.values) > 1
        else step
        for step in steps
    ]
