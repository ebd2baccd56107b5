"""What the editor asks of a backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ccr_runtime.arrays import Faces
from ccr_runtime.errors import UsageError

FP16_FLOOR_DB = 50.0
LOW_PRECISION_FLOOR_DB = 40.0  # BF16 and INT8
MAX_BATCH_LIMIT = 256


@dataclass(frozen=True)
class Options:
    device: int = 0  # which GPU
    max_batch: int = 32  # faces per chunk on a GPU
    threads: int | None = None  # on the CPU; None uses every core that the process may
    int8: bool = True  # on openvino, run the INT8 graphs if the bundle has them

    def __post_init__(self) -> None:
        if not 1 <= self.max_batch <= MAX_BATCH_LIMIT:
            raise UsageError(f"max_batch must be from 1 to {MAX_BATCH_LIMIT}, not {self.max_batch}")
        if self.threads is not None and self.threads < 1:
            raise UsageError(f"threads must be at least 1, not {self.threads}")


class Edit(NamedTuple):
    """A step whose style is ready: float32, with one row or one per face."""

    domain: str
    style: np.ndarray
    strength: float

    def rows(self, rows: slice) -> "Edit":
        return self if len(self.style) == 1 else self._replace(style=self.style[rows])


class Backend(Protocol):
    """Every method is thread-safe, takes any batch size and returns arrays that the caller owns."""

    description: str  # library, version, device and arithmetic: all that the results depend on
    floor_db: float  # how close to the checkpoint its arithmetic should come
    probe_batches: tuple[int, ...]  # batches for which `run` takes code that the single stages do not

    def map_style(self, domain: str, noise: np.ndarray, attribute: np.ndarray) -> np.ndarray:
        """N,noise_dim and one-hot N,A -> N,style_dim."""

    def extract_style(self, domain: str, faces: Faces) -> np.ndarray: ...

    def encode(self, faces: Faces) -> np.ndarray:
        """-> the latent, N,C,h,w."""

    def translate(self, latent: np.ndarray, edit: Edit) -> tuple[np.ndarray, np.ndarray]:
        """-> the next latent and the attention logits."""

    def decode(self, latent: np.ndarray) -> np.ndarray:
        """-> the picture, N,3,H,W in [-1, 1], unclamped."""

    def run(self, faces: Faces, edits: Sequence[Edit], through_pixels: bool, out: Faces | None) -> Any:
        """A whole path. The result lives where `faces` do, in `out` if it is given."""

    def close(self) -> None: ...


def chunks(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
