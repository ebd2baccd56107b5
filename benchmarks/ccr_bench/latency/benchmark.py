"""One run of the latency benchmark, top to bottom."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ccr_bench.latency import fusion, startup
from ccr_bench.latency.ours import Ours
from ccr_bench.latency.results import Results, Row, add_speedups
from ccr_bench.latency.timing import HEADLINE_PATH, Case, Contender, Job, interleave, paths, wall_clock
from ccr_runtime import BackendError, Editor
from ccr_runtime.backends import variants
from ccr_runtime.backends.host import processor_name, usable_cores
from ccr_runtime.bundle import Bundle
from ccr_runtime.errors import first_line, needs_extra
from ccr_runtime.fusion import psnr

_PACKAGES = ("ccr", "numpy", "onnxruntime", "onnxruntime-gpu", "openvino", "torch", "cuda-bindings")
_SAME_PICTURE_DB = 30.0
_SETTLE_S = 0.01


@dataclass(frozen=True)
class Settings:
    bundle: Path
    checkpoint: Path | None
    batches: Sequence[int]
    full: bool
    photo: Path | None


class Benchmark:
    def __init__(self, settings: Settings, report: Callable[[str], None]) -> None:
        self.settings, self.report = settings, report
        self.bundle = Bundle.open(settings.bundle)
        self.face = self.bundle.read_arrays(self.bundle.manifest.probe)["face"]
        self.results = Results(self._machine())
        self.ours: list[Ours] = []
        self.baselines: list[Contender] = []
        self.slow_to_prepare: list[Contender] = []
        self.torch_has_gpu = False

    def run(self) -> Results:
        with ExitStack() as editors:
            self._open_backends(editors)
            if self.settings.photo:
                self._time_photo(self.settings.photo)
                return self.results
            self._time_startup()
            self._add_baselines()
            for batch in sorted(set(self.settings.batches)):
                self._time_engines(batch)
                for name, steps in paths(self.ours[0].editor).items():
                    self._time_path(Case(name, steps, self._faces(batch)))
            self._time_fusion()
        return self.results

    def _machine(self) -> dict[str, str]:
        versions = [f"Python {platform.python_version()}"]
        for package in _PACKAGES:
            with suppress(PackageNotFoundError):
                versions.append(f"{package} {version(package)}")
        manifest = self.bundle.manifest
        return {
            "processor": f"{usable_cores()} cores of {processor_name()}, {platform.system()}",
            "versions": ", ".join(versions),
            "bundle": f"{manifest.precision.upper()}, {manifest.size} px, {', '.join(manifest.order)}",
        }

    @contextmanager
    def _optional(self, name: str) -> Iterator[None]:
        """A contender that cannot run is named with its reason, and the rest go on."""
        try:
            yield
        except Exception as error:
            self.results.not_run[name] = first_line(error)

    def _faces(self, batch: int) -> np.ndarray:
        return np.concatenate([np.roll(self.face, shift, axis=2) for shift in range(batch)])

    def _open_backends(self, editors: ExitStack) -> None:
        for label, (backend, options) in variants(self.bundle).items():
            try:
                editor = editors.enter_context(Editor(self.settings.bundle, backend, **options))
            except BackendError as error:
                self.results.not_run[f"CCR {label}"] = reason = str(error.__cause__)
                continue
            self.ours.append(Ours(label, editor))
            self.results.machine[self.ours[-1].name] = editor.description
            if self.settings.photo:
                break
        if not self.ours:
            raise BackendError(f"no backend can run; for the CPU: {reason}")

    def _add_baselines(self) -> None:
        labels = {one.name.removeprefix("CCR "): one for one in self.ours}
        has_gpu = any(one.on_gpu for one in self.ours)
        with self._optional("one graph"), needs_extra("export"):
            from ccr_bench.latency.whole_graph import WholeGraph

            for label, one in labels.items():
                if label.startswith("onnxruntime"):
                    self.baselines.append(WholeGraph(self.bundle, "ONNX Runtime" + " CUDA" * one.on_gpu))
                elif label == "openvino":
                    self.baselines.append(WholeGraph(self.bundle, "OpenVINO"))
        with self._optional("PyTorch"), needs_extra("export"):
            import torch

            from ccr_bench.latency.pytorch import PyTorch, matching_model

            model = matching_model(self.settings.checkpoint, self.bundle.manifest)
            self.baselines.append(PyTorch(model, "eager", on_gpu=False))
            if self.settings.full:
                self.slow_to_prepare.append(PyTorch(model, "compile", on_gpu=False))
            else:
                self.results.not_run["torch.compile on the CPU"] = (
                    "compiling takes about a minute; add --full"
                )
            self.torch_has_gpu = has_gpu and torch.cuda.is_available()
            if self.torch_has_gpu:
                self.baselines += [PyTorch(model, "eager", on_gpu=True), PyTorch(model, "fused", on_gpu=True)]
                if find_spec("triton"):
                    self.slow_to_prepare.append(PyTorch(model, "compile", on_gpu=True))
            elif has_gpu:
                self.results.not_run["PyTorch (GPU)"] = "this PyTorch build has no CUDA"

    def _entrants(self, case: Case) -> list[Contender]:
        """A CPU takes seconds over a large batch, so the default run gives those to the leaders alone."""
        everyone: list[Contender] = [*self.ours, *self.baselines]
        if case.name == HEADLINE_PATH or (self.settings.full and any(one.on_gpu for one in self.ours)):
            everyone += self.slow_to_prepare
        everyone = [one for one in everyone if one.name not in self.results.not_run]
        earlier = [row for row in self.results.paths if row.subject == case.name and not row.on_gpu]
        if self.settings.full or not earlier:
            return everyone
        smallest = [row for row in earlier if row.batch == earlier[0].batch]
        ranked = sorted(smallest, key=lambda row: row.to_host.p50_ms)
        leaders = [row.contender for row in ranked if row.is_ours][:1]
        if case.name == HEADLINE_PATH:
            leaders += [row.contender for row in ranked if not row.is_ours][:1]
        if any(one.on_gpu for one in self.ours):
            leaders = []
        return [one for one in everyone if one.on_gpu or one.name in leaders]

    def _time_path(self, case: Case) -> None:
        batch = len(case.faces)
        self.report(f"{case.name}, batch {batch}")
        expected = self.ours[-1].editor.run(case.faces[:1], case.steps)
        jobs, agreement = {}, {}
        for contender in self._entrants(case):
            with self._optional(contender.name):
                job = contender.prepare(case)
                # Our CPU backends take one face at a time, so two warm them for any batch.
                is_warm = isinstance(contender, Ours) and not contender.on_gpu
                warm_up = contender.prepare(Case(case.name, case.steps, case.faces[:2])) if is_warm else job
                score = psnr(np.asarray(warm_up.to_host())[:1], expected)
                if score < _SAME_PICTURE_DB:
                    raise BackendError(f"its picture differs from the reference backend's ({score:.0f} dB)")
                jobs[contender], agreement[contender.name] = job, min(score, 99.0)
        rows = self._rows(case.name, batch, jobs, seconds=(1.5 if case.name == HEADLINE_PATH else 0.5))
        for row in rows:
            row.agreement_db = agreement[row.contender]
        add_speedups(rows)
        self.results.paths += rows

    def _time_engines(self, batch: int) -> None:
        first = batch == min(self.settings.batches)
        entrants = [one for one in self.ours if one.on_gpu or first]
        by_backend = {one: one.engine_jobs(self._faces(batch)) for one in entrants}
        for engine in self.bundle.manifest.engines if entrants else ():
            jobs: dict[Contender, Job] = {one: engines[engine] for one, engines in by_backend.items()}
            for job in jobs.values():
                job.to_host()  # a CPU backend compiles an engine at its first use
            self.results.engines += self._rows(engine, batch, jobs, seconds=0.1)

    def _rows(self, subject: str, batch: int, jobs: dict[Contender, Job], seconds: float) -> list[Row]:
        full = self.settings.full
        seconds *= 6 if full else 1
        rows = []
        for on_gpu in (True, False):  # apart, or the GPU would fall idle during every CPU run
            group = {one: job for one, job in jobs.items() if one.on_gpu == on_gpu}
            timers = {}
            for one, job in group.items():
                timers[one.name] = wall_clock(job.to_host)
                if job.device_ms:
                    timers[f"{one.name}/device"] = job.device_ms
                if job.on_gpu_arrays:
                    timers[f"{one.name}/arrays"] = wall_clock(job.on_gpu_arrays)
            if on_gpu:
                interleave(timers, 0, 3)  # graphs are captured on a second call
            least_rounds = 20 if on_gpu else 3 if full or batch == 1 else 1
            timings = interleave(timers, seconds, least_rounds, 0 if on_gpu else _SETTLE_S)
            for one in group:
                host, device, arrays = (
                    timings[one.name],
                    *(timings.get(f"{one.name}/{key}") for key in ("device", "arrays")),
                )
                rate = 1e3 * batch / (device or host).p50_ms
                rows.append(
                    Row(subject, batch, one.name, isinstance(one, Ours), on_gpu, host, rate, device, arrays)
                )
        return rows

    def _time_fusion(self) -> None:
        self.results.fusion["CPU, batch 1"] = fusion.on_cpu(self.bundle.manifest, 0.2)
        gpu = next((one.gpu for one in self.ours if one.gpu), None)
        for batch in self.settings.batches:
            if gpu and batch <= gpu.max_batch:
                self.results.fusion[f"GPU, batch {batch}"] = fusion.on_gpu(
                    gpu, batch, 0.2, self.torch_has_gpu
                )

    def _time_startup(self) -> None:
        for label, (backend, options) in variants(self.bundle).items():
            if f"CCR {label}" not in self.results.not_run:
                self.report(f"cold start on {label}")
                with self._optional(f"cold start on {label}"):
                    self.results.startup[f"CCR {label}"] = startup.measure(
                        str(self.settings.bundle), backend, options
                    )

    def _time_photo(self, photo: Path) -> None:
        from ccr_bench.photo import measure_photo

        self.report(f"{photo.name}, by stage")
        self.results.photo_ms = measure_photo(self.ours[0].editor, photo, 15 if self.settings.full else 5)
