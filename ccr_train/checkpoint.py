"""A checkpoint is one safetensors file whose metadata says how to build the model that it fills."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from ccr_runtime.errors import BundleError, first_line
from ccr_runtime.files import write_atomically
from ccr_train import hisd, network
from ccr_train.model import FaceEditor, Provenance

FORMAT_VERSION = 1
EMBEDDED = Path(__file__).parent / "weights" / "celeba-hq.safetensors"

_ARCHITECTURES: dict[str, Callable[[dict[str, Any]], FaceEditor]] = {
    "ccr": lambda config: network.build(network.NetworkConfig(**config)),
    "hisd": lambda config: hisd.build(hisd.HisdConfig(**config)),
}


@dataclass(frozen=True)
class Checkpoint:
    model: FaceEditor
    provenance: Provenance


def save_checkpoint(checkpoint: Checkpoint, path: Path, dtype: torch.dtype = torch.float32) -> None:
    model = checkpoint.model
    tensors = {
        name: tensor.detach().to("cpu", dtype, copy=True).contiguous()
        for name, tensor in model.state_dict().items()
    }
    description = {
        "version": FORMAT_VERSION,
        "config": vars(model.config),
        "provenance": asdict(checkpoint.provenance),
        "sha256": fingerprint(tensors),
    }
    write_atomically(path, save(tensors, {"ccr": json.dumps(description)}))


def load_checkpoint(path: Path = EMBEDDED) -> Checkpoint:
    """The model in FP32, on the CPU, in evaluation mode."""
    if not path.is_file():
        raise BundleError(f"no checkpoint at {path}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {
                name: file.get_tensor(name).to(torch.float32, copy=True) for name in file.offset_keys()
            }
    except SafetensorError as error:
        raise BundleError(
            f"{path} is cut or is not a safetensors file; for a HiSD .pt file, use ccr-train import-hisd"
        ) from error
    if "ccr" not in metadata:
        raise BundleError(f"{path} is a safetensors file, but not a CCR checkpoint")
    try:
        description = json.loads(metadata["ccr"])
        if description["version"] != FORMAT_VERSION:
            raise BundleError(f"{path} has format version {description['version']!r}; upgrade CCR to open it")
        if description["sha256"] != fingerprint(tensors):
            raise ValueError("its tensors do not match their SHA-256")
        with torch.device("meta"):  # a damaged size must not allocate before it is compared with the tensors
            model = _ARCHITECTURES[description["config"]["architecture"]](description["config"])
        model.load_state_dict(tensors, assign=True)
        provenance = Provenance(**description["provenance"])
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise BundleError(f"the checkpoint {path} is damaged: {first_line(error)}") from error
    return Checkpoint(model.eval(), provenance)


def fingerprint(tensors: dict[str, torch.Tensor]) -> str:
    """A hash of names and values, the same whether they were stored in FP16 or widened since."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().float().contiguous().numpy().data)
    return digest.hexdigest()
