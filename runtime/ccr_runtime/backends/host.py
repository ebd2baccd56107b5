"""Chaining engines on the CPU."""

import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ccr_runtime import manifest
from ccr_runtime.arrays import Faces
from ccr_runtime.backends.base import FP16_FLOOR_DB, Edit, chunks
from ccr_runtime.bundle import Bundle
from ccr_runtime.errors import BundleError, UsageError
from ccr_runtime.fusion import fuse, to_faces, to_levels, to_picture

CPU_TARGET = "cpu"


def cpu_graph(bundle: Bundle, engine: str) -> bytes:
    """The engine's ONNX in FP32 arithmetic: CPU libraries run FP16 graphs slowly."""
    build = bundle.find_build(CPU_TARGET, engine)
    if build:
        return bundle.read(build.file)
    if bundle.manifest.precision == "fp32":
        return bundle.onnx(engine)
    raise BundleError(f"{engine} has no current CPU graph; run ccr-export --from-onnx --out {bundle.folder}")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processor_name() -> str:
    if platform.system() != "Linux":
        return platform.processor()
    first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    facts = {
        key.strip(): value.strip() for key, _, value in (row.partition(":") for row in first.split("\n"))
    }
    # Virtual machines report one name for several generations; these flags decide which kernels run.
    flags = sorted(
        {"avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_bf16"}
        & set(facts.get("flags", "").split())
    )
    return facts.get("model name", platform.machine()) + (f" ({', '.join(flags)})" if flags else "")


class HostBackend(ABC):
    """Runs one face at a time: its activations then stay in cache, and results do not depend on the batch."""

    description: str
    floor_db = FP16_FLOOR_DB
    probe_batches: tuple[int, ...] = ()

    @abstractmethod
    def infer(self, engine: str, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        """Run an engine on float32 inputs for one face."""

    def close(self) -> None:  # noqa: B027 - the libraries free themselves once the last call has returned
        pass

    def _each(self, engine: str, *inputs: np.ndarray, pixels: bool = False) -> np.ndarray:
        prepare = to_picture if pixels else np.ascontiguousarray
        rows = chunks(len(inputs[0]), 1)
        return np.concatenate([self.infer(engine, *(prepare(x[row]) for x in inputs))[0] for row in rows])

    def map_style(self, domain: str, noise: np.ndarray, attribute: np.ndarray) -> np.ndarray:
        return self._each(manifest.mapper(domain), noise, attribute)

    def extract_style(self, domain: str, faces: Faces) -> np.ndarray:
        return self._each(manifest.extractor(domain), _on_host(faces), pixels=True)

    def encode(self, faces: Faces) -> np.ndarray:
        return self._each(manifest.ENCODER, _on_host(faces), pixels=True)

    def translate(self, latent: np.ndarray, edit: Edit) -> tuple[np.ndarray, np.ndarray]:
        latents, attentions = [], []
        for row in chunks(len(latent), 1):
            attention, scale, shift = self.infer(
                manifest.translator(edit.domain), latent[row], edit.rows(row).style
            )
            latents.append(fuse(latent[row], attention, scale, shift, edit.strength))
            attentions.append(attention)
        return np.concatenate(latents), np.concatenate(attentions)

    def decode(self, latent: np.ndarray) -> np.ndarray:
        return self._each(manifest.GENERATOR, latent)

    def run(self, faces: Faces, edits: Sequence[Edit], through_pixels: bool, out: Faces | None) -> np.ndarray:
        faces = _on_host(faces)
        edited = np.empty(faces.shape, np.uint8) if out is None else _on_host(out)
        for row in chunks(len(faces), 1):
            latent = self.encode(faces[row])
            for index, edit in enumerate(edits):
                if through_pixels and index:
                    latent = self.encode(to_faces(to_levels(self.decode(latent))))
                latent, _ = self.translate(latent, edit.rows(row))
            edited[row] = to_faces(to_levels(self.decode(latent)))
        return edited


def _on_host(faces: Faces) -> np.ndarray:
    if not isinstance(faces, np.ndarray):
        raise UsageError(
            "this editor runs on the CPU and cannot read a GPU array; see Editor.skipped for why"
        )
    return faces
