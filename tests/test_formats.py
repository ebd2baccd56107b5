"""Files from earlier releases must always open. Add an archive for each new format; never remake one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from ccr_runtime import Editor, Forward, Reverse
from ccr_runtime.fusion import psnr
from ccr_train.checkpoint import load_checkpoint
from ccr_train.model import to_faces, to_tensor


@pytest.mark.parametrize("version", [1])
def test_a_stored_checkpoint_and_bundle_give_the_same_pictures(version, tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "formats" / f"version-{version}.zip", tmp_path)
    stored = np.load(tmp_path / "expected.npz")
    model = load_checkpoint(tmp_path / "model.safetensors").model
    plain = to_faces(model.generator(model.encoder(to_tensor(torch.from_numpy(stored["face"])))))
    assert psnr(plain.numpy(), stored["plain"]) >= 50
    with Editor(tmp_path / "bundle", "onnxruntime-cpu") as editor:
        edited = editor.run(stored["face"], [Forward("hair", "blond", seed=3), Reverse("hair", strength=0.5)])
    assert psnr(edited, stored["edited"]) >= 60 > psnr(edited, stored["plain"])
