"""Everything that decides what a run learns: its options, its phases and the weights of its losses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ccr_runtime.errors import UsageError
from ccr_runtime.names import find_name
from ccr_train.schedule import Budget

Method = Literal["full", "supervised"]
Weights = Mapping[str, float]

PAPER_LOSSES = ("adversarial", "reconstruction", "consistency", "reversibility", "style")
LOSSES = (*PAPER_LOSSES, "attention", "outside", "pairs", "anchor", "identity")
BACKBONE = "timm/resnet18.a1_in1k"

_SHARED = {"reconstruction": 25.0}
_PAIRS = {"pairs": 10.0, "attention": 0.3, "outside": 2.0}
_DOMAINS = {"adversarial": 1.0, "reconstruction": 2.0, "reversibility": 1.5, "style": 3.0}
_REGIONS = {"attention": 2.0, "outside": 10.0}
_PATHS = {"consistency": 1.0}
_SUPERVISED_PATHS = {"consistency": 1.0, "reversibility": 1.0, "anchor": 2.0}
_UNLIMITED_STEPS = 10**12


@dataclass(frozen=True)
class Recipe:
    """A resumed run must have the same recipe. Its length and its hardware may differ."""

    domains: list[str]
    stages: list[int]
    method: Method = "full"
    batch: int = 4  # faces per process
    seed: int = 0
    rate: float = 1.0  # a factor on every learning rate
    weights: dict[str, float] = field(default_factory=dict)
    regions: list[str] = field(default_factory=list)
    pairs: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)
    backbone: str = BACKBONE


@dataclass(frozen=True)
class Phase:
    name: str
    stage: int
    domains: list[str]  # those that it trains
    weights: Weights
    rate: float
    budget: Budget

    @property
    def is_adversarial(self) -> bool:
        return "adversarial" in self.weights


def parse_weights(options: Sequence[str]) -> dict[str, float]:
    weights = {}
    for option in options:
        name, _, text = option.partition("=")
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            raise UsageError(f"--weight takes LOSS=NUMBER, with a number of 0 or more, not {option!r}")
        weights[find_name(name, LOSSES, "loss")] = value
    return weights


def plan_phases(
    recipe: Recipe, domains: list[str], warm: list[str], steps: int | None, minutes: float | None
) -> list[Phase]:
    """The run's phases, which share `steps` and `minutes` in proportion to their usual lengths.

    `warm` are the domains that start on composited pairs.
    """
    asked = recipe.weights
    phases = []

    def add(name: str, stage: int, trained: list[str], usual: Weights, rate: float, length: int) -> None:
        chosen = {loss: weight for loss, weight in asked.items() if _applies(loss, stage)}
        if name == "warm start":
            chosen = {loss: weight for loss, weight in chosen.items() if loss in usual}
        weights = {loss: weight for loss, weight in {**usual, **chosen}.items() if weight}
        if stage in recipe.stages and length:
            if not weights:
                raise UsageError(f"--weight leaves stage {stage} with no loss")
            phases.append(Phase(name, stage, trained, weights, rate * recipe.rate, Budget(length)))

    add("encoder and generator", 1, [], _SHARED, 1e-3, 6000)
    if recipe.method == "supervised":
        add("domains", 2, domains, _PAIRS, 7e-4, 2000 * len(domains))
        add("paths", 3, domains, _SUPERVISED_PATHS, 5e-5, 500)
    else:
        add("warm start", 2, warm, _PAIRS, 7e-4, 2000 * len(warm))
        add("domains", 2, domains, _DOMAINS | _REGIONS, 2e-4, 6000 * len(domains))
        add("paths", 3, domains, _DOMAINS | _REGIONS | _PATHS, 1e-4, 8000)

    for loss, weight in asked.items():
        if weight and not any(loss in phase.weights for phase in phases):
            raise UsageError(f"the {loss} loss belongs to a stage that this run leaves out")
    total, before = sum(phase.budget.steps for phase in phases), 0
    shared_out = []
    for phase in phases:
        usual = phase.budget.steps
        if steps:
            length = max(1, steps * (before + usual) // total - steps * before // total)
        else:
            length = _UNLIMITED_STEPS if minutes else usual
        seconds = minutes * 60 * usual / total if minutes else None
        shared_out.append(replace(phase, budget=Budget(length, seconds)))
        before += usual
    return shared_out


def _applies(loss: str, stage: int) -> bool:
    return stage in {"identity": (1,), "consistency": (3,)}.get(loss, (2, 3))
