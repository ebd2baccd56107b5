"""Building TensorRT engines from ONNX, with one code path for TensorRT 10.4, 11 and TensorRT-RTX."""

import hashlib
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ccr_runtime.errors import BackendError, needs_extra
from ccr_runtime.files import cache_path, store_in_cache
from ccr_runtime.manifest import Engine

if TYPE_CHECKING:
    from ccr_runtime.gpu.device import Device

MAX_BATCH = 32
# (min, best, max) batch. One face has a profile of its own, because its best kernels differ.
PROFILES = ((1, 1, 1), (2, MAX_BATCH, MAX_BATCH))
_LAST_VOLTA_VERSION = (10, 4)
_DATA_CENTRE_ARCHITECTURES = range(90, 120)

_loggers: dict[str, Any] = {}  # TensorRT keeps the first logger that it is given for the whole process


class TensorRt:
    """The installed TensorRT, for one GPU. Only TensorRT-RTX builds without one."""

    def __init__(self, device: "Device | None") -> None:
        self.is_rtx = not find_spec("tensorrt") and bool(find_spec("tensorrt_rtx"))
        is_volta = device is not None and device.architecture < 75
        with needs_extra("v100" if is_volta else "tensorrt"):
            self.api: Any = import_module("tensorrt_rtx" if self.is_rtx else "tensorrt")
        self.name = f"{'TensorRT-RTX' if self.is_rtx else 'TensorRT'} {self.api.__version__}"
        version = tuple(map(int, self.api.__version__.split(".")[:2]))
        if is_volta and (self.is_rtx or version > _LAST_VOLTA_VERSION):
            raise BackendError(f"{self.name} has no code for Volta GPUs; install the 'v100' extra instead")
        if self.is_rtx and device and device.architecture in _DATA_CENTRE_ARCHITECTURES:
            raise BackendError(f"{self.name} does not run on {device.name}; install the 'tensorrt' extra")
        if self.is_rtx:
            self.device_name = "any RTX GPU"  # it compiles kernels when it loads the engine
        elif device is None:
            raise BackendError(
                f"{self.name} builds on the target GPU; run ccr-export --from-onnx --target tensorrt there"
            )
        else:
            self.device_name = f"{device.name} sm_{device.architecture}"
        if self.name not in _loggers:
            _loggers[self.name] = _error_collector(self.api)
        self.logger = _loggers[self.name]

    def check(self, result: Any, action: str) -> Any:
        """TensorRT reports failure with None or False, and logs the cause."""
        cause, self.logger.last_error = self.logger.last_error, ""
        if result is None or result is False:
            remedy = "free GPU memory" if "memory" in cause.lower() else "try another backend"
            raise BackendError(
                f"{self.name} could not {action} ({cause[:200] or 'no reason given'}); {remedy}"
            )
        return result

    def cache_name(self, *parts: str) -> str:
        return (
            "tensorrt/"
            + hashlib.sha256(repr((self.name, self.device_name, PROFILES, parts)).encode()).hexdigest()
        )

    def build(self, name: str, engine: Engine, graph: bytes) -> bytes:
        """A plain, strongly typed engine: its precision is the ONNX graph's own."""
        api = self.api
        builder = api.Builder(self.logger)
        typed = 1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = self.check(builder.create_network(typed), "create a network")
        parser = api.OnnxParser(network, self.logger)
        if not parser.parse(graph):
            self.logger.log(
                api.ILogger.Severity.ERROR, parser.get_error(0).desc() if parser.num_errors else ""
            )
            self.check(None, f"parse {name}")
        config = self.check(builder.create_builder_config(), "create a build configuration")
        config.max_aux_streams = 0  # engines share scratch memory, which one stream keeps in order
        if self.is_rtx:
            config.set_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or graphs cannot capture it
        for batches in PROFILES:
            profile = self.check(builder.create_optimization_profile(), "create a batch profile")
            for port in engine.inputs:
                profile.set_shape(port.name, *((batch, *port.shape) for batch in batches))
            self.check(config.add_optimization_profile(profile) >= 0, "add a batch profile")
        earlier, timings_name = b"", self.cache_name("timings")
        with suppress(OSError):
            earlier = cache_path(timings_name).read_bytes()
        timings = config.create_timing_cache(earlier)
        if timings is None or not config.set_timing_cache(timings, False):  # it was made by another driver
            timings = self.check(config.create_timing_cache(b""), "create a timing cache")
            self.check(config.set_timing_cache(timings, False), "use a timing cache")
        built = self.check(builder.build_serialized_network(network, config), f"build {name}")
        store_in_cache(timings_name, bytes(self.check(timings.serialize(), "save the timing cache")))
        return bytes(built)


def _error_collector(api: Any) -> Any:
    class ErrorCollector(api.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            api.ILogger.__init__(self)
            self.last_error = ""

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(api.ILogger.Severity.ERROR):
                self.last_error = " ".join(message.split("Error Code", 1)[-1].split()[:30])

    return ErrorCollector()
