"""Draws each step's path and faces. All of a step's randomness is here, and depends on its number alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ccr_train.data.faces import FaceSet, Rows
from ccr_train.data.labels import Codes
from ccr_train.data.pictures import Pixels
from ccr_train.data.regions import Region
from ccr_train.model import Config
from ccr_train.recipe import Phase

Batch = dict[str, Tensor]
"""`faces`, `flip`, `keep` and `jitter`; and DOMAIN/`noise`, `target`, `source`, `donor` and so on."""

PENALTY_INTERVAL = 8
_LONGEST_PATH = 3
_NOISES = 16  # candidates for the one whose style is nearest a donor's
_DONOR_CANDIDATES = 384
_AVERAGED_FACES = 1000
_SMALLEST_GROUP = 8
_CROP, _CROPS_PER_FACE = 96, 4
_ANY_SOURCE, _SAME_ATTRIBUTE, _REFERENCED, _OWN_DONOR = 0.25, 0.15, 0.45, 0.08


@dataclass(frozen=True)
class Plan:
    """All that decides which operations a step runs, so that one captured graph serves each plan."""

    path: tuple[str, ...] = ()
    penalty: bool = False  # whether the critic's gradient penalty is due


def draw_plan(phase: Phase, order: Sequence[str], seed: int, step: int) -> Plan:
    if phase.stage == 1:
        return Plan()
    turn, first = divmod(step, len(phase.domains))
    path = [phase.domains[first]]
    if phase.stage == 3:
        random = np.random.default_rng([seed, step])
        others = [name for name in order if name != path[0]]
        length = random.choice([1, 2, 2, _LONGEST_PATH])
        path += [others[index] for index in random.permutation(len(others))[: length - 1]]
        path = [path[index] for index in random.permutation(len(path))]
    return Plan(tuple(path), phase.is_adversarial and turn % PENALTY_INTERVAL == 0)


class Sampler:
    """Batches from some rows of a data set, with every attribute equally likely."""

    def __init__(
        self,
        faces: FaceSet,
        rows: Rows,
        regions: Mapping[str, Region],
        pairs: Mapping[str, str],
        keep: Codes,
        config: Config,
    ) -> None:
        """`keep` is N,K: labels of -1, 0 (unknown) or 1 that no edit should change."""
        self.faces, self.rows, self.regions, self.config = faces, rows, regions, config
        self.pairs, self._keep = pairs, keep
        self._group = np.unique(keep, axis=0, return_inverse=True)[1].reshape(-1)
        self._classes: dict[tuple[str, int, int | None], Rows] = {}
        self._means: dict[tuple[str, int, int], Pixels] = {}

    def _class(self, domain: str, attribute: int, like: int | None = None) -> Rows:
        """An attribute's faces; where there are enough, only those with the kept labels of face `like`."""
        key = (domain, attribute, None if like is None else int(self._group[like]))
        if key not in self._classes:
            rows = self.faces.rows_of(domain, attribute, self.rows)
            similar = rows[self._group[rows] == key[2]]
            self._classes[key] = similar if len(similar) >= _SMALLEST_GROUP else rows
        return self._classes[key]

    def draw(self, phase: Phase, plan: Plan, count: int, seed: Sequence[int]) -> Batch:
        random = np.random.default_rng(seed)
        if plan.path:
            arrays = self._edits(phase, plan, count, random)
        else:
            arrays = self._crops(count * _CROPS_PER_FACE, random)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _crops(self, count: int, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        size = self.config.size
        side = min(_CROP, size)
        corners = random.integers(0, size - side + 1, (count, 2))
        crops = [
            self.faces.pixels[row, top : top + side, left : left + side]
            for row, (top, left) in zip(random.choice(self.rows, count), corners, strict=True)
        ]
        return {"crops": np.stack(crops), "blend": random.random((count // 4, 1, 3, 3), np.float32)}

    def _edits(
        self, phase: Phase, plan: Plan, count: int, random: np.random.Generator
    ) -> dict[str, NDArray[Any]]:
        lead = next(name for name in plan.path if name in phase.domains)
        rows = random.choice(self.rows, count)
        for index in np.flatnonzero(random.random(count) > _ANY_SOURCE):
            attribute = int(random.integers(len(self.config.domains[lead])))
            rows[index] = random.choice(self._class(lead, attribute, rows[index]))
        arrays: dict[str, NDArray[Any]] = {
            "faces": self.faces.pixels[rows],
            "flip": random.random(count) < 0.5,
            "keep": self._keep[rows].astype(np.float32),
            "jitter": random.random((2, count, 6), np.float32),
        }
        for name in plan.path:
            choices = len(self.config.domains[name])
            drawn: dict[str, NDArray[Any]] = {
                "noise": random.standard_normal((count, _NOISES, self.config.noise_dim), np.float32),
                "target": random.integers(choices, size=count),
            }
            if name in phase.domains:
                drawn |= self._lesson(name, rows, drawn["target"], "pairs" in phase.weights, random)
            arrays |= {f"{name}/{key}": array for key, array in drawn.items()}
        return arrays

    def _lesson(
        self, name: str, rows: Rows, target: Codes, paired: bool, random: np.random.Generator
    ) -> dict[str, NDArray[Any]]:
        count, choices = len(rows), len(self.config.domains[name])
        source = self.faces.domains[name].codes[rows]
        other = (source + random.integers(1, choices, count)) % choices
        target = np.where(source < 0, target, np.where(random.random(count) < _SAME_ATTRIBUTE, source, other))
        region = self.regions.get(name)
        pools = [self._class(name, attribute, row) for attribute, row in zip(target, rows, strict=True)]
        donors = np.array([random.choice(pool) for pool in pools])
        kind = self.pairs[name] if paired and region else None
        if region and kind == "paste":
            donors = np.array(
                [self._similar(*each, region, random) for each in zip(rows, pools, strict=True)]
            )
        referenced = random.random(count) < _REFERENCED
        if paired:  # without pairs that ask for no change, a translator learns to toggle
            own = (random.random(count) < _OWN_DONOR) & (source >= 0)
            donors, target, referenced = (
                np.where(own, rows, donors),
                np.where(own, source, target),
                referenced | own,
            )
        lesson = {
            "source": source,
            "target": target,
            "referenced": referenced,
            "donor": self.faces.pixels[donors],
            "donor_keep": self._keep[donors].astype(np.float32),
        }
        if kind == "shade":
            present = np.where(source < 0, (target + 1) % choices, source)
            for key, codes in (("typical_source", present), ("typical_target", target)):
                lesson[key] = np.stack(
                    [self._typical(name, *each) for each in zip(codes, donors, strict=True)]
                )
        return lesson | ({"region": region.of(rows), "donor_region": region.of(donors)} if region else {})

    def _similar(self, row: int, pool: Rows, region: Region, random: np.random.Generator) -> int:
        """The face from the pool that looks most like `row` just outside the region, as a match of pose."""
        inside = functional.avg_pool2d(torch.from_numpy(region.of(np.array([row]))).float() / 255, 2)
        ring = (functional.max_pool2d(inside, 9, 1, 4) - inside).flatten() + 0.02
        candidates = random.choice(pool, min(len(pool), _DONOR_CANDIDATES), replace=False)
        small = self.faces.pixels[np.append(candidates, row), 4::8, 4::8, 1]
        gaps = torch.from_numpy(small[:-1].astype(np.float32) - small[-1]).flatten(1)
        gaps -= (gaps @ ring / ring.sum())[:, None]
        return int(candidates[int((gaps.abs() @ ring).argmin())])

    def _typical(self, name: str, attribute: int, like: int) -> Pixels:
        """The mean of an attribute's faces that have the kept labels of face `like`."""
        key = (name, attribute, int(self._group[like]))
        if key not in self._means:
            rows = self._class(name, attribute, like)[:_AVERAGED_FACES]
            total = np.zeros(self.faces.pixels.shape[1:], np.uint32)
            for row in rows:
                total += self.faces.pixels[row]
            self._means[key] = (total // len(rows)).astype(np.uint8)
        return self._means[key]
