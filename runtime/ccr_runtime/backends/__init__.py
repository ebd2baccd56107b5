"""Choosing a backend. Each is imported only when it is tried."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.metadata import distributions
from typing import Any

from ccr_runtime.backends.base import Backend, Options
from ccr_runtime.bundle import Bundle
from ccr_runtime.errors import BackendError, CCRError, first_line, needs_extra
from ccr_runtime.names import find_name
from ccr_runtime.probe import check_once

# name: (extra, module, class), fastest first
_BACKENDS = {
    "cuda": ("cuda", "ccr_runtime.backends.cuda", "CudaBackend"),
    "tensorrt": ("tensorrt", "ccr_runtime.backends.tensorrt", "TensorRtBackend"),
    "onnxruntime-cuda": ("gpu", "ccr_runtime.backends.ort_cuda", "OrtCudaBackend"),
    "openvino": ("openvino", "ccr_runtime.backends.openvino", "OpenVinoBackend"),
    "onnxruntime-cpu": ("cpu", "ccr_runtime.backends.ort_cpu", "OrtCpuBackend"),
}
BACKENDS = tuple(_BACKENDS)
ONNXRUNTIME = "onnxruntime"


def _resolve(name: str) -> str:
    """Plain `onnxruntime` is the installed package's own device: CUDA for onnxruntime-gpu, else the CPU."""
    if name != ONNXRUNTIME:
        return name
    return "onnxruntime-cuda" if any(distributions(name="onnxruntime-gpu")) else "onnxruntime-cpu"


def _short_name(name: str) -> str:
    return ONNXRUNTIME if name.startswith(ONNXRUNTIME) and name == _resolve(ONNXRUNTIME) else name


def variants(bundle: Bundle) -> dict[str, tuple[str, dict[str, Any]]]:
    """Each distinct way to run the bundle: a label -> a backend and its options."""
    found: dict[str, tuple[str, dict[str, Any]]] = {}
    for name in BACKENDS:
        if name == "openvino" and any(build.target == "int8" for build in bundle.manifest.builds):
            found["openvino-int8"] = (name, {})
        found[_short_name(name)] = (name, {"int8": False})
    return found


@contextmanager
def _vendor_errors() -> Iterator[None]:
    try:
        yield
    except (CCRError, MemoryError):
        raise
    except Exception as error:  # the vendor libraries' errors share no narrower base
        raise BackendError(first_line(error)) from error


def create_backend(name: str, bundle: Bundle, options: Options) -> Backend:
    """The named backend, not yet checked."""
    extra, module, attribute = _BACKENDS[_resolve(name)]
    with _vendor_errors(), needs_extra(extra):
        backend: Backend = getattr(import_module(module), attribute)(bundle, options)
    return backend


def open_backend(name: str, bundle: Bundle, options: Options) -> Backend:
    """The named backend, checked against the bundle's probe."""
    backend = create_backend(name, bundle, options)
    with _vendor_errors(), ExitStack() as on_failure:
        on_failure.callback(backend.close)
        check_once(backend, bundle)
        on_failure.pop_all()
    return backend


def choose_backend(wanted: str, bundle: Bundle, options: Options) -> tuple[str, Backend, dict[str, str]]:
    """The backend's name, the backend, and why `auto` passed over faster ones."""
    wanted = find_name(wanted, ("auto", ONNXRUNTIME, *BACKENDS), "backend")
    skipped: dict[str, str] = {}
    for name in BACKENDS if wanted == "auto" else (wanted,):
        try:
            return _short_name(name), open_backend(name, bundle, options), skipped
        except BackendError as error:
            if wanted != "auto":
                raise BackendError(f"the {name} backend cannot run: {error}") from error
            skipped[name] = str(error)
    raise BackendError(f"no backend can run; for the CPU: {skipped['onnxruntime-cpu']}")
