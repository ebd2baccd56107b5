"""A canvas's edits as a small JSON document."""

import json
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ccr_runtime.errors import UsageError
from ccr_runtime.steps import Forward, Style

MAX_RECIPE_BYTES = 2**22
MAX_STRENGTH = 10

FaceChoice = Literal["largest", "all"] | Annotated[int, Meta(ge=1)]
"""A number counts the faces from the left, starting at 1."""


def checked_strength(strength: float) -> float:
    if abs(strength) > MAX_STRENGTH:
        raise UsageError(f"strength must be between -{MAX_STRENGTH} and {MAX_STRENGTH}, not {strength:g}")
    return float(strength)


class RecipeEdit(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """An attribute and a seed, or a style's values. A reference is stored as its style, not as a picture."""

    attribute: str | None = None
    seed: int = 0
    strength: float = 1.0
    style: list[list[Annotated[float, Meta(ge=-1000, le=1000)]]] | None = None
    model: str | None = None
    """The start of the hash of the weights that `style` came from; it means nothing to other weights."""

    def step(self, domain: str) -> Forward:
        if self.style is not None and len({len(row) for row in self.style}) != 1:
            raise UsageError(f"the style of {domain!r} must be rows of equal length")
        style = None if self.style is None else Style(domain, self.style)  # type: ignore[arg-type]
        return Forward(domain, self.attribute, seed=self.seed, style=style, strength=self.strength)


class Recipe(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    version: Literal[1] = 1
    face: FaceChoice = "largest"
    edits: dict[str, RecipeEdit] = {}

    @classmethod
    def from_json(cls, text: str | bytes) -> "Recipe":
        if len(text) > MAX_RECIPE_BYTES:
            raise UsageError(f"a recipe may have at most {MAX_RECIPE_BYTES} bytes")
        try:
            content = text if isinstance(text, bytes) else text.encode()
            # Windows editors add a byte order mark, and PowerShell's `>` writes UTF-16.
            return msgspec.json.decode(content.decode(json.detect_encoding(content)), type=cls)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise UsageError(f"not a valid recipe: {error}") from error

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self), indent=0).decode() + "\n"
