"""GPU backends whose engines a library runs, with our kernels before, between and after them."""

from abc import abstractmethod
from typing import Any

from ccr_runtime.backends.base import Options
from ccr_runtime.bundle import Bundle
from ccr_runtime.gpu.pipeline import GpuBackend


class LibraryBackend(GpuBackend):
    def __init__(self, bundle: Bundle, options: Options) -> None:
        self._bindings: dict[tuple[str, int], Any] = {}
        self.engines: dict[str, Any] = {}
        super().__init__(bundle, options)

    @abstractmethod
    def bind(self, engine: str, batch: int) -> Any:
        """Tie an engine to its buffers, for one batch size."""

    @abstractmethod
    def execute(self, engine: str, binding: Any) -> None:
        """Queue a bound engine on the device's stream."""

    def unload_engines(self) -> None:
        self._bindings.clear()
        self.engines.clear()

    def enqueue(self, engine: str, batch: int, buffers: dict[str, int], first: bool) -> None:
        ports = self.bundle.manifest.engines[engine]
        is_translator = "strength" in buffers
        if ports.inputs[0].name == "picture":
            self.glue.enqueue("to_picture", batch, buffers)
        if is_translator:
            self.device.copy(
                self.buffers["style"], buffers["style"], 4 * batch * self.bundle.manifest.style_dim
            )
        # Batches are padded to a power of two, so that few bindings exist and none changes under a graph.
        key = engine, min(1 << (batch - 1).bit_length(), self.max_batch)
        if key not in self._bindings:
            self._bindings[key] = self.bind(*key)
        self.execute(engine, self._bindings[key])
        if is_translator:
            self.glue.enqueue("fuse", batch, buffers)
        if ports.outputs[0].name == "picture":
            self.glue.enqueue("to_faces", batch, buffers)
