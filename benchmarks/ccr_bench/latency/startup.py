"""Cold start, the first call after an idle second, and peak memory: measured in a process of their own."""

import json
import subprocess
import sys
import time
from typing import Any

IDLE_CALLS = 2


def measure(bundle: str, backend: str, options: dict[str, Any]) -> dict[str, float]:
    from ccr_runtime import BackendError

    request = json.dumps([bundle, backend, options, time.time()])
    child = subprocess.run([sys.executable, "-m", __name__, request], capture_output=True, text=True)
    if child.returncode:
        raise BackendError(child.stderr.strip().rpartition("\n")[2])
    return dict(json.loads(child.stdout.splitlines()[-1]))


def peak_memory_mb() -> float:
    if sys.platform == "linux":  # getrusage would report the parent's peak, inherited through fork
        with open("/proc/self/status") as status:  # noqa: PTH123 - pathlib is part of the import being timed
            return next(int(row.split()[1]) for row in status if row.startswith("VmHWM")) * 1024 / 1e6
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return 0.0


def _child(bundle: str, backend: str, options: dict[str, Any], spawned: float) -> dict[str, float]:
    started = time.time()
    from ccr_runtime import Editor, Forward

    imported = time.time()
    with Editor(bundle, backend, **options) as editor:
        loaded = time.time()
        face = editor.bundle.read_arrays(editor.bundle.manifest.probe)["face"]
        steps = [Forward(name, attributes[-1]) for name, attributes in editor.domains.items()][:3]
        editor.run(face, steps)
        edited = time.time()
        editor.run(face, steps)
        after_idle = []
        for _ in range(IDLE_CALLS):
            time.sleep(1)
            woken = time.perf_counter()
            editor.run(face, steps)
            after_idle.append(time.perf_counter() - woken)
        device = getattr(editor.engines, "device", None)
        return {
            "import_ms": 1e3 * (imported - started),
            "load_ms": 1e3 * (loaded - imported),
            "start_to_first_edit_ms": 1e3 * (edited - spawned),
            "after_idle_ms": 1e3 * sum(after_idle) / IDLE_CALLS,
            "peak_host_mb": peak_memory_mb(),
            "our_gpu_buffers_mb": device.allocated_bytes / 1e6 if device else 0.0,
        }


if __name__ == "__main__":
    print(json.dumps(_child(*json.loads(sys.argv[1]))))
