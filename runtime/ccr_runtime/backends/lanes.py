"""Sharing the cores: all of them on one face, or a batch's faces side by side in lanes."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np

from ccr_runtime.backends.base import Options, chunks
from ccr_runtime.backends.cpu_graphs import CHANNELS_LAST, Graph, StoredGraph
from ccr_runtime.backends.host import HostBackend, usable_cores
from ccr_runtime.errors import BackendError, first_line
from ccr_runtime.manifest import ENCODER, GENERATOR, translator

MAX_LANES = 8  # each holds its own compiled engines and activations

T = TypeVar("T")


class Session(Protocol):
    """One engine. Calls are thread-safe, take dense arrays and return arrays that the caller owns."""

    inputs: list[str]
    outputs: list[str]

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]: ...


Program = Callable[[dict[str, np.ndarray]], Session]
"""A compiled graph, which makes a session for each set of weights."""


@dataclass
class _Lane:
    """Engines compiled for a number of threads."""

    threads: int
    programs: dict[bytes, Program] = field(default_factory=dict)  # the domains' translators share one
    sessions: dict[str, Session] = field(default_factory=dict)
    locks: dict[bytes, threading.Lock] = field(default_factory=dict)


class LaneBackend(HostBackend):
    """Compiles each engine at its first use, so that a start pays only for the domains that it edits."""

    def __init__(self, graphs: dict[str, StoredGraph], options: Options) -> None:
        self._stored = dict(graphs)
        self._first_translator = next(name for name in graphs if name.endswith(translator("")))
        self._graphs: dict[str, Graph] = {}
        self._unpacking = threading.Lock()
        threads = options.threads or usable_cores()
        threads_per_lane = -(-threads // MAX_LANES)
        self._lanes = threads // threads_per_lane
        self._whole = _Lane(threads)  # for the app's own threads
        self._local = threading.local()
        # Its threads start with the first batch, and end when the backend is dropped.
        self._pool = ThreadPoolExecutor(self._lanes, "ccr-lane", _open_lane, (self._local, threads_per_lane))

    @abstractmethod
    def compile(self, onnx: bytes, threads: int) -> Program: ...

    def infer(self, engine: str, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        session = self._session(engine)
        dense = (
            np.ascontiguousarray(x.transpose(0, 2, 3, 1) if name.endswith(CHANNELS_LAST) else x, np.float32)
            for name, x in zip(session.inputs, inputs, strict=True)
        )
        # Views: between engines, a latent stays in the order in which they read and write it.
        return [
            y.transpose(0, 3, 1, 2) if name.endswith(CHANNELS_LAST) else y
            for name, y in zip(session.outputs, session(*dense), strict=True)
        ]

    def for_each_face(self, work: Callable[[slice], T], count: int) -> list[T]:
        rows = chunks(count, 1)
        in_lanes = count - count % self._lanes if self._has_lanes() else 0
        return [*self._pool.map(work, rows[:in_lanes]), *map(work, rows[in_lanes:])]

    def _has_lanes(self) -> bool:
        # Once the main thread has ended, pools take no more work, though the app's other threads go on.
        return self._lanes > 1 and threading.main_thread().is_alive()

    def _session(self, engine: str) -> Session:
        lane: _Lane = getattr(self._local, "lane", self._whole)
        if engine not in lane.sessions:
            if engine == ENCODER and lane is self._whole and self._has_lanes():
                self._pool.submit(self._load, lane, self._first_translator, GENERATOR)  # on an idle core
            self._load(lane, engine)
        return lane.sessions[engine]

    def _load(self, lane: _Lane, *engines: str) -> None:
        for engine in engines:
            with self._unpacking:
                if engine not in self._graphs:
                    self._graphs[engine] = self._stored[engine].unpack()
                    del self._stored[engine]
            graph = self._graphs[engine]
            with lane.locks.setdefault(graph.onnx, threading.Lock()):
                if graph.onnx not in lane.programs:
                    try:
                        lane.programs[graph.onnx] = self.compile(graph.onnx, lane.threads)
                    except Exception as error:  # the vendor libraries' errors share no narrower base
                        raise BackendError(f"{engine} cannot be compiled: {first_line(error)}") from error
                if engine not in lane.sessions:
                    lane.sessions[engine] = lane.programs[graph.onnx](graph.weights)


def _open_lane(local: threading.local, threads: int) -> None:
    local.lane = _Lane(threads)
