"""What is timed, who takes part, and how their runs are interleaved."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ccr_runtime import Editor, Forward, Reverse
from ccr_runtime.steps import Step

HEADLINE_PATH = "3 edits"
_MOST_ROUNDS = 1000


@dataclass(frozen=True)
class Case:
    name: str
    steps: tuple[Step, ...]  # forward steps hold ready styles, for every contender alike
    faces: np.ndarray


@dataclass(frozen=True)
class Job:
    to_host: Callable[[], object]  # host arrays in, host arrays out
    device_ms: Callable[[], float] | None = None  # by CUDA events, with inputs on the device
    on_gpu_arrays: Callable[[], object] | None = None


class Contender(Protocol):
    name: str
    on_gpu: bool

    def prepare(self, case: Case) -> Job: ...


@dataclass(frozen=True)
class Summary:
    """Nearest-rank percentiles: with under 100 runs, p99 is the slowest run."""

    runs: int
    p50_ms: float
    p90_ms: float
    p99_ms: float


def paths(editor: Editor) -> dict[str, tuple[Step, ...]]:
    names = list(editor.domains)
    domains = [names[index % len(names)] for index in range(3)]
    forward = tuple(
        Forward(name, style=editor.sample_style(name, editor.domains[name][-1])) for name in domains
    )
    backward = tuple(Reverse(name) for name in reversed(domains))
    return {"1 edit": forward[:1], HEADLINE_PATH: forward, "3 edits reversed": forward + backward}


def wall_clock(work: Callable[[], object]) -> Callable[[], float]:
    def elapsed_ms() -> float:
        started = time.perf_counter()
        work()
        return 1e3 * (time.perf_counter() - started)

    return elapsed_ms


def interleave(
    timers: Mapping[str, Callable[[], float]], seconds: float, least_rounds: int, settle_s: float = 0.0
) -> dict[str, Summary]:
    """Run each in turn, round after round, so that a busy machine slows them all alike.

    `settle_s` lets one library's spinning threads stop before the next library starts.
    """
    samples: dict[str, list[float]] = {name: [] for name in timers}
    deadline = time.perf_counter() + seconds
    for finished in range(_MOST_ROUNDS):
        if finished >= least_rounds and time.perf_counter() >= deadline:
            break
        for name, timer in timers.items():
            if settle_s:
                time.sleep(settle_s)
            samples[name].append(timer())
    return {name: summarise(values) for name, values in samples.items()}


def summarise(samples_ms: list[float]) -> Summary:
    p90, p99 = np.percentile(samples_ms, (90, 99), method="inverted_cdf")
    return Summary(len(samples_ms), float(np.median(samples_ms)), float(p90), float(p99))
