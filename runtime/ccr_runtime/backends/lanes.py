"""Sharing the cores: all of them on one face, or a batch's faces side by side in lanes."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

import numpy as np

from ccr_runtime.backends.base import Options, chunks
from ccr_runtime.backends.cpu_graphs import CHANNELS_LAST, Graph, StoredGraph
from ccr_runtime.backends.host import HostBackend, usable_cores
from ccr_runtime.errors import BackendError, first_line

MAX_LANES = 8  # each holds its own compiled engines and activations

T = TypeVar("T")


class Session(Protocol):
    """A compiled graph. Calls are thread-safe, take dense arrays and return arrays that the caller owns."""

    inputs: list[str]
    outputs: list[str]

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]: ...


class _Lane(threading.local):
    sessions: dict[str, Session] | None = None  # None on the app's own threads


class LaneBackend(HostBackend):
    """Compiles each engine at its first use, so that a start pays only for the domains that it edits."""

    def __init__(self, graphs: dict[str, StoredGraph], options: Options) -> None:
        self._stored = graphs
        self._graphs: dict[str, Graph] = {}
        self._sessions: dict[str, Session] = {}
        self._loading = threading.RLock()
        self._threads = options.threads or usable_cores()
        self._lane_threads = -(-self._threads // MAX_LANES)
        self._lanes = self._threads // self._lane_threads
        self._lane = _Lane()
        # Its threads start with the first batch, and end when the backend is dropped.
        self._pool = ThreadPoolExecutor(self._lanes, "ccr-lane", _open_lane, (self._lane,))

    @abstractmethod
    def compile(self, graph: Graph, threads: int) -> Session: ...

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
        in_lanes = count - count % self._lanes if self._lanes > 1 else 0
        return [*self._pool.map(work, rows[:in_lanes]), *map(work, rows[in_lanes:])]

    def _session(self, engine: str) -> Session:
        lane = self._lane.sessions
        if lane is not None:
            if engine not in lane:
                lane[engine] = self._load(engine, self._lane_threads)
            return lane[engine]
        if engine not in self._sessions:
            with self._loading:
                if engine not in self._sessions:
                    self._sessions[engine] = self._load(engine, self._threads)
        return self._sessions[engine]

    def _load(self, engine: str, threads: int) -> Session:
        with self._loading:
            if engine not in self._graphs:
                self._graphs[engine] = self._stored[engine].unpack()
        try:
            return self.compile(self._graphs[engine], threads)
        except MemoryError:
            raise
        except Exception as error:  # the vendor libraries' errors share no narrower base
            raise BackendError(f"{engine} cannot be compiled: {first_line(error)}") from error


def _open_lane(lane: _Lane) -> None:
    lane.sessions = {}
