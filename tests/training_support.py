"""A drawn data set whose attributes a tiny network can learn, and short runs on it."""

import json

import numpy as np
from PIL import Image
from safetensors.torch import load_file

from support import command

HAIR = {"black": (20, 20, 20), "blond": (230, 200, 120), "brown": (130, 60, 20)}


def draw_face(hair, bangs, glasses, smile, random):
    face = (
        np.full((64, 64, 3), (200, 160, 140))
        + random.integers(-15, 15, 3)
        + random.integers(-4, 4, (64, 64, 3))
    )
    face[:12] = HAIR[hair]
    if bangs:
        face[12:24, 16:48] = HAIR[hair]
    if glasses:
        face[28:36, 14:50] = (20, 40, 160)
    if smile:
        face[44:50, 24:40] = 20
    return face.clip(0, 255).astype(np.uint8)


def write_faces(folder, count=48, seed=0):
    """Pictures and labels.csv in `folder`, and hair masks in the folder `masks` beside it."""
    random = np.random.default_rng(seed)
    masks = folder.with_name("masks") / "hair"
    folder.mkdir(parents=True)
    masks.mkdir(parents=True, exist_ok=True)
    mask = np.zeros((64, 64), np.uint8)
    mask[:12] = 255
    lines = ["file,hair,bangs,glasses,smile"]
    for index in range(count):
        labels = (list(HAIR)[index % 3], index // 3 % 2, index // 6 % 2, index // 12 % 2)
        Image.fromarray(draw_face(*labels, random)).save(folder / f"{index}.png")
        Image.fromarray(mask).save(masks / f"{index}.png")
        lines.append(",".join(map(str, (f"{index}.png", *labels))))
    (folder / "labels.csv").write_text("\n".join(lines) + "\n")
    return folder


def fit_arguments(data, out, *options):
    return ["fit", "--data", data, "--out", out, "--batch", 2, "--device", "cpu", *options]


def fit(data, out, *options, code=0):
    result = command("ccr-train", *fit_arguments(data, out, *options))
    assert result.code == code, result.err
    return result


def changed_parts(before, after):
    """Which of the encoder, the generator and the domains differ between two checkpoints' tensors."""
    before, after = (one if isinstance(one, dict) else load_file(one) for one in (before, after))
    changed = [name for name in after if name not in before or not before[name].equal(after[name])]
    return {name.removeprefix("domains.").split(".")[0] for name in changed}


def logged(run, kind):
    entries = map(json.loads, (run / "log.jsonl").read_text().splitlines())
    return [entry for entry in entries if entry["kind"] == kind]
