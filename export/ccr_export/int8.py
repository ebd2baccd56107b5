"""Choosing which layers of a bundle can run in INT8, by what each does to the final picture."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ccr_export.builds import Report
from ccr_export.calibration import calibration_faces
from ccr_export.quantise import Quantiser
from ccr_runtime import manifest
from ccr_runtime.backends.base import LOW_PRECISION_FLOOR_DB, Edit
from ccr_runtime.backends.host import HostBackend, cpu_graph
from ccr_runtime.backends.ort_cpu import CpuSession, session_options
from ccr_runtime.bundle import Bundle
from ccr_runtime.fusion import psnr, to_faces, to_levels
from ccr_runtime.steps import noise

PATH_STEPS = 10
PATH_TARGET_DB = LOW_PRECISION_FLOOR_DB + 3  # the margin is for faces unlike the calibration's
# Each engine has its own allowance, so that a domain can be added without changing the others.
SHARED_TARGET_DB = 52.0
STEP_TARGET_DB = 55.0
TRIAL_FACES = 2  # on which each layer is tried alone
CHECKED_FACES = 4  # on which whole paths are checked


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

    def taking(self, engine: str, other: "_Simulation") -> "_Simulation":
        return _Simulation(self.sessions | {engine: other.sessions[engine]})


class _Observer(_Simulation):
    def __init__(self, exact: _Simulation, quantisers: dict[str, Quantiser]) -> None:
        super().__init__(exact.replacing({name: one.tapped() for name, one in quantisers.items()}).sessions)
        self._quantisers = quantisers

    def infer(self, engine: str, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        outputs = super().infer(engine, *inputs)
        return self._quantisers[engine].observe(outputs) if engine in self._quantisers else outputs


@dataclass(frozen=True)
class _Case:
    face: np.ndarray
    path: list[Edit]
    expected: np.ndarray

    @property
    def engines(self) -> list[str]:
        domains = dict.fromkeys(edit.domain for edit in self.path)
        return [manifest.ENCODER, manifest.GENERATOR, *map(manifest.translator, domains)]

    def holds(self, backend: _Simulation) -> bool:
        return self.score(backend) >= PATH_TARGET_DB

    def score(self, backend: _Simulation) -> float:
        return psnr(backend.run(self.face, self.path, False, None), self.expected)


def quantised_graphs(
    bundle: Bundle, engines: Collection[str], kept: dict[str, bytes], faces: np.ndarray, report: Report
) -> dict[str, bytes]:
    """`engines` with as much arithmetic in INT8 as they can bear.

    Those in `kept` are in INT8 already. They are made again only if they cannot carry the others' edits.
    """
    graphs = {engine: cpu_graph(bundle, engine) for engine in bundle.manifest.engines}
    exact = _Simulation({}).replacing(graphs)
    quantisers = {engine: Quantiser(graphs[engine]) for engine in engines}
    cases = _calibrate(bundle, _Observer(exact, quantisers), faces)
    base = exact.replacing(kept)
    if kept and not all(case.holds(base) for case in cases):
        report(
            "the earlier INT8 ranges are too narrow for the new edits, so every engine is calibrated again"
        )
    elif kept:
        quantisers = {engine: one for engine, one in quantisers.items() if engine not in kept}

    choices = {}
    for engine, quantiser in quantisers.items():
        report(f"trying each layer of {engine} in INT8")
        errors = _layer_errors(bundle, exact, engine, quantiser, faces[:TRIAL_FACES, None])
        choices[engine] = _choose(engine, quantiser.work, errors)
    trial = base.replacing({name: one.graph(choices[name]) for name, one in quantisers.items()})
    for case in cases:
        trial = _mend(case, trial, exact, quantisers, choices)
    for name, one in quantisers.items():
        report(f"{name}: {len(choices[name])} of {len(one.work)} wide convolutions in INT8")
    return {name: one.graph(choices[name]) for name, one in quantisers.items()}


def _mend(
    case: _Case,
    trial: _Simulation,
    exact: _Simulation,
    quantisers: dict[str, Quantiser],
    choices: dict[str, list[str]],
) -> _Simulation:
    """Take layers out of `choices` until the case holds: each time the worst one of the worst engine."""
    ranked = set()
    while (suspects := [name for name in case.engines if choices.get(name)]) and not case.holds(trial):
        engine = min(suspects, key=lambda name: case.score(exact.taking(name, trial)))
        layers, graph = choices[engine], quantisers[engine].graph
        if engine not in ranked:
            ranked.add(engine)
            alone = {layer: case.score(exact.replacing({engine: graph([layer])})) for layer in layers}
            layers.sort(key=alone.__getitem__)
        del layers[0]
        trial = trial.replacing({engine: graph(layers)})
    return trial


def _calibrate(bundle: Bundle, observer: _Observer, faces: np.ndarray) -> list[_Case]:
    """Run short paths on every face, and long ones on the hardest. Return those to check the result on."""

    def observe(face: np.ndarray, domains: Sequence[str], steps: int, seed: int) -> _Case:
        path, latent = list(_path(bundle, observer, face, domains, steps, seed)), observer.encode(face)
        for step, edit in enumerate(path):
            latent, _ = observer.translate(latent, edit)
            if step == len(domains) - 1:
                observer.decode(latent)
        return _Case(face, path, to_faces(to_levels(observer.decode(latent))))

    order, portrait = bundle.manifest.order, calibration_faces(None, bundle.manifest.size)[:1]
    short = [observe(face[None], order, len(order) + 1, seed) for seed, face in enumerate(faces)]
    extremes = (portrait, np.zeros_like(portrait), np.full_like(portrait, 255))
    rounds = dict.fromkeys([order, *((domain,) for domain in order)])
    long = [observe(face, some, PATH_STEPS, seed) for some in rounds for seed, face in enumerate(extremes)]
    return long + short[:CHECKED_FACES]


def _style(bundle: Bundle, exact: _Simulation, domain: str, seed: int) -> np.ndarray:
    attributes = len(bundle.manifest.domains[domain].attributes)
    attribute = np.eye(attributes, dtype=np.float32)[[seed % attributes]]
    return exact.map_style(domain, noise(domain, seed, bundle.manifest.noise_dim)[None], attribute)


def _path(
    bundle: Bundle, exact: _Simulation, face: np.ndarray, domains: Sequence[str], steps: int, seed: int
) -> Iterator[Edit]:
    """Rounds through the domains, forward and reverse in turn. The seed also picks the first domain."""
    own = {domain: exact.extract_style(domain, face) for domain in domains}
    for step in range(steps):
        round_number, domain = step // len(domains), domains[(seed + step) % len(domains)]
        style = own[domain] if round_number % 2 else _style(bundle, exact, domain, seed + round_number // 2)
        yield Edit(domain, style, 1.0)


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


def _choose(engine: str, work: dict[str, int], errors: dict[str, float]) -> list[str]:
    """The layers that save most work for their error, until the engine's allowance is spent."""
    target_db = SHARED_TARGET_DB if engine in (manifest.ENCODER, manifest.GENERATOR) else STEP_TARGET_DB
    allowance, chosen = 10 ** (-target_db / 10), []
    for layer in sorted(work, key=lambda name: errors[name] / work[name]):
        if errors[layer] <= allowance:
            allowance -= errors[layer]
            chosen.append(layer)
    return chosen
