"""Checks a run's inputs, and builds its model, data and phases, before anything is trained or written."""

import hashlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ccr_runtime.errors import UsageError
from ccr_runtime.names import find_name
from ccr_train import network
from ccr_train.checkpoint import Checkpoint, fingerprint, load_checkpoint
from ccr_train.critic import Critic
from ccr_train.data.batches import Sampler
from ccr_train.data.faces import FaceSet, Say, Source, check_classes, load_faces, read_domains, split
from ccr_train.data.labels import Codes, default_domains, read_flags
from ccr_train.data.regions import load_regions
from ccr_train.data.table import Table, read_table
from ccr_train.model import FaceEditor, Provenance
from ccr_train.recipe import Phase, Recipe, plan_phases

_PAIR_KINDS = ("shade", "paste", "recolour")
_USUAL_PAIRS = {"hair": "recolour", "bangs": "paste", "glasses": "paste", "smile": "paste"}
_USUALLY_KEPT = ("Male", "Young")


@dataclass(frozen=True)
class Start:
    """Where the weights come from."""

    checkpoint: Path | None
    shape: dict[str, Any]  # fields of NetworkConfig, for a new model
    order: list[str]
    licence: str | None


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    phases: list[Phase]
    model: FaceEditor
    critic: Critic | None
    provenance: Provenance
    learned: list[str]  # the domains that the starting checkpoint could already edit
    training: Sampler
    held_out: Sampler
    identity: dict[str, Any]  # what must match for a run to be resumed


def prepare(
    recipe: Recipe,
    start: Start,
    source: Source,
    masks: Path | None,
    steps: int | None,
    minutes: float | None,
    say: Say,
) -> Job:
    base = load_checkpoint(start.checkpoint) if start.checkpoint else None
    config = _base_config(base, start, recipe)
    table = read_table(source.data, source.labels)
    recipe = replace(recipe, domains=recipe.domains or default_domains(table))
    labels = read_domains(table, recipe.domains, config.domains)
    keep = _kept_labels(table, recipe)
    pairs = {name: _USUAL_PAIRS.get(name.casefold(), "shade") for name in labels}
    for name, _, kind in (option.partition("=") for option in recipe.pairs):
        pairs[find_name(name, labels, "domain")] = find_name(kind, _PAIR_KINDS, "kind of pairs")
    every = config.domains | {name: domain.attributes for name, domain in labels.items()}
    order = [find_name(name, every, "domain") for name in start.order]
    config = replace(config, domains={name: every[name] for name in [*order, *every]})
    torch.manual_seed(recipe.seed)
    model = _build(config, base)
    learned = [name for name in every if base and name in base.model.domains and _can_edit(model, name)]
    if 1 in recipe.stages and set(learned) - (set(labels) if 2 in recipe.stages else set()):
        raise UsageError("stage 1 changes the latent, so stage 2 must then retrain every domain of the model")

    faces = load_faces(table, labels, source, config.size, say)
    regions, usable = load_regions(faces, recipe.regions, masks, source.skip_bad, say)
    faces = replace(faces, usable=usable)
    check_classes(faces, say)
    for name in labels:
        if name not in regions and recipe.stages != [1]:
            advice = f"{name} has no region; give one with --masks or --region"
            if recipe.method == "supervised" and 2 in recipe.stages:
                raise UsageError(f"{advice}, since supervised pairs are composited inside it")
            say(f"note: {advice}, or its edits may spread over the face")
    warm = [name for name in regions if name not in learned or 1 in recipe.stages]
    phases = plan_phases(recipe, list(labels), warm, steps, minutes)
    critic = None
    if any(phase.is_adversarial for phase in phases):
        critic = Critic(config.domains, keep.shape[1], config.size, config.width)
    training, held_out = (Sampler(faces, rows, regions, pairs, keep, config) for rows in split(faces))
    identity = asdict(recipe) | {
        "data": _describe(faces),
        "masks": [name for name, region in regions.items() if region.masks is not None],
        "starting weights": fingerprint(base.model.state_dict()) if base else None,
        "network": repr(config),
    }
    provenance = _provenance(base, start, recipe, faces)
    learned = [] if 1 in recipe.stages else learned
    return Job(recipe, phases, model, critic, provenance, learned, training, held_out, identity)


def _base_config(base: Checkpoint | None, start: Start, recipe: Recipe) -> network.NetworkConfig:
    if base is None:
        if 1 not in recipe.stages:
            raise UsageError("stages 2 and 3 need a trained encoder: pass --from, or include --stage 1")
        return network.NetworkConfig({}, **start.shape)
    config = base.model.config
    if not isinstance(config, network.NetworkConfig):
        raise UsageError(
            f"{start.checkpoint} is a {config.architecture} model; only CCR's own can be trained"
        )
    for name, value in start.shape.items():
        if value == getattr(config, name):
            continue
        if name != "fusion" or any(_can_edit(base.model, domain) for domain in config.domains):
            raise UsageError(
                f"{start.checkpoint} was trained with {name} {getattr(config, name)}, not {value}"
            )
    return replace(config, **start.shape)


def _build(config: network.NetworkConfig, base: Checkpoint | None) -> FaceEditor:
    model = network.build(config)
    for name in config.domains:
        for parameter in _last_layer(model, name).parameters():
            nn.init.zeros_(parameter)  # a new domain starts by changing nothing
        # Each place has a code of its own from the first step, so that edits can be drawn at once.
        nn.init.normal_(model.domain(name).get_parameter("translator.position"), std=0.5)
    if base:
        model.load_state_dict(base.model.state_dict(), strict=False)
    return model


def _last_layer(model: FaceEditor, domain: str) -> nn.Module:
    return model.domain(domain).get_submodule("translator.affine")


def _can_edit(model: FaceEditor, domain: str) -> bool:
    return any(bool(parameter.any()) for parameter in _last_layer(model, domain).parameters())


def _kept_labels(table: Table, recipe: Recipe) -> Codes:
    """N,K: 1, -1, or 0 where unknown. A column that is being edited cannot also be kept."""
    headings = {heading for heading, _ in table.columns}
    edited = " ".join(recipe.domains).casefold()
    usual = [name for name in _USUALLY_KEPT if name in headings and name.casefold() not in edited]
    columns = [read_flags(table, heading) for heading in recipe.keep or usual]
    flags = np.array(columns, np.int64).reshape(len(columns), len(table.pictures)).T
    return np.where(flags < 0, 0, 2 * flags - 1)


def _describe(faces: FaceSet) -> str:
    """A hash of names and labels, but not of places or times, so that a run can move with its data."""
    digest = hashlib.sha256(repr([faces.table.pictures[row].name for row in faces.usable]).encode())
    for labels in faces.domains.values():
        digest.update(labels.codes[faces.usable].tobytes())
    return digest.hexdigest()


def _provenance(base: Checkpoint | None, start: Start, recipe: Recipe, faces: FaceSet) -> Provenance:
    stages = ", ".join(map(str, recipe.stages))
    origin = f"ccr-train fit, stage {stages}, on {len(faces.usable)} faces ({', '.join(faces.domains)})"
    if base is None:
        return Provenance(origin, start.licence or "not stated: that of the training pictures applies")
    # Further training does not lift the starting weights' licence.
    licence = "; and ".join(filter(None, (base.provenance.licence, start.licence)))
    return Provenance(f"{base.provenance.origin}; then {origin}", licence)
