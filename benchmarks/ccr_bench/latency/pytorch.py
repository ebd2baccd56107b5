"""The PyTorch baselines, on the checkpoint that the bundle came from."""

import copy
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from ccr_bench.latency.timing import Case, Job
from ccr_export.export import shared_weights
from ccr_runtime import BundleError, Forward
from ccr_runtime.manifest import Manifest
from ccr_train.checkpoint import EMBEDDED, fingerprint, load_checkpoint
from ccr_train.model import FaceEditor, to_faces, to_tensor

Mode = Literal["eager", "compile", "fused"]
_NAMES = {"eager": "PyTorch eager", "compile": "torch.compile", "fused": "cuDNN fused, in a graph"}


def matching_model(path: Path | None, manifest: Manifest) -> FaceEditor:
    checkpoint = load_checkpoint(path or EMBEDDED)
    model = checkpoint.model
    if shared_weights(checkpoint).sha256 != manifest.weights.sha256 or any(
        name not in model.domains
        or fingerprint(model.domain(name).state_dict()) != manifest.domains[name].weights.sha256
        for name in manifest.order[:3]
    ):
        raise BundleError("the bundle has other weights than the checkpoint; name its own with --checkpoint")
    return model.requires_grad_(False)


class _Path(nn.Module):
    def __init__(self, model: FaceEditor, case: Case, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype
        self.names = [step.domain for step in case.steps]
        for index, step in enumerate(case.steps):
            ready = torch.tensor(step.style.values) if isinstance(step, Forward) and step.style else None
            self.register_buffer(f"style{index}", ready)

    def forward(self, faces: Tensor) -> Tensor:
        picture = to_tensor(faces).to(self.dtype)  # channels-last, as its N,H,W,3 source is
        latent = self.model.encoder(picture)
        for index, name in enumerate(self.names):
            domain, style = self.model.domain(name), getattr(self, f"style{index}")
            latent = domain(latent, (domain.extractor(picture) if style is None else style).to(self.dtype))
        return to_faces(self.model.generator(latent)).contiguous()


class PyTorch:
    """Channels-last everywhere. On a GPU it is FP16, and all but eager replay one CUDA graph."""

    def __init__(self, model: FaceEditor, mode: Mode, on_gpu: bool) -> None:
        self.name = _NAMES[mode] + (" (GPU)" if on_gpu else "")
        self.on_gpu, self._mode = on_gpu, mode
        self._dtype = torch.float16 if on_gpu else torch.float32
        self._model = copy.deepcopy(model).to(dtype=self._dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def prepare(self, case: Case) -> Job:
        device = "cuda" if self.on_gpu else "cpu"
        module = _Path(self._model, case, self._dtype).to(device).eval()
        source = torch.from_numpy(case.faces)
        faces = source.to(device)
        torch.backends.cudnn.benchmark = True
        path: Callable[[Tensor], Tensor] = module
        if self._mode == "compile":
            torch.compiler.reset()  # or it stops specialising after a few shapes
            # Freezing lets Inductor pack the weights and fuse each convolution with what follows it.
            path = torch.compile(module, dynamic=False, fullgraph=True, options={"freezing": True})
        elif self._mode == "fused":
            with warnings.catch_warnings(action="ignore"):
                path = torch.jit.optimize_for_inference(torch.jit.trace(module, faces))

        @torch.no_grad()
        def call() -> Tensor:
            return path(faces)

        if not self.on_gpu:
            return Job(lambda: call().numpy())
        queue = call if self._mode == "eager" else captured(call)
        pinned_in, pinned_out = source.pin_memory(), source.pin_memory()

        def to_host() -> np.ndarray:
            faces.copy_(pinned_in.copy_(source), non_blocking=True)
            return pinned_out.copy_(queue()).numpy().copy()

        return Job(to_host, lambda: device_ms(queue))


def captured(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            call()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay() -> Tensor:
        graph.replay()
        return result

    replay.__dict__["keeps_alive"] = call  # the graph reads the tensors that `call` holds
    return replay


def device_ms(queue: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    queue()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))
