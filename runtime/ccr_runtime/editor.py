"""The editor: one bundle on one backend, shared by any number of threads."""

import os
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ccr_runtime.arrays import Faces, GpuFaces, as_faces, overlap
from ccr_runtime.backends import choose_backend
from ccr_runtime.backends.base import Backend, Edit, Options
from ccr_runtime.bundle import Bundle
from ccr_runtime.errors import UsageError
from ccr_runtime.fusion import check_finite, gate, to_levels
from ccr_runtime.manifest import Manifest
from ccr_runtime.names import find_name
from ccr_runtime.steps import MAX_STEPS, Forward, Reverse, Step, Style, as_seeds, noise

if TYPE_CHECKING:
    from ccr_runtime.canvas import Canvas

CACHED_STYLES = 1024


class Editor:
    """Loads a bundle once and edits with it.

    `backend` says which backend runs, and `skipped` why `auto` passed over faster ones.
    `options` are those of `ccr_runtime.backends.base.Options`: `device`, `max_batch`, `threads`, `int8`.
    """

    def __init__(
        self, bundle: str | os.PathLike[str] = "ccr-bundle", backend: str = "auto", **options: Any
    ) -> None:
        settings = Options(**options)
        self.bundle = Bundle.open(bundle)
        manifest = self.bundle.manifest
        self.size = manifest.size
        self.style_dim = manifest.style_dim
        self.domains = {name: manifest.domains[name].attributes for name in manifest.order}
        self.backend, engines, self.skipped = choose_backend(backend, self.bundle, settings)
        self.description = engines.description
        self._engines: Backend | None = engines
        self._sampled = lru_cache(CACHED_STYLES)(partial(_sample, engines, manifest))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the engines. Arrays already returned stay valid."""
        engines, self._engines = self._engines, None
        self._sampled = lru_cache(_closed)
        if engines:
            engines.close()

    @property
    def engines(self) -> Backend:
        """The backend itself, which checks no input. It is for benchmarks, not for apps."""
        return self._engines or _closed()

    def open(self, photo: Any, **options: Any) -> "Canvas":
        """A canvas on a path, bytes, a PIL image or an array. It detects, aligns and encodes once."""
        from ccr_runtime.canvas import Canvas

        if not self._engines:
            _closed()
        return Canvas(self, photo, **options)

    def run(
        self,
        faces: Any,
        steps: Iterable[Step],
        *,
        through_pixels: bool = False,
        out: Any = None,
        stream: int | None = None,
    ) -> Any:
        """Encode aligned uint8 N,H,W,3 faces, apply the steps in order and decode.

        GPU arrays give a GPU array. `stream` is the handle of the CUDA stream that wrote them, for arrays
        that do not name it themselves. The result is complete when the call returns.
        """
        engines = self.engines
        batch = as_faces(faces, self.size, stream)
        target = None if out is None else _checked_output(as_faces(out, self.size, stream), out, batch)
        steps = self._checked_path(steps)
        if not len(batch):
            return faces if out is None else out
        edits = [self._edit(step, len(batch), batch, stream) for step in steps]
        if target is not None and out is not faces and overlap(batch, target):
            # A chunk's result would land on faces that have not been read yet.
            if not isinstance(batch, np.ndarray):
                raise UsageError("`out` may be the input itself, but may not overlap it otherwise")
            batch = batch.copy()
        edited = engines.run(batch, edits, through_pixels, target)
        return edited if out is None else out

    def sample_style(self, domain: str, attribute: str, seed: int | Sequence[int] = 0) -> Style:
        """FM's style for an attribute: one for each seed."""
        domain = self._domain(domain)
        return Style(domain, self._sample(domain, attribute, seed))

    def extract_style(self, domain: str, faces: Any) -> Style:
        """BM's style of each aligned face."""
        domain = self._domain(domain)
        return Style(domain, self._extract(domain, self._some_faces(faces)))

    def encode(self, faces: Any) -> np.ndarray:
        """Aligned faces -> their latent, for `translate` and `decode`."""
        return check_finite(self.engines.encode(self._some_faces(faces)))

    def translate(self, latent: np.ndarray, step: Step) -> tuple[np.ndarray, np.ndarray]:
        """One step -> the next latent, and the attention: float32 N,h,w, 1 where the edit acts fully."""
        latent = self._checked_latent(latent)
        (step,) = self._checked_path([step])
        edited, attention = self.engines.translate(latent, self._edit(step, len(latent), None, None))
        return check_finite(edited), gate(attention).mean(axis=1)

    def decode(self, latent: np.ndarray) -> np.ndarray:
        """A latent -> float32 N,H,W,3 on the 0 to 255 scale, unclamped."""
        return to_levels(self.engines.decode(self._checked_latent(latent)))

    def _domain(self, name: str) -> str:
        return (
            name
            if isinstance(name, str) and name in self.domains
            else find_name(name, self.domains, "domain")
        )

    def _some_faces(self, faces: Any, stream: int | None = None) -> Faces:
        batch = as_faces(faces, self.size, stream)
        if not len(batch):
            raise UsageError("the batch holds no faces")
        return batch

    def _checked_latent(self, latent: np.ndarray) -> np.ndarray:
        shape = self.bundle.manifest.latent_shape
        if not isinstance(latent, np.ndarray) or latent.shape[1:] != shape or not len(latent):
            raise UsageError(f"expected a latent from Editor.encode, of shape (N, {str(shape)[1:]}")
        return np.ascontiguousarray(latent, np.float32)

    def _checked_path(self, steps: Iterable[Step]) -> list[Step]:
        if not isinstance(steps, Iterable):
            raise UsageError("the steps must be a list of Forward and Reverse")
        path: list[Step] = []
        for step in steps:
            if len(path) == MAX_STEPS:
                raise UsageError(f"a path may have at most {MAX_STEPS} steps")
            if not isinstance(step, Forward | Reverse):
                raise UsageError(f"a step must be a Forward or a Reverse, not {step!r}")
            self._domain(step.domain)
            path.append(step)
        return path

    def _edit(self, step: Step, count: int, path_input: Faces | None, stream: int | None) -> Edit:
        domain = self._domain(step.domain)
        if isinstance(step, Reverse):
            source = path_input if step.source is None else self._some_faces(step.source, stream)
            if source is None:
                raise UsageError("outside a path, Reverse needs its `source`")
            style = self._extract(domain, source)
        elif step.attribute is not None:
            style = self._sample(domain, step.attribute, step.seed)
        elif step.style is not None:
            style = step.style.values
            if self._domain(step.style.domain) != domain or style.shape[1:] != (self.style_dim,):
                raise UsageError(
                    f"{domain} needs a style of its own with {self.style_dim} values, "
                    f"not one of {step.style.domain} with shape {style.shape}"
                )
        else:
            style = self._extract(domain, self._some_faces(step.reference, stream))
        if len(style) not in (1, count):
            raise UsageError(f"{domain} has {len(style)} styles for {count} faces; give one, or one per face")
        return Edit(domain, style, step.strength)

    def _sample(self, domain: str, attribute: str, seed: int | Sequence[int]) -> np.ndarray:
        if not isinstance(attribute, str):
            find_name(attribute, self.domains[domain], f"{domain} attribute")
        if isinstance(seed, int):
            return self._sampled(domain, attribute, int(seed))
        return np.concatenate([self._sampled(domain, attribute, one) for one in as_seeds(seed)])

    def _extract(self, domain: str, faces: Faces) -> np.ndarray:
        return check_finite(self.engines.extract_style(domain, faces))


def _sample(engines: Backend, manifest: Manifest, domain: str, attribute: str, seed: int) -> np.ndarray:
    attributes = manifest.domains[domain].attributes
    attribute = find_name(attribute, attributes, f"{domain} attribute")
    one_hot = np.array([[name == attribute for name in attributes]], np.float32)
    return check_finite(engines.map_style(domain, noise(domain, seed, manifest.noise_dim)[None], one_hot))


def _closed(*_: object) -> Any:
    raise UsageError("this Editor is closed")


def _checked_output(target: Faces, out: object, faces: Faces) -> Faces:
    if isinstance(target, GpuFaces):
        writable = not target.read_only and target.strides is None
    else:
        writable = isinstance(out, np.ndarray) and out.flags.writeable and out.flags.c_contiguous
    if (
        not writable
        or isinstance(target, GpuFaces) != isinstance(faces, GpuFaces)
        or target.shape != faces.shape
    ):
        raise UsageError("`out` must be a dense, writable array of the faces' shape, on the same device")
    return target
