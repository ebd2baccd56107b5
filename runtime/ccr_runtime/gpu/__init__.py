"""What the GPU backends share: the device, kernel plans and the pipeline that chains engines."""

import ctypes
import sys
from typing import TYPE_CHECKING

from ccr_runtime.errors import BackendError, needs_extra

if TYPE_CHECKING:
    from ccr_runtime.gpu.device import Device


def open_device(ordinal: int) -> "Device":
    # Asked directly, so that `auto` on a CPU machine does not wait for the bindings to import.
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise BackendError(
            "no NVIDIA driver was found; install one (in Docker, add --gpus all) or use a CPU backend"
        ) from error
    with needs_extra("cuda"):
        from ccr_runtime.gpu.device import Device
    return Device(ordinal)
