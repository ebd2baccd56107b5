"""Runs single edits and literal paths through the runtime, a few faces at a time, and tallies the results."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from ccr_bench.quality.measures import Similarity
from ccr_runtime import Editor, Forward, Reverse, Style
from ccr_runtime.steps import Step
from ccr_train.data.faces import FaceSet, Rows
from ccr_train.data.labels import UNKNOWN, Codes
from ccr_train.data.pictures import Pixels
from ccr_train.data.regions import Region, draw_ellipse
from ccr_train.judge import Judge

LATENT, PIXELS = "latent", "through pixels"
SHOWN_FACES = 8
_MARGIN = 8 / 256  # of the picture's side: one latent cell round a region still counts as inside
_CHEEKS = ((100, 166, 9, 7), (156, 166, 9, 7))

Floats = NDArray[np.float32]


class Evaluation:
    """Each face is sent to an attribute that it lacks in every domain, with a seed of its own."""

    def __init__(
        self,
        editor: Editor,
        faces: FaceSet,
        regions: Mapping[str, Region],
        judge: Judge | None,
        similarity: Similarity,
        modes: Sequence[str],
        seed: int,
        strength: float,
    ) -> None:
        self.editor, self.faces, self.regions, self.judge = editor, faces, regions, judge
        self.similarity, self.modes, self.seed, self.strength = similarity, modes, seed, strength
        self.order = [name for name in editor.domains if name in faces.domains]
        self.sheet: dict[str, Pixels] = {}
        self._tally: dict[tuple[str, ...], list[float]] = defaultdict(list)
        self._cheeks = np.maximum(*(draw_ellipse(cheek, editor.size) for cheek in _CHEEKS)) > 127
        random, self._targets = np.random.default_rng(seed), {}
        for name in self.order:
            codes, choices = faces.domains[name].codes, len(editor.domains[name])
            other = (codes + random.integers(1, choices, len(codes))) % choices
            self._targets[name] = np.where(codes < 0, random.integers(choices, size=len(codes)), other)

    def add(self, rows: Rows) -> None:
        sources = self.faces.pixels[rows]
        latent = self.editor.encode(sources)
        plain, before = self._decode(latent), self._verdicts(sources)
        self.similarity.add("no edit", plain, sources)
        steps = [self.step(name, rows) for name in self.order]
        shown = {"source": sources}
        if not self.sheet:
            shown |= self._variety(rows[:SHOWN_FACES], latent[:SHOWN_FACES])
        for name in self.order:
            self._single_edits(name, rows, latent, plain, before)
        undo = [Reverse(name, sources, strength=self.strength) for name in reversed(self.order)]
        self._count_path("do nothing", "EAC", rows, before)
        self._count_path("do nothing", "RAC", rows, before)
        for mode in self.modes:
            start = latent if mode == LATENT else sources
            end = self._follow(mode, start, steps)
            results = {"order 1": end, "reversed": self._follow(mode, end, undo)}
            if len(steps) > 1:
                results["order 2"] = self._follow(mode, start, steps[::-1])
            pictures = {key: self._decode(r) if mode == LATENT else r for key, r in sorted(results.items())}
            for key, picture in pictures.items():
                figure = "RAC" if key == "reversed" else f"EAC, {key}"
                self._count_path(mode, figure, rows, self._verdicts(picture))
                shown[key if mode == LATENT else f"{key}, pixels"] = picture
            if len(steps) > 1:
                self.similarity.add(f"orders, {mode}", pictures["order 2"], pictures["order 1"])
            self.similarity.add(f"reversal, {mode}", pictures["reversed"], sources)
        self.sheet = self.sheet or {title: column[:SHOWN_FACES] for title, column in shown.items()}

    def _seeds(self, rows: Rows, draw: int = 0) -> list[int]:
        return [(self.seed * 2 + draw) * len(self.faces.pixels) + int(row) for row in rows]

    def step(self, name: str, rows: Rows, draw: int = 0) -> Forward:
        attributes = [self.editor.domains[name][code] for code in self._targets[name][rows]]
        styles = [
            self.editor.sample_style(name, attribute, seed).values
            for attribute, seed in zip(attributes, self._seeds(rows, draw), strict=True)
        ]
        return Forward(name, style=Style(name, np.concatenate(styles)), strength=self.strength)

    def _decode(self, latent: Floats) -> Pixels:
        return self.editor.decode(latent).round().clip(0, 255).astype(np.uint8)

    def _edited(self, latent: Floats, step: Step) -> Pixels:
        return self._decode(self.editor.translate(latent, step)[0])

    def _follow(self, mode: str, start: NDArray[Any], steps: Sequence[Step]) -> NDArray[Any]:
        """Step by step, so that the way back can go on from where the way out ended."""
        for step in steps:
            start = (
                self.editor.translate(start, step)[0] if mode == LATENT else self.editor.run(start, [step])
            )
        return start

    def _verdicts(self, pictures: Pixels) -> dict[str, Codes]:
        if self.judge is None:
            return {}
        return {name: codes.numpy() for name, codes in self.judge.predict(torch.tensor(pictures)).items()}

    def _single_edits(
        self, name: str, rows: Rows, latent: Floats, plain: Pixels, before: dict[str, Codes]
    ) -> None:
        codes = self.faces.domains[name].codes[rows]
        for code, attribute in enumerate(self.editor.domains[name]):
            edit, lacking = f"{name}={attribute}", (codes != code) & (codes != UNKNOWN)
            if name in before:
                self._tally[edit, "real"] += list(before[name][codes == code] == code)
                self._tally[edit, "do_nothing"] += list(before[name][lacking] == code)
            if not lacking.any():
                continue
            step = Forward(name, attribute, seed=self._seeds(rows[lacking]), strength=self.strength)
            edited = self._edited(latent[lacking], step)
            if name in before:
                self._tally[edit, "accuracy"] += list(self._verdicts(edited)[name] == code)
            shift = self._skin_tone(edited) - self._skin_tone(plain[lacking])
            self._tally[edit, "skin_shift"] += list(np.linalg.norm(shift, axis=1))
            if name in self.regions:
                outside = ~self._inside(name, rows[lacking])
                self._tally[edit, "outside_levels"] += _mean_change(edited, plain[lacking], outside)

    def _skin_tone(self, pictures: Pixels) -> Floats:
        """The cheeks' mean colour in CIELAB."""
        means = pictures[:, self._cheeks].mean(1, dtype=np.float32) / 255
        return np.asarray(cv2.cvtColor(means[None], cv2.COLOR_RGB2LAB)[0], np.float32)

    def _inside(self, name: str, rows: Rows) -> NDArray[np.bool_]:
        size = self.editor.size
        if name not in self.regions:
            return np.ones((len(rows), size, size), bool)
        reach = np.ones((2 * round(size * _MARGIN) + 1,) * 2, np.uint8)
        masks = [cv2.dilate(cv2.resize(mask, (size, size)), reach) for mask in self.regions[name].of(rows)]
        return np.stack(masks) > 127

    def _variety(self, rows: Rows, latent: Floats) -> dict[str, Pixels]:
        """The same edits with two seeds and two references; returns them as columns of the sheet."""
        columns: dict[str, Pixels] = {}
        random = np.random.default_rng(self.seed)
        for name in self.order:
            pairs = {"seed": [self._edited(latent, self.step(name, rows, draw)) for draw in (0, 1)]}
            pools = [self.faces.rows_of(name, code, self.faces.usable) for code in self._targets[name][rows]]
            if all(len(pool) > 1 for pool in pools):
                references = self.faces.pixels[
                    np.array([random.choice(p, 2, replace=False) for p in pools]).T
                ]
                steps = [Forward(name, reference=each, strength=self.strength) for each in references]
                pairs["reference"] = [self._edited(latent, step) for step in steps]
            for kind, (first, second) in pairs.items():
                self._tally[name, f"between_{kind}s"] += _mean_change(first, second, self._inside(name, rows))
                columns |= {f"{name}, {kind} 1": first, f"{name}, {kind} 2": second}
        return columns

    def _count_path(self, mode: str, figure: str, rows: Rows, verdicts: dict[str, Codes]) -> None:
        if all(name in verdicts for name in self.order):
            present = np.array([verdicts[name] == self._targets[name][rows] for name in self.order])
            right = ~present if figure == "RAC" else present
            self._tally[mode, figure, "per_domain"] += list(right.mean(0))
            self._tally[mode, figure, "all_domains"] += list(right.min(0))

    def _mean(self, *key: str) -> float | None:
        return float(np.mean(values)) if (values := self._tally.get(key)) else None

    def summary(self) -> dict[str, Any]:
        """Shares are from 0 to 1. None marks what could not be measured."""
        edits = {
            edit: {"faces": len(self._tally[edit, "skin_shift"])}
            | {
                key: self._mean(edit, key)
                for key in ("accuracy", "do_nothing", "real", "outside_levels", "skin_shift")
            }
            for name in self.order
            for edit in (f"{name}={attribute}" for attribute in self.editor.domains[name])
        }
        figures = ["EAC, order 1", *(["EAC, order 2"] if len(self.order) > 1 else []), "RAC"]
        paths = {
            figure: {
                mode: {
                    key: self._mean(mode, figure if mode in self.modes else figure[:3], key)
                    for key in ("per_domain", "all_domains")
                }
                for mode in (*self.modes, "do nothing")
            }
            for figure in figures
        }
        variety = {
            name: {key: self._mean(name, key) for key in ("between_seeds", "between_references")}
            for name in self.order
        }
        return {"edits": edits, "paths": paths, "similarity": self.similarity.summary(), "variety": variety}


def _mean_change(first: Pixels, second: Pixels, where: NDArray[np.bool_]) -> list[float]:
    """Per face, the mean absolute difference in levels."""
    change = np.abs(first.astype(np.int16) - second)
    return [float(levels[mask].mean()) for levels, mask in zip(change, where, strict=True) if mask.any()]
