"""Fine-tunes the judge on real faces, drawing every class equally often."""

import time

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ccr_runtime.errors import CCRError
from ccr_train.data.faces import FaceSet, Rows, Say, split
from ccr_train.data.labels import OTHER, UNKNOWN
from ccr_train.devices import Machine, channels_last
from ccr_train.judge import Judge
from ccr_train.model import to_tensor
from ccr_train.schedule import Budget, rate_factor

_RATE = 1e-3
_REPORT_SECONDS = 30
_MAX_SHIFT = 1 / 24  # of the picture's side


def train_judge(
    judge: Judge, faces: FaceSet, budget: Budget, batch: int, seed: int, machine: Machine, say: Say
) -> None:
    training, held_out = split(faces)
    classes = [
        rows
        for name, labels in faces.domains.items()
        for code in [*range(len(labels.attributes)), OTHER]
        if len(rows := faces.rows_of(name, code, training))
    ]
    chance = np.zeros(len(faces.pixels))
    for rows in classes:
        chance[rows] += 1 / (len(rows) * len(classes))
    targets, balance = {}, {}
    for name, labels in faces.domains.items():
        count = len(labels.attributes)
        codes = np.where(labels.codes == OTHER, count, labels.codes)
        share = np.bincount(codes[codes >= 0], chance[codes >= 0], count + 1)
        targets[name] = torch.from_numpy(codes).to(machine.device)
        # With each class's log share added in the loss, the verdicts favour no class for being common.
        balance[name] = torch.from_numpy(np.log(share + 1e-6)).float().to(machine.device)

    channels_last(judge).to(machine.device).train()
    optimizer = torch.optim.AdamW(judge.parameters(), _RATE, weight_decay=0.05, fused=True)
    scaler, random = machine.grad_scaler(), np.random.default_rng(seed)
    started = reported = time.monotonic()
    step, losses = 0, []
    while (used := budget.used(step, time.monotonic() - started)) < 1:
        rows = random.choice(len(chance), batch, p=chance)
        pictures = _augment(to_tensor(torch.from_numpy(faces.pixels[rows]).to(machine.device)), random)
        with machine.autocast():
            logits = judge(pictures)
        terms = [
            functional.cross_entropy(
                logits[name].float() + balance[name],
                targets[name][rows],
                ignore_index=UNKNOWN,
                reduction="sum",
            )
            for name in logits
        ]
        loss = torch.stack(terms).sum() / batch
        optimizer.param_groups[0]["lr"] = _RATE * rate_factor(step, used)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        step += 1
        losses.append(loss.item())
        if not np.isfinite(losses[-1]):
            raise CCRError(f"the judge's loss is not finite at step {step}; try --precision fp32")
        if time.monotonic() - reported > _REPORT_SECONDS:
            say(f"{used:4.0%}  step {step}  loss {np.mean(losses):.3f}")
            reported, losses = time.monotonic(), []
    say(f"trained for {step} steps of {batch} faces")
    _report_recall(judge.eval(), faces, held_out, say)


def _augment(pictures: Tensor, random: np.random.Generator) -> Tensor:
    """Shift, mirror and change the contrast. Hue stays, because hair colour is a label."""
    count, side = len(pictures), pictures.shape[-1]
    margin = int(side * _MAX_SHIFT)
    top, bottom, left, right = random.integers(0, margin + 1, 4)
    pictures = pictures[:, :, top : side - bottom, left : side - right]
    pictures = torch.cat([pictures[: count // 2].flip(3), pictures[count // 2 :]])
    return pictures * torch.from_numpy(random.uniform(0.9, 1.1, (count, 1, 1, 1))).to(pictures)


def _report_recall(judge: Judge, faces: FaceSet, rows: Rows, say: Say) -> None:
    for name, verdicts in judge.predict(torch.from_numpy(faces.pixels[rows])).items():
        labels = faces.domains[name]
        for code, attribute in enumerate(labels.attributes):
            right = verdicts.numpy()[labels.codes[rows] == code] == code
            say(f"{name}={attribute}: {right.mean():.1%} of {len(right)} held-out faces recognised")
