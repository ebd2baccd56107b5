"""The steps of a path, and the styles that they apply."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from ccr_runtime.errors import UsageError

MAX_STEPS = 256


@dataclass(frozen=True, eq=False)
class Style:
    """A reusable style of one domain: float32, 1,D for a whole batch or N,D for one per face."""

    domain: str
    values: np.ndarray

    def __post_init__(self) -> None:
        values = np.array(self.values, np.float32, ndmin=2)
        if not np.isfinite(values).all():
            raise UsageError("a style's values must be finite")
        values.flags.writeable = False
        object.__setattr__(self, "values", values)


@dataclass(frozen=True, eq=False)
class Forward:
    """Edit a domain: to an attribute (FM samples the style), like aligned reference faces, or by a style."""

    domain: str
    attribute: str | None = None
    _: KW_ONLY
    seed: int | Sequence[int] = 0
    reference: Any = None
    style: Style | None = None
    strength: float = 1.0

    def __post_init__(self) -> None:
        if (self.attribute is None) + (self.reference is None) + (self.style is None) != 2:
            raise UsageError(f"give {self.domain!r} exactly one of an attribute, a reference and a style")
        if not isinstance(self.style, Style | None):
            raise UsageError("`style` must be a Style, as from Editor.sample_style or Editor.extract_style")
        _check_strength(self.strength)


@dataclass(frozen=True, eq=False)
class Reverse:
    """Undo a domain's edit: BM takes the style from the aligned source, by default the path's own input."""

    domain: str
    source: Any = None
    _: KW_ONLY
    strength: float = 1.0

    def __post_init__(self) -> None:
        _check_strength(self.strength)


Step = Forward | Reverse


def _check_strength(strength: object) -> None:
    if not isinstance(strength, Real) or not math.isfinite(strength):
        raise UsageError(f"strength must be a finite number, not {strength!r}")


def as_seeds(seed: Any) -> list[int]:
    seeds = list(seed) if isinstance(seed, Sequence) or np.ndim(seed) else [seed]
    if not seeds or not all(isinstance(one, Integral) for one in seeds):
        raise UsageError(f"a seed must be a whole number, or one per face, not {seed!r}")
    return [int(one) for one in seeds]


def noise(domain: str, seed: int, length: int) -> np.ndarray:
    """Standard normal float32 noise that depends on the seed and the domain's name alone."""
    # From a hash, because NumPy's generators may change between versions and recipes must not.
    digest = hashlib.shake_128(f"{domain.casefold()}:{seed}".encode()).digest(8 * length)
    radius, angle = (np.frombuffer(digest, "<u4").reshape(length, 2).T + 0.5) / 2**32
    gaussian: np.ndarray = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)
    return gaussian.astype(np.float32)
