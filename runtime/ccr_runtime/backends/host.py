"""Chaining engines on the CPU."""

import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from ccr_runtime import manifest
from ccr_runtime.arrays import Faces
from ccr_runtime.backends.base import FP16_FLOOR_DB, Edit, chunks
from ccr_runtime.bundle import Bundle
from ccr_runtime.errors import BundleError, UsageError
from ccr_runtime.fusion import fuse, to_faces, to_levels, to_picture

CPU_TARGET = "cpu"

T = TypeVar("T")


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

    def for_each_face(self, work: Callable[[slice], T], count: int) -> list[T]:
        return [work(row) for row in chunks(count, 1)]

    def map_style(self, domain: str, noise: np.ndarray, attribute: np.ndarray) -> np.ndarray:
        engine, rows = manifest.mapper(domain), chunks(len(noise), 1)
        return np.concatenate([self.infer(engine, noise[row], attribute[row])[0] for row in rows])

    def extract_style(self, domain: str, faces: Faces) -> np.ndarray:
        engine = manifest.extractor(domain)
        return self._stacked(lambda face: self.infer(engine, to_picture(face))[0], _on_host(faces))

    def encode(self, faces: Faces) -> np.ndarray:
        return self._stacked(self._encode, _on_host(faces))

    def translate(self, latent: np.ndarray, edit: Edit) -> tuple[np.ndarray, np.ndarray]:
        steps = self.for_each_face(lambda row: self._translate(latent[row], edit.rows(row)), len(latent))
        latents, attentions = zip(*steps, strict=True)
        return np.concatenate(latents), np.concatenate(attentions)

    def decode(self, latent: np.ndarray) -> np.ndarray:
        return self._stacked(self._decode, latent)

    def run(self, faces: Faces, edits: Sequence[Edit], through_pixels: bool, out: Faces | None) -> np.ndarray:
        sources = _on_host(faces)
        edited = np.empty(sources.shape, np.uint8) if out is None else _on_host(out)

        def run_face(row: slice) -> None:
            latent = self._encode(sources[row])
            for index, edit in enumerate(edits):
                if through_pixels and index:
                    latent = self._encode(to_faces(to_levels(self._decode(latent))))
                latent, _ = self._translate(latent, edit.rows(row))
            edited[row] = to_faces(to_levels(self._decode(latent)))

        self.for_each_face(run_face, len(sources))
        return edited

    def _stacked(self, work: Callable[[np.ndarray], np.ndarray], batch: np.ndarray) -> np.ndarray:
        return np.concatenate(self.for_each_face(lambda row: work(batch[row]), len(batch)))

    def _encode(self, face: np.ndarray) -> np.ndarray:
        return self.infer(manifest.ENCODER, to_picture(face))[0]

    def _translate(self, latent: np.ndarray, edit: Edit) -> tuple[np.ndarray, np.ndarray]:
        attention, scale, shift = self.infer(manifest.translator(edit.domain), latent, edit.style)
        return fuse(latent, attention, scale, shift, edit.strength), attention

    def _decode(self, latent: np.ndarray) -> np.ndarray:
        return self.infer(manifest.GENERATOR, latent)[0]


def _on_host(faces: Faces) -> np.ndarray:
    if not isinstance(faces, np.ndarray):
        raise UsageError(
            "this editor runs on the CPU and cannot read a GPU array; see Editor.skipped for why"
        )
    return faces
