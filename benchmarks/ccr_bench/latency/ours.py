"""Our backends, timed through the public `Editor.run`, and engine by engine."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ccr_bench.latency.timing import Case, Job
from ccr_runtime import Editor, Reverse, manifest
from ccr_runtime.backends.base import Edit
from ccr_runtime.gpu.pipeline import GpuBackend
from ccr_runtime.steps import noise


class Ours:
    def __init__(self, label: str, editor: Editor) -> None:
        self.name = f"CCR {label}"
        self.editor = editor
        self.gpu = editor.engines if isinstance(editor.engines, GpuBackend) else None
        self.on_gpu = self.gpu is not None

    def prepare(self, case: Case) -> Job:
        run = partial(self.editor.run, case.faces, case.steps)
        gpu = self.gpu
        if gpu is None:
            return Job(run)
        engines = (
            *(manifest.extractor(step.domain) for step in case.steps if isinstance(step, Reverse)),
            manifest.ENCODER,
            *(manifest.translator(step.domain) for step in case.steps),
            manifest.GENERATOR,
        )
        edits = [self._edit(step.domain) for step in case.steps]

        def upload() -> object:
            array = gpu.device.new_array(case.faces.shape)
            gpu.device.copy(array.address, case.faces.ctypes.data, case.faces.nbytes)
            gpu.device.synchronize()
            return array

        source, target = gpu.exclusively(upload), gpu.exclusively(upload)
        on_gpu_arrays = partial(self.editor.run, source, case.steps, out=target, stream=gpu.device.stream)
        return Job(run, partial(gpu.device_ms, engines, edits, len(case.faces)), on_gpu_arrays)

    def engine_jobs(self, faces: np.ndarray) -> dict[str, Job]:
        """A translator's time includes the fusion."""
        backend, batch = self.editor.engines, len(faces)
        latent = backend.encode(faces)

        jobs = {}

        def add(engine: str, call: Callable[[], object], *edits: Edit) -> None:
            jobs[engine] = Job(
                call, partial(self.gpu.device_ms, (engine,), edits, batch) if self.gpu else None
            )

        add(manifest.ENCODER, partial(backend.encode, faces))
        add(manifest.GENERATOR, partial(backend.decode, latent))
        for domain, attributes in self.editor.domains.items():
            noises = np.tile(noise(domain, 0, self.editor.bundle.manifest.noise_dim), (batch, 1))
            one_hot, edit = np.eye(len(attributes), dtype=np.float32)[[0] * batch], self._edit(domain)
            add(manifest.mapper(domain), partial(backend.map_style, domain, noises, one_hot))
            add(manifest.extractor(domain), partial(backend.extract_style, domain, faces))
            add(manifest.translator(domain), partial(backend.translate, latent, edit), edit)
        return jobs

    def _edit(self, domain: str) -> Edit:
        return Edit(domain, self.editor.sample_style(domain, self.editor.domains[domain][-1]).values, 1.0)
