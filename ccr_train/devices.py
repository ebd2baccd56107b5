"""Where training runs: the device, its precision, and the other processes that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed, nn

from ccr_runtime.errors import UsageError

_Module = TypeVar("_Module", bound=nn.Module)
_PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Machine:
    device: torch.device
    dtype: torch.dtype
    rank: int = 0
    processes: int = 1

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    def enter_thread(self) -> None:
        """A new thread starts on GPU 0, whichever one its process uses."""
        if self.is_gpu:
            torch.cuda.set_device(self.device)

    def autocast(self) -> torch.autocast:
        # Cached casts of the weights would go stale inside a captured graph.
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled, cache_enabled=False)

    def grad_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, 2.0**10, enabled=self.dtype == torch.float16)

    def average(self, values: Tensor) -> Tensor:
        """In place, over all processes."""
        if self.processes > 1:
            distributed.all_reduce(values)
            values /= self.processes
        return values


def choose_machine(device: str = "auto", precision: str = "auto") -> Machine:
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda: this PyTorch finds no GPU")
    if device == "cpu" or not torch.cuda.is_available():
        return Machine(torch.device("cpu"), _PRECISIONS.get(precision, torch.float32))
    index = int(os.environ.get("LOCAL_RANK", 0))
    torch.cuda.set_device(index)
    torch.backends.cudnn.benchmark = True
    native = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return Machine(torch.device("cuda", index), _PRECISIONS.get(precision, native))


@contextmanager
def joined(machine: Machine) -> Iterator[Machine]:
    """`machine` as one of torchrun's processes, if that started it."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield machine
        return
    distributed.init_process_group("nccl" if machine.is_gpu else "gloo")
    try:
        yield Machine(machine.device, machine.dtype, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def channels_last(module: _Module) -> _Module:
    """The layout in which both oneDNN and cuDNN convolve without reordering."""
    module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return module
