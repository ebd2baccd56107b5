"""The fused attention-affine step against the paper's formula, one operation at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ccr_bench.latency.timing import Summary, interleave, wall_clock
from ccr_runtime.fusion import fuse
from ccr_runtime.gpu.pipeline import GpuBackend
from ccr_runtime.manifest import Manifest, translator

_CHAIN = 20  # steps per graph: one alone is shorter than the events that time it


def _unfused(sigmoid: Callable[[Any], Any], latent: Any, attention: Any, scale: Any, shift: Any) -> Any:
    keep = sigmoid(attention)
    edited = keep * latent + (1 - keep) * ((1 + scale) * latent + shift)
    return latent + 0.8 * (edited - latent)


def _operands(manifest: Manifest, batch: int) -> list[np.ndarray]:
    ports = manifest.engines[translator(manifest.order[0])]
    rng = np.random.default_rng(0)
    return [
        rng.standard_normal((batch, *port.shape), np.float32) for port in (ports.inputs[0], *ports.outputs)
    ]


def on_cpu(manifest: Manifest, seconds: float) -> dict[str, Summary]:
    latent, attention, scale, shift = operands = _operands(manifest, 1)
    timers = {
        "fused (NumPy twin)": wall_clock(partial(fuse, latent, attention, scale, shift, 0.8)),
        "unfused (NumPy)": wall_clock(partial(_unfused, lambda logits: 1 / (1 + np.exp(-logits)), *operands)),
    }
    return interleave(timers, seconds, 5)


def on_gpu(backend: GpuBackend, batch: int, seconds: float, with_torch: bool) -> dict[str, Summary]:
    device, manifest = backend.device, backend.bundle.manifest
    buffers = backend.buffers | {"strength": backend.buffers["steps"]}

    def chain() -> None:
        for _ in range(_CHAIN):
            backend.glue.enqueue("fuse", batch, buffers)

    graph = backend.exclusively(partial(device.capture, chain))
    replay_ms = partial(device.time_ms, partial(device.replay, graph))
    timers = {"fused (our kernel)": lambda: backend.exclusively(replay_ms) / _CHAIN}
    if with_torch:
        import torch

        from ccr_bench.latency.pytorch import captured, device_ms

        dtype = torch.float16 if manifest.precision == "fp16" else torch.float32
        operands = [torch.from_numpy(values).to("cuda", dtype) for values in _operands(manifest, batch)]
        unfused = captured(lambda: [_unfused(torch.sigmoid, *operands) for _ in range(_CHAIN)][-1])
        timers["unfused (PyTorch)"] = lambda: device_ms(unfused) / _CHAIN
    try:
        return interleave(timers, seconds, 5)
    finally:
        backend.exclusively(partial(device.discard, graph))
