"""Helpers for the tests."""

import contextlib
import io
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference data in ../shared is absent")

DOMAINS = {"hair": ["black", "blond", "brown"], "bangs": ["without", "with"], "glasses": ["without", "with"]}


def command(name, *arguments):
    """Run a ccr-* command in this process, and return its `code`, `out` and `err`."""
    (entry,) = entry_points(group="console_scripts", name=name)
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        entry.load()()
    return SimpleNamespace(code=ended.value.code or 0, out=out.getvalue(), err=err.getvalue())


def export_bundle(folder, *options):
    result = command("ccr-export", "--out", folder, *options)
    assert result.code == 0, result.err
    return folder


def tiny_model(domains=DOMAINS, seed=0, **sizes):
    import torch

    from ccr_train.network import NetworkConfig, build

    torch.manual_seed(seed)
    sizes = {"size": 64, "width": 8, "translator_width": 32, "mapper_width": 32, "style_dim": 16} | sizes
    model = build(NetworkConfig(domains, **sizes)).eval()
    # Torch's default weights shrink the signal until a wrong layer no longer shows in the picture.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("position"):
                parameter.normal_(std=0.2)
            elif "affine" in name:  # or a long path grows without bound
                parameter.mul_(0.4)
            elif name.endswith("weight") and "translator" not in name:
                parameter.mul_(1.35)
    return model


def tiny_checkpoint(path, model=None):
    from ccr_train.checkpoint import Checkpoint, save_checkpoint
    from ccr_train.model import Provenance

    save_checkpoint(Checkpoint(model or tiny_model(), Provenance("random weights", "Apache-2.0")), path)
    return path


def random_faces(count, size=64, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, size, size, 3), dtype=np.uint8)


def random_path(rng, domains, length, faces=1):
    """Forward steps with shared or per-face seeds, and reverse steps, at random strengths."""
    from ccr_runtime import Forward, Reverse

    steps = []
    for _ in range(length):
        domain, strength = str(rng.choice(list(domains))), float(rng.uniform(0.3, 1))
        if rng.random() < 0.3:
            steps.append(Reverse(domain, strength=strength))
        else:
            seeds = rng.integers(1000, size=rng.choice([1, faces]))
            steps.append(Forward(domain, str(rng.choice(domains[domain])), seed=seeds, strength=strength))
    return steps
