"""Choosing which layers of a bundle can run in INT8, by what each does to the final picture."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ccr_export.builds import Report
from ccr_export.quantise import Quantiser
from ccr_runtime import manifest
from ccr_runtime.backends.base import LOW_PRECISION_FLOOR_DB, Edit
from ccr_runtime.backends.host import HostBackend, cpu_graph
from ccr_runtime.backends.ort_cpu import CpuSession, session_options
from ccr_runtime.bundle import Bundle
from ccr_runtime.fusion import psnr, to_levels
from ccr_runtime.steps import noise

PATH_STEPS = 10
PATH_TARGET_DB = LOW_PRECISION_FLOOR_DB + 4  # the margin is for faces unlike the calibration's
# Each engine has its own allowance, so that a domain can be added without changing the others.
SHARED_TARGET_DB = 52.0
STEP_TARGET_DB = 55.0
TIGHTENING_DB = 3.0
TRIAL_FACES = 2  # on which each layer is tried alone
CHECKED_FACES = 6  # on which whole paths are checked


class _Simulation(HostBackend):
    """Rounds like INT8 but adds in FP32, so that the choice does not depend on this processor."""

    description = "simulated INT8"

    def __init__(self, sessions: dict[str, CpuSession]) -> None:
        self.sessions = sessions

    def infer(self, engine: str, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return self.sessions[engine](*inputs)

    def replacing(self, graphs: dict[str, bytes]) -> "_Simulation":
        options = session_options(None)
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        sessions = {name: CpuSession(graph, options) for name, graph in graphs.items()}
        return _Simulation(self.sessions | sessions)


class _Observer(_Simulation):
    def __init__(self, exact: _Simulation, quantisers: dict[str, Quantiser]) -> None:
        super().__init__(exact.replacing({name: one.tapped() for name, one in quantisers.items()}).sessions)
        self._quantisers = quantisers

    def infer(self, engine: str, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        outputs = super().infer(engine, *inputs)
        return self._quantisers[engine].observe(outputs) if engine in self._quantisers else outputs


def quantised_graphs(
    bundle: Bundle,
    engines: Collection[str],
    faces: np.ndarray,
    report: Report,
) -> dict[str, bytes]:
    """`engines` with as much arithmetic in INT8 as they can bear."""
    graphs = {engine: cpu_graph(bundle, engine) for engine in bundle.manifest.engines}
    exact = _Simulation({}).replacing(graphs)
    quantisers = {engine: Quantiser(graphs[engine]) for engine in engines}
    faces = np.concatenate([faces, np.zeros_like(faces[:1]), np.full_like(faces[:1], 255)])[:, None]
    paths = [list(_path(bundle, exact, face, seed)) for seed, face in enumerate(faces)]
    observer = _Observer(exact, quantisers)
    expected = []
    for face, path in zip(faces, paths, strict=True):
        latent = observer.encode(face)
        for step, edit in enumerate(path, start=1):
            latent, _ = observer.translate(latent, edit)
            if step % len(bundle.manifest.order) == 0:
                observer.decode(latent)
        expected.append(to_levels(observer.decode(latent)))

    errors = {}
    for engine, quantiser in quantisers.items():
        report(f"trying each layer of {engine} in INT8")
        errors[engine] = _layer_errors(bundle, exact, engine, quantiser, faces[:TRIAL_FACES])

    checked = {*range(min(CHECKED_FACES, len(faces))), len(faces) - 2, len(faces) - 1}
    extra_db = 0.0
    while True:
        chosen = {name: _choose(name, one.work, errors[name], extra_db) for name, one in quantisers.items()}
        result = {name: quantisers[name].graph(layers) for name, layers in chosen.items()}
        trial = exact.replacing(result)
        scores = (psnr(_picture(trial, faces[i], paths[i]), expected[i]) for i in checked)
        if extra_db > 60 or all(score >= PATH_TARGET_DB for score in scores):
            break
        extra_db += TIGHTENING_DB
    for name, layers in chosen.items():
        report(f"{name}: {len(layers)} of {len(errors[name])} wide convolutions in INT8")
    return result


def _style(bundle: Bundle, exact: _Simulation, domain: str, seed: int) -> np.ndarray:
    count = len(bundle.manifest.domains[domain].attributes)
    attribute = np.eye(count, dtype=np.float32)[[seed % count]]
    return exact.map_style(domain, noise(domain, seed, bundle.manifest.noise_dim)[None], attribute)


def _path(bundle: Bundle, exact: _Simulation, face: np.ndarray, seed: int) -> Iterator[Edit]:
    """Rounds through the domains, forward and reverse in turn, from a different domain for each face."""
    order = bundle.manifest.order
    for step in range(max(PATH_STEPS, len(order))):
        round_number, domain = step // len(order), order[(seed + step) % len(order)]
        if round_number % 2:
            yield Edit(domain, exact.extract_style(domain, face), 1.0)
        else:
            yield Edit(domain, _style(bundle, exact, domain, seed + round_number // 2), 1.0)


def _picture(backend: _Simulation, face: np.ndarray, path: list[Edit]) -> np.ndarray:
    latent = backend.encode(face)
    for edit in path:
        latent, _ = backend.translate(latent, edit)
    return to_levels(backend.decode(latent))


def _layer_errors(
    bundle: Bundle, exact: _Simulation, engine: str, quantiser: Quantiser, faces: np.ndarray
) -> dict[str, float]:
    """The worst error, as a share of full scale squared, that each layer alone causes in a picture."""
    domain = next((name for name in bundle.manifest.order if manifest.translator(name) == engine), None)
    latents = [exact.encode(face) for face in faces]
    edits = [Edit(domain, _style(bundle, exact, domain, i), 1.0) for i in range(len(faces))] if domain else []

    def pictures(backend: _Simulation) -> list[np.ndarray]:
        inputs = [backend.encode(face) for face in faces] if engine == manifest.ENCODER else latents
        if edits:
            inputs = [backend.translate(*pair)[0] for pair in zip(latents, edits, strict=True)]
        return [to_levels(backend.decode(latent)) for latent in inputs]

    expected, errors = pictures(exact), {}
    for layer in quantiser.work:
        trial = exact.replacing({engine: quantiser.graph([layer])})
        errors[layer] = 10 ** (-min(map(psnr, pictures(trial), expected)) / 10)
    return errors


def _choose(engine: str, work: dict[str, int], errors: dict[str, float], extra_db: float) -> list[str]:
    """The layers that save most work for their error, until the engine's allowance is spent."""
    target_db = SHARED_TARGET_DB if engine in (manifest.ENCODER, manifest.GENERATOR) else STEP_TARGET_DB
    allowance, chosen = 10 ** (-(target_db + extra_db) / 10), []
    for layer in sorted(work, key=lambda name: errors[name] / work[name]):
        if errors[layer] <= allowance:
            allowance -= errors[layer]
            chosen.append(layer)
    return chosen
