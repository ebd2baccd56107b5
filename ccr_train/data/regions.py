"""Where on each face a domain may act: an ellipse, a mask per face, or their overlap."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from ccr_runtime.errors import CCRError, PhotoError, UsageError
from ccr_runtime.names import find_name
from ccr_runtime.photos import read_rgb
from ccr_train.data.faces import FaceSet, Rows, Say, report_faults
from ccr_train.data.pictures import Pixels, cached_stack
from ccr_train.data.table import fold, list_pictures

Ellipse = tuple[float, ...]
"""Centre x and y, then the two radii, on an aligned face of 256 px."""

ELLIPSES: dict[str, Ellipse] = {
    "bangs": (128, 78, 90, 62),
    "glasses": (128, 126, 96, 36),
    "smile": (128, 188, 52, 28),
    "beard": (128, 202, 66, 48),
}
REDUCTION = 4  # regions are kept at this fraction of the picture's side
_CELEBAMASK_HEAD = ("skin", "hair", "hat", "eye_g", "l_ear", "r_ear")


@dataclass(frozen=True)
class Region:
    ellipse: Pixels | None  # side,side; 255 inside
    masks: Pixels | None  # N,side,side

    def of(self, rows: Rows) -> Pixels:
        if self.masks is None:
            assert self.ellipse is not None
            return np.repeat(self.ellipse[None], len(rows), axis=0)
        masks: Pixels = self.masks[rows]
        return masks if self.ellipse is None else np.minimum(masks, self.ellipse)


def load_regions(
    faces: FaceSet, options: Sequence[str], masks: Path | None, skip_bad: bool, say: Say
) -> tuple[dict[str, Region], Rows]:
    """The domains that have a region, and the faces whose masks are all there."""
    side = faces.pixels.shape[1] // REDUCTION
    ellipses = {name: ELLIPSES.get(name.casefold()) for name in faces.domains}
    for option in options:
        name, _, numbers = option.partition("=")
        ellipses[find_name(name, faces.domains, "domain")] = _parse_ellipse(numbers)

    regions, usable = {}, faces.usable
    faults: dict[int, str] = {}
    for name, ellipse in ellipses.items():
        stack = None
        if masks and (items := _mask_files(masks, name, ellipse is not None, faces)):
            read = partial(_read_mask, side=side)
            key = f"masks {masks.resolve()} {name} {faces.table.source.resolve()}"
            stack, failures = cached_stack(key, items, read, (side, side))
            faults |= {row: f"{faces.table.pictures[row]}, {name}: {why}" for row, why in failures.items()}
        if ellipse or stack is not None:
            regions[name] = Region(draw_ellipse(ellipse, side) if ellipse else None, stack)
    if masks and all(region.masks is None for region in regions.values()):
        raise CCRError(
            f"{masks} has no masks for these faces: expected DOMAIN/PICTURE.png, or CelebAMask-HQ's layout"
        )
    report_faults([faults[row] for row in usable if row in faults], skip_bad, say)
    if not len(usable := np.setdiff1d(usable, list(faults))):
        raise CCRError(f"no face has all of its masks in {masks}")
    return regions, usable


def _parse_ellipse(text: str) -> Ellipse | None:
    if text.casefold() == "none":
        return None
    try:
        ellipse = tuple(float(number) for number in text.split(","))
    except ValueError:
        ellipse = ()
    if len(ellipse) != 4 or not all(0 < number < math.inf for number in ellipse) or max(ellipse[:2]) > 256:
        raise UsageError(f"--region takes DOMAIN=X,Y,RADIUS_X,RADIUS_Y on a 256 px face, not {text!r}")
    return ellipse


def draw_ellipse(ellipse: Ellipse, side: int) -> Pixels:
    centre_x, centre_y, radius_x, radius_y = ellipse
    axis = (np.arange(side) + 0.5) * 256 / side
    distance = np.hypot((axis - centre_x) / radius_x, (axis[:, None] - centre_y) / radius_y)
    soft: Pixels = (255 * np.clip((1.1 - distance) / 0.2, 0, 1)).astype(np.uint8)
    return soft


def _mask_files(masks: Path, domain: str, has_ellipse: bool, faces: FaceSet) -> list[list[Path]] | None:
    """For each face, the files whose union is its mask."""
    if not masks.is_dir():
        raise UsageError(f"no folder at {masks}")
    stems = [fold(picture.stem) for picture in faces.table.pictures]
    folder = next((p for p in masks.iterdir() if p.is_dir() and fold(p.name) == fold(domain)), None)
    if folder:
        by_stem = defaultdict(list)
        for name in list_pictures(folder):
            by_stem[fold(Path(name).stem)].append(folder / name)
        for stem, files in by_stem.items():
            if len(files) > 1:
                raise CCRError(f"two masks are named {stem!r}: {files[0]} and {files[1]}")
        return [by_stem[stem] for stem in stems]

    # CelebAMask-HQ has one file per face and part, such as 0/00042_hair.png, and none for an absent part.
    parts: dict[int, dict[str, str]] = defaultdict(dict)
    for name in list_pictures(masks):
        number, _, part = name.rpartition("/")[2].rpartition(".")[0].partition("_")
        if number.isdecimal() and part:
            parts[int(number)][part] = name
    wanted = (fold(domain),) if any(fold(domain) in found for found in parts.values()) else _CELEBAMASK_HEAD
    if not parts or (wanted == _CELEBAMASK_HEAD and not has_ellipse):
        return None
    items = []
    for stem in stems:
        found = parts.get(int(stem), {}) if stem.isdecimal() else {}
        files = [masks / found[part] for part in wanted if part in found]
        items.append(files or ([masks] if found else []))
    return items


def _read_mask(files: Sequence[Path], side: int) -> Pixels:
    """The union of what is not black. A folder stands for a face that is annotated but lacks the part."""
    if not files:
        raise PhotoError("no mask")
    union = np.zeros((side, side), np.uint8)
    for file in files:
        if not file.is_dir():
            levels = np.asarray(Image.fromarray(read_rgb(file)).convert("L"))
            inside = Image.fromarray((levels > levels.max() // 2) * np.uint8(255))  # masks of 0 and 1 too
            union = np.maximum(union, np.asarray(inside.resize((side, side), Image.Resampling.BOX)))
    return union
