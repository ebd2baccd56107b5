"""Comparing a bundle with its checkpoint, in pictures: each engine alone, then long paths."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import onnx

from ccr_export.builds import Report
from ccr_export.reference import Reference
from ccr_export.widen import round_like_fp16
from ccr_runtime import manifest
from ccr_runtime.backends.base import Backend, Edit
from ccr_runtime.backends.host import HostBackend, usable_cores
from ccr_runtime.backends.ort_cpu import CpuSession, onnxruntime, session_options
from ccr_runtime.bundle import Bundle
from ccr_runtime.errors import BackendError, BundleError
from ccr_runtime.fusion import psnr, to_levels

PATH_STEPS = 10
# A checkpoint is stable if rounding its latents to FP16, and nothing else, leaves a path this close.
STABLE_DB = 65.0

Scores = dict[str, float]
"""PSNR in dB, for each engine and path."""


class TrueFp16(HostBackend):
    """The FP16 graphs with every result rounded. ONNX Runtime alone would hide overflow on a CPU."""

    description = "FP16 arithmetic"

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._sessions: dict[str, CpuSession] = {}
        self._options = session_options(1)
        self._options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL

    def infer(self, engine: str, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        if engine not in self._sessions:
            rounding = round_like_fp16(onnx.load_from_string(self._bundle.onnx(engine)))
            self._sessions[engine] = CpuSession(rounding.SerializeToString(), self._options)
        ports = self._bundle.manifest.engines[engine].inputs
        with np.errstate(over="ignore"):
            stored = [x.astype(port.dtype).astype(np.float32) for x, port in zip(inputs, ports, strict=True)]
        return self._sessions[engine](*stored)


class Verifier:
    def __init__(self, reference: Reference, domains: Sequence[str], report: Report) -> None:
        self._report = report
        self._reference = reference
        self._attributes = {domain: reference.boldest_attribute(domain) for domain in domains}
        face = reference.face
        self._faces = {"portrait": face, "white": np.full_like(face, 255), "black": np.zeros_like(face)}

    def verify(self, backend: Backend) -> Scores:
        """Raise unless every picture reaches the backend's floor."""
        failure = f"the export failed its check in {backend.description}"
        try:
            pictures = self._pictures(backend)
        except BackendError as error:
            raise BundleError(f"{failure}: a value overflowed; export in higher precision") from error
        scores = {name: psnr(picture, self._expected[name]) for name, picture in pictures.items()}
        unstable = []
        for name, face in self._faces.items():
            path = f"{PATH_STEPS} steps, {name}"
            if scores[path] < backend.floor_db and self._amplifies_rounding(name):
                unstable.append(path)
                scores[f"worst single step, {name}"] = self._worst_step(backend, face)
        if unstable:
            self._report("this checkpoint magnifies any rounding along a path, so each step is checked alone")
        for name, score in scores.items():
            if name not in unstable and not score >= backend.floor_db:
                raise BundleError(
                    f"{failure}: {name} reached {score:.1f} dB, under {backend.floor_db:.0f} dB"
                )
        return scores

    def _amplifies_rounding(self, name: str) -> bool:
        """Some models grow any difference at every step, so that no engine could follow a long path."""
        reference, face = self._reference, self._faces[name]
        latent = reference.encode(face)
        for edit in self._path(reference, face):
            latent, _ = reference.translate(latent.astype(np.float16).astype(np.float32), edit)
        expected = self._expected[f"{PATH_STEPS} steps, {name}"]
        return psnr(to_levels(reference.decode(latent)), expected) < STABLE_DB

    def _worst_step(self, backend: Backend, face: np.ndarray) -> float:
        """Each step of the path starts from the checkpoint's latent, but the first from the backend's own."""
        reference, scores = self._reference, []
        exact, start = reference.encode(face), backend.encode(face)
        for edit, own in zip(self._path(reference, face), self._path(backend, face), strict=True):
            picture = backend.decode(backend.translate(start, own)[0])
            start = exact = reference.translate(exact, edit)[0]
            scores.append(psnr(to_levels(picture), to_levels(reference.decode(exact))))
        return min(scores)

    @cached_property
    def _expected(self) -> dict[str, np.ndarray]:
        return self._pictures(self._reference)

    def _pictures(self, backend: Backend) -> dict[str, np.ndarray]:
        """In an engine's picture, that engine alone runs on `backend` and the checkpoint does the rest."""
        reference = self._reference

        def of_domain(domain: str, attribute: int) -> dict[str, np.ndarray]:
            mapped, exact = (reference.styles(domain, by)[[attribute]] for by in (backend, reference))
            extracted = backend.extract_style(domain, reference.face)
            return {
                manifest.mapper(domain): reference.edited_picture(domain, mapped),
                manifest.extractor(domain): reference.edited_picture(domain, extracted),
                manifest.translator(domain): reference.edited_picture(domain, exact, backend),
            }

        def of_path(face: np.ndarray) -> np.ndarray:
            return np.asarray(backend.run(face, self._path(backend, face), False, None))

        pictures = {
            manifest.ENCODER: reference.decode(backend.encode(reference.face)),
            manifest.GENERATOR: backend.decode(reference.latent),
        }
        with ThreadPoolExecutor(usable_cores()) as pool:
            paths = {
                f"{PATH_STEPS} steps, {name}": pool.submit(of_path, face)
                for name, face in self._faces.items()
            }
            for found in pool.map(of_domain, self._attributes, self._attributes.values()):
                pictures |= found
        levels = {name: to_levels(picture) for name, picture in pictures.items()}
        return levels | {name: path.result() for name, path in paths.items()}

    def _path(self, backend: Backend, face: np.ndarray) -> list[Edit]:
        """Rounds of forward steps through the domains, each followed by a round of reverse steps."""
        domains, edits = list(self._attributes), []
        for step in range(PATH_STEPS):
            round_number, index = divmod(step, len(domains))
            domain = domains[index]
            if round_number % 2:
                style = backend.extract_style(domain, face)
            else:
                style = self._reference.styles(domain, backend, seed=step)[[self._attributes[domain]]]
            edits.append(Edit(domain, style, 1.0))
        return edits
