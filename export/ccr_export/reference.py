"""The checkpoint's own FP32 results: what probes store and what exports are verified against."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from ccr_export.graphs import parts
from ccr_runtime.backends.base import Backend, Edit
from ccr_runtime.backends.host import HostBackend
from ccr_runtime.errors import BundleError
from ccr_runtime.fusion import check_finite
from ccr_runtime.photos.samples import ALIGNED_PORTRAIT
from ccr_runtime.steps import noise
from ccr_train.model import FaceEditor


def portrait(size: int) -> np.ndarray:
    """The embedded aligned portrait, as a batch of one."""
    with Image.open(ALIGNED_PORTRAIT) as image:
        return np.array(image.convert("RGB").resize((size, size), Image.Resampling.LANCZOS))[None]


class Reference(HostBackend):
    """The torch modules, chained by the same code as any CPU backend."""

    description = "the checkpoint in FP32"

    def __init__(self, model: FaceEditor) -> None:
        self.config = model.config
        self.parts = parts(model)
        self.face = portrait(self.config.size)
        self.latent = self.encode(self.face)
        self.picture = self.decode(self.latent)

    @torch.inference_mode()
    def infer(self, engine: str, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        result = self.parts[engine].module(*(torch.tensor(check_finite(values)) for values in inputs))
        outputs = [output.numpy() for output in (result if isinstance(result, tuple) else (result,))]
        if not all(np.isfinite(output).all() for output in outputs):
            raise BundleError(f"the checkpoint's {engine} gives non-finite values; its training diverged")
        return outputs

    def noise(self, domain: str, seed: int = 0) -> np.ndarray:
        """One row for each of the domain's attributes."""
        return np.tile(noise(domain, seed, self.config.noise_dim), (len(self.config.domains[domain]), 1))

    def styles(self, domain: str, backend: Backend, seed: int = 0) -> np.ndarray:
        """What `backend` maps each attribute to."""
        rows = self.noise(domain, seed)
        return backend.map_style(domain, rows, np.eye(len(rows), dtype=np.float32))

    def boldest_attribute(self, domain: str) -> int:
        """The attribute that changes the portrait most, and so shows a wrong engine best."""
        edits = [Edit(domain, style[None], 1.0) for style in self.styles(domain, self)]
        changes = [np.abs(self.translate(self.latent, edit)[0] - self.latent).sum() for edit in edits]
        return int(np.argmax(changes))

    def edited_picture(self, domain: str, style: np.ndarray, translator: Backend | None = None) -> np.ndarray:
        return self.decode((translator or self).translate(self.latent, Edit(domain, style, 1.0))[0])

    def shared_probe(self) -> bytes:
        return _npz(face=self.face, picture=self.picture)

    def domain_probe(self, domain: str) -> bytes:
        mapped = self.styles(domain, self)
        style = mapped[[self.boldest_attribute(domain)]]
        return _npz(
            noise=self.noise(domain),
            mapped=mapped,
            extracted=self.extract_style(domain, self.face),
            style=style,
            picture=self.edited_picture(domain, style),
        )


def _npz(**arrays: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()
