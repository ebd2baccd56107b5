"""What a run leaves on disk: checkpoints, the state to resume from, curves and sample sheets."""

import io
import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch.utils.tensorboard import SummaryWriter

from ccr_runtime.errors import BundleError, CCRError, UsageError
from ccr_runtime.files import PARTIAL_PREFIX, write_atomically
from ccr_train.checkpoint import Checkpoint, save_checkpoint
from ccr_train.data.pictures import Pixels
from ccr_train.sheets import save_sheet

LAST, BEST, STATE = "last.safetensors", "best.safetensors", "state.pt"
_LOG, _LOCK = "log.jsonl", ".lock"


def read_state(folder: Path, identity: Mapping[str, Any]) -> dict[str, Any] | None:
    """The state of the run in `folder`, which must be the one that `identity` describes."""
    path = folder / STATE
    if not path.exists():
        # A run writes its state before its first checkpoint, so these would be somebody else's.
        if (folder / LAST).exists() or (folder / BEST).exists():
            raise UsageError(f"{folder} holds checkpoints but no run to resume; choose another --out")
        return None
    try:
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        differences = [name for name, value in identity.items() if state["identity"].get(name) != value]
    except (EOFError, LookupError, OSError, pickle.UnpicklingError, RuntimeError, TypeError) as error:
        raise BundleError(f"{path} is damaged; start a new run with --from {folder / LAST}") from error
    if differences:
        raise UsageError(
            f"{folder} holds a run that differs in its {', '.join(differences)}; "
            "repeat that run's command to resume it, or choose another --out"
        )
    return state


class RunFolder:
    """Only the first process writes; the others get a folder that ignores them."""

    def __init__(self, path: Path, writes: bool) -> None:
        self.path, self._writes = path, writes
        self._lock = FileLock(path / _LOCK)
        self._curves: SummaryWriter | None = None

    def open(self, step: int) -> None:
        """Take the folder, and forget what a killed run logged after its last saved step."""
        if not self._writes:
            return
        (self.path / "samples").mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except Timeout as error:
            raise CCRError(f"another run is writing to {self.path}") from error
        for partial in self.path.glob(f"{PARTIAL_PREFIX}*"):
            partial.unlink()
        if (log := self.path / _LOG).exists():
            lines = [line for line in log.read_text().splitlines(keepends=True) if line.endswith("}\n")]
            write_atomically(
                log, "".join(line for line in lines if json.loads(line)["step"] <= step).encode()
            )
        self._curves = SummaryWriter(self.path / "tensorboard", purge_step=step + 1)

    def close(self) -> None:
        if self._curves:
            self._curves.close()
            self._lock.release()

    def log(self, kind: str, step: int, phase: str, figures: Mapping[str, float]) -> None:
        if self._curves:
            with (self.path / _LOG).open("a") as file:
                file.write(json.dumps({"kind": kind, "step": step, "phase": phase, **figures}) + "\n")
            for name, value in figures.items():
                self._curves.add_scalar(f"{kind}/{name}", value, step)

    def save_samples(self, step: int, columns: Mapping[str, Pixels]) -> None:
        if self._writes:
            save_sheet(columns, self.path / "samples" / f"{step:07d}.jpg")

    def save_checkpoint(self, name: str, checkpoint: Checkpoint) -> None:
        if self._writes:
            save_checkpoint(checkpoint, self.path / name)

    def save_state(self, state: Mapping[str, Any]) -> None:
        if self._writes:
            content = io.BytesIO()  # torch reports a full disk as an obscure RuntimeError of its own
            torch.save(dict(state), content)
            write_atomically(self.path / STATE, content.getvalue())
