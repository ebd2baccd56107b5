"""ONNX Runtime on CUDA, bound to our buffers and our stream. It never falls back to the CPU."""

from typing import Any

import numpy as np

from ccr_runtime.errors import BackendError, first_line
from ccr_runtime.gpu.library import LibraryBackend

PROVIDER = "CUDAExecutionProvider"


def cuda_session(graph: bytes, ordinal: int, stream: int | None = None) -> Any:
    from ccr_runtime.backends.ort_cpu import onnxruntime, session_options

    if PROVIDER not in onnxruntime.get_available_providers():
        raise BackendError(
            "this onnxruntime has no CUDA provider; uninstall it, then install the 'gpu' or 'v100' extra"
        )
    options = session_options(threads=1)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    settings = {"device_id": str(ordinal), "arena_extend_strategy": "kSameAsRequested"}
    if stream is not None:
        settings["user_compute_stream"] = str(stream)
    remedy = "check that its CUDA and cuDNN libraries are installed and support this GPU"
    try:
        session = onnxruntime.InferenceSession(
            graph, options, providers=[(PROVIDER, settings)], enable_fallback=0
        )
    except Exception as error:  # its errors share no narrower base
        raise BackendError(f"ONNX Runtime could not start on CUDA ({first_line(error)}); {remedy}") from error
    if session.get_providers()[0] != PROVIDER:
        raise BackendError(f"ONNX Runtime chose the CPU instead of CUDA; {remedy}")
    return session


class OrtCudaBackend(LibraryBackend):
    uses_graphs = False  # it allocates while it runs, which a capture forbids

    def load_engines(self) -> str:
        from ccr_runtime.backends.ort_cpu import onnxruntime

        if PROVIDER in onnxruntime.get_available_providers():
            onnxruntime.preload_dlls()  # finds the CUDA and cuDNN that pip installed
        for name in self.bundle.manifest.engines:
            self.engines[name] = cuda_session(self.bundle.onnx(name), self.device.ordinal, self.device.stream)
        self._run_options = onnxruntime.RunOptions()
        # Everything is on our stream, and we wait for it once, at the end of the path.
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        return f"ONNX Runtime {onnxruntime.__version__}"

    def bind(self, engine: str, batch: int) -> Any:
        binding, ports = self.engines[engine].io_binding(), self.bundle.manifest.engines[engine]
        for bind, side in ((binding.bind_input, ports.inputs), (binding.bind_output, ports.outputs)):
            for port in side:
                element = np.dtype(port.dtype).type
                bind(
                    port.name,
                    "cuda",
                    self.device.ordinal,
                    element,
                    [batch, *port.shape],
                    self.buffers[port.name],
                )
        return binding

    def execute(self, engine: str, binding: Any) -> None:
        try:
            self.engines[engine].run_with_iobinding(binding, self._run_options)
        except Exception as error:
            cause = first_line(error)
            remedy = (
                "free GPU memory or pass a smaller max_batch"
                if "alloc" in cause.lower()
                else "try another backend"
            )
            raise BackendError(f"ONNX Runtime could not run {engine} ({cause}); {remedy}") from error
