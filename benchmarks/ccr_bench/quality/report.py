"""Gathers a bundle, labelled faces and a judge, checks that they fit, and measures."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ccr_bench.quality.evaluation import LATENT, PIXELS, Evaluation
from ccr_bench.quality.measures import MEASURES, Similarity
from ccr_runtime import Editor
from ccr_runtime.errors import UsageError
from ccr_runtime.names import find_name
from ccr_train.data.faces import Say, Source, load_faces, read_domains
from ccr_train.data.labels import domain_name
from ccr_train.data.pictures import Pixels, with_progress
from ccr_train.data.regions import load_regions
from ccr_train.data.table import read_table
from ccr_train.devices import choose_machine
from ccr_train.judge import Judge, load_judge

_CHUNK = 16


@dataclass(frozen=True)
class Settings:
    judge: Path | None
    domains: Sequence[str]
    masks: Path | None
    regions: Sequence[str]
    measures: Sequence[str]
    offline: bool
    through_pixels: bool
    limit: int | None
    seed: int
    strength: float


def measure_quality(
    editor: Editor, source: Source, settings: Settings, say: Say
) -> tuple[dict[str, Any], dict[str, Pixels]]:
    """The report, which is plain JSON data, and the columns of a picture sheet."""
    names = [find_name(name, MEASURES, "measure") for name in settings.measures] or list(MEASURES)
    asked = [find_name(domain_name(spec), editor.domains, "domain") for spec in settings.domains]
    judge = load_judge(settings.judge).to(choose_machine().device) if settings.judge else None
    known_specs = _fit_judge(judge, editor) if judge else {}
    specs = [
        spec if "=" in spec else known_specs.get(name, name)
        for name, spec in zip(asked or editor.domains, settings.domains or editor.domains, strict=True)
    ]
    table = read_table(source.data, source.labels)
    labels = read_domains(table, specs, editor.domains)
    if single := [name for name, domain in labels.items() if len(domain.attributes) < 2]:
        raise UsageError(f"{single[0]} has one attribute, so no face lacks it; choose others with --domain")
    faces = load_faces(table, labels, source, editor.size, say)
    regions, usable = load_regions(faces, settings.regions, settings.masks, source.skip_bad, say)
    faces = replace(faces, usable=usable)

    modes = [LATENT, PIXELS] if settings.through_pixels else [LATENT]
    similarity = Similarity(list(dict.fromkeys(names)), settings.offline)
    evaluation = Evaluation(
        editor, faces, regions, judge, similarity, modes, settings.seed, settings.strength
    )
    rows = np.random.default_rng(settings.seed).permutation(usable)[: settings.limit]
    for start in with_progress(range(0, len(rows), _CHUNK), "Measuring"):
        evaluation.add(rows[start : start + _CHUNK])

    notes = [
        f"{name} has no region to measure against: pass --masks" for name in labels if name not in regions
    ]
    if unjudged := [name for name in labels if name not in known_specs]:
        notes.append(f"no judge for {', '.join(unjudged)}, so no accuracy: see ccr-train classifier")
    run: dict[str, Any] = {
        "data": str(source.data),
        "faces": len(rows),
        "backend": editor.backend,
        "order": evaluation.order,
        "seed": settings.seed,
        "strength": settings.strength,
        "judge": None,
    }
    if judge and settings.judge:
        digest = hashlib.sha256(settings.judge.read_bytes()).hexdigest()
        run["judge"] = {"file": str(settings.judge), "sha256": digest, "origin": judge.config.origin}
    return {"run": run, **evaluation.summary(), "notes": notes}, evaluation.sheet


def _fit_judge(judge: Judge, editor: Editor) -> dict[str, str]:
    """Make the judge answer in the bundle's names and numbers; returns its `--domain` options."""
    spelled = {name.casefold(): name for name in editor.domains}
    domains, specs = {}, {}
    for head, (name, attributes) in zip(judge.heads, judge.config.domains.items(), strict=True):
        domains[own := spelled.get(name.casefold(), name)] = attributes
        if own not in editor.domains:
            continue
        codes = {attribute.casefold(): code for code, attribute in enumerate(attributes)}
        if not all(attribute.casefold() in codes for attribute in editor.domains[own]):
            raise UsageError(
                f"the judge's {name} is {', '.join(attributes)}, "
                f"but the bundle's is {', '.join(editor.domains[own])}"
            )
        first = [codes[attribute.casefold()] for attribute in editor.domains[own]]
        order = [*first, *(code for code in range(len(attributes) + 1) if code not in first)]
        head.load_state_dict({key: tensor[order] for key, tensor in head.state_dict().items()})
        domains[own], specs[own] = [attributes[code] for code in order[:-1]], judge.config.specs[name]
    judge.config = replace(judge.config, domains=domains)
    return specs
