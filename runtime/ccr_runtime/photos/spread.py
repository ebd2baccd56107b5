"""Carrying a colour change on through hair that the model's crop cuts off.

Inside the crop the model shows which colours it changed, and how. Outside, that change flows on from the
crop's border through connected pixels of those colours, and fades where the colours are ambiguous.
"""

import cv2
import numpy as np

from ccr_runtime.photos.alignment import Face
from ccr_runtime.photos.patches import channel_mean, per_channel, smoothstep
from ccr_runtime.photos.photo import Photo

CELLS = 64
"""Cells along the crop's side."""
SIDE, ABOVE, BELOW = 40, 32, 104
"""Cells beyond the crop: enough for hair that reaches the waist."""
GRID = (CELLS + 2 * SIDE, ABOVE + CELLS + BELOW)
CROP = np.s_[ABOVE : ABOVE + CELLS, SIDE : SIDE + CELLS]

_BIN_WIDTHS = np.array([36, 7, 7, 2.2], np.float32)  # lightness, two chroma axes, log2 of the texture
_SHIFTS = np.array([[0, 0, 0, 0], [1, 2, 3, 2], [2, 1, 1, 3], [3, 3, 2, 1]], np.float32) / 4
_BINS = np.array([9, 12, 12, 5])
_RIM_WEIGHT = 0.3
_CAUTION = 1.7  # painted clothes look worse than a strand left as it was
_STEPS_A_ROUND = 8
_NEIGHBOURS = np.ones((3, 3), np.uint8)


def grid_to_photo(face: Face) -> np.ndarray:
    return face.to_photo(CELLS, corner=-complex(SIDE, ABOVE) / CELLS)


_Y, _X = np.abs(np.indices((CELLS, CELLS), np.float32) + 0.5 - CELLS / 2) / CELLS
_OUTSIDE_THE_FACE = smoothstep(np.hypot(_X / 0.3, _Y / 0.4), 0.9, 1.1)
_WELL_INSIDE = smoothstep(0.5 - np.maximum(_X, _Y), 0.01, 0.1)


class Surroundings:
    """A coarse view of what lies round one face's crop."""

    def __init__(self, photo: Photo, face: Face, in_photo: np.ndarray) -> None:
        self.to_photo = grid_to_photo(face)
        self.native = photo.view(self.to_photo, GRID)
        self.srgb = photo.colours.to_srgb(self.native)
        self._in_photo = in_photo
        self._colours = self.srgb.astype(np.float32)
        self._lightness = channel_mean(self._colours)
        contrast = cv2.morphologyEx(self._lightness, cv2.MORPH_GRADIENT, _NEIGHBOURS)
        self._edges = 50 * contrast / (self._lightness + 48)
        self._bins = _colour_bins(self.srgb)

        # Hair ends before the grid does, so the colours on its rim are evidence of what is not hair.
        edge_distance = cv2.distanceTransform(np.pad(np.ones(GRID[::-1], np.uint8), 1), cv2.DIST_L1, 3)[
            1:-1, 1:-1
        ]
        self._falloff = smoothstep(edge_distance, 1, 14)
        rim = (edge_distance < 8) & (in_photo > 0)
        self._rim_counts = [_RIM_WEIGHT * _count(bins[rim]) for bins in self._bins]

    def carry(self, change: np.ndarray, known: np.ndarray) -> np.ndarray:
        """The change over the whole grid, from its part in the crop: CELLS,CELLS,3, valid where `known`."""
        amount = cv2.blur(channel_mean(np.abs(change)), (3, 3))
        weights = known * self._in_photo[CROP]
        outer = weights * _OUTSIDE_THE_FACE
        typical = float((outer * amount**2).sum() / ((outer * amount).sum() + 1e-3))
        changed = smoothstep(amount, 0.15 * typical + 0.2, 0.5 * typical + 0.5)
        # What lies just inside the border says most about what lies beyond it.
        evidence = 0.6 + 1.9 * (1 - _WELL_INSIDE)
        likeness = self._likeness(evidence * outer * changed, _CAUTION * evidence * weights * (1 - changed))
        confidence = self._joined(outer * changed, weights * (1 - changed), likeness)
        confidence[CROP] += known * (changed - confidence[CROP])
        confidence = cv2.GaussianBlur(confidence, (3, 3), 0.6) * self._falloff
        carried: np.ndarray = per_channel(confidence) * self._recolouring(change, outer * changed)

        # What the prediction misses at the border dies away slowly outside it, so that no line can form.
        missed = _spread((change - carried[CROP]) * per_channel(outer * changed), outer * changed, 0.8)
        missed = cv2.resize(missed[..., :3] / (missed[..., 3:] + 0.1), GRID)
        plausible = smoothstep(likeness, 0.02, 0.25)
        plausible[CROP] += known * (changed - plausible[CROP])
        carried += missed * per_channel(plausible)
        carried[CROP] += per_channel(_WELL_INSIDE * known) * (change - carried[CROP])
        return carried

    def _likeness(self, changed: np.ndarray, unchanged: np.ndarray) -> np.ndarray:
        """For each cell, the share of similar cells that the model changed."""
        total = np.zeros(GRID[::-1], np.float32)
        for bins, rim in zip(self._bins, self._rim_counts, strict=True):
            yes, no = _count(bins[CROP], changed), _count(bins[CROP], unchanged)
            total += (yes / (yes + no + rim + 0.3)).astype(np.float32).take(bins)
        return cv2.GaussianBlur(total / len(self._bins), (3, 3), 0.6)

    def _joined(self, changed: np.ndarray, unchanged: np.ndarray, likeness: np.ndarray) -> np.ndarray:
        """Changed and unchanged cells both flow outwards, so a neck in the hair's colour is still a neck."""
        doubt = 1 - smoothstep(likeness, 0.05, 0.72) * self._in_photo
        hair, rounds = _flow(changed, 1.5 + 70 * doubt**2, BELOW // _STEPS_A_ROUND + 2)
        other, _ = _flow(unchanged, 6 - 4 * doubt + self._edges, rounds)
        lead = smoothstep(np.subtract(hair, other, dtype=np.float32), -40, 100)
        return np.asarray(lead * smoothstep(hair, 0, 150) * smoothstep(likeness, 0.12, 0.5))

    def _recolouring(self, change: np.ndarray, changed: np.ndarray) -> np.ndarray:
        """The change that each cell would get as hair: that of nearby hair, adjusted for lightness."""
        lightness = self._lightness[CROP]
        # Fitted well inside the hair. At its outline, lighter only means less hair.
        inside = cv2.erode(changed, np.ones((5, 5))) + 0.02 * changed
        total = float(inside.sum()) + 1e-3
        mean = float((inside * lightness).sum()) / total
        darkens = float((inside * channel_mean(change)).sum()) < 0
        # Above this a cell is partly background. Lightened, it makes a halo; left light, a tuft.
        highlight = (
            mean
            + 10
            + (3 if darkens else 1.5) * (float((inside * (lightness - mean) ** 2).sum()) / total) ** 0.5
        )
        strands = lightness - cv2.blur(lightness, (3, 3))
        weighted = (inside * strands).ravel()
        slope = (
            weighted @ (change - cv2.blur(change, (3, 3))).reshape(-1, 3) / (weighted @ strands.ravel() + 20)
        )
        lighter = np.minimum(self._lightness, highlight) - mean
        trend = cv2.merge([lighter * one for one in np.clip(slope, -0.9, 1)])

        coverage = 1 - smoothstep(self._lightness, highlight, highlight + 150)
        rest = (change - trend[CROP] * per_channel(coverage[CROP])) * per_channel(changed)
        coarse = _spread(rest, changed * coverage[CROP], 2)
        overall = coarse.sum(axis=(0, 1)) + np.array([0, 0, 0, 1e-3], np.float32)
        nearby = coarse + 0.02 * overall / overall[3]
        return np.asarray(
            (trend + cv2.resize(nearby[..., :3] / nearby[..., 3:], GRID)) * per_channel(coverage)
        )


def _spread(values: np.ndarray, weights: np.ndarray, sigma: float) -> np.ndarray:
    """The crop's weighted values and their weights, blurred over the grid at a quarter of its size."""
    sums = np.zeros((GRID[1] // 4, GRID[0] // 4, 4), np.float32)
    sums[ABOVE // 4 : (ABOVE + CELLS) // 4, SIDE // 4 : (SIDE + CELLS) // 4] = cv2.resize(
        cv2.merge([values, weights]), (CELLS // 4, CELLS // 4), interpolation=cv2.INTER_AREA
    )
    return cv2.GaussianBlur(sums, (0, 0), sigma)


def _flow(seeds: np.ndarray, cost: np.ndarray, max_rounds: int) -> tuple[np.ndarray, int]:
    """What is left of 255 on the cheapest way from a seed in the crop to each cell, and the rounds run."""
    cost = np.minimum(cost, 255).astype(np.uint8)
    reach: np.ndarray = np.zeros_like(cost)
    reach[CROP] = 255 * seeds
    for rounds in range(1, max_rounds):
        before = reach
        for _ in range(_STEPS_A_ROUND):
            reach = cv2.max(reach, cv2.subtract(cv2.dilate(reach, _NEIGHBOURS), cost))
        if np.array_equal(reach, before):
            return reach, rounds + 1
    return reach, max_rounds


def _colour_bins(srgb: np.ndarray) -> list[np.ndarray]:
    """Each cell's bin in several histograms whose edges are shifted, so that their mean is smooth."""
    luma, red, blue = cv2.split(cv2.cvtColor(srgb, cv2.COLOR_RGB2YCrCb).astype(np.float32))
    # The median ignores a lone edge, such as a collar's, and keeps the texture of strands.
    texture = cv2.medianBlur(np.abs(luma - cv2.blur(luma, (3, 3))), 5)
    # Hair keeps its hue from highlight to shadow, while its chroma shrinks with the light.
    chroma_scale = 128 / (luma + 48)
    features = (
        np.sqrt(luma * 255),
        (red - 128) * chroma_scale + 28,
        (blue - 128) * chroma_scale + 56,
        np.log2(texture * chroma_scale + 0.25) + 2,
    )
    all_bins = []
    for shifts in _SHIFTS:
        bins = np.zeros(luma.shape, np.int32)
        for feature, width, shift, count in zip(features, _BIN_WIDTHS, shifts, _BINS.tolist(), strict=True):
            bins = bins * count + np.clip(feature / width + shift, 0, count - 1).astype(np.int32)
        all_bins.append(bins.astype(np.intp))
    return all_bins


def _count(bins: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    return np.bincount(bins.ravel(), None if weights is None else weights.ravel(), int(_BINS.prod()))
