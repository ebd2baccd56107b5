"""The arithmetic of Winograd convolutions (Lavin and Gray, 2016), with no ONNX in it.

A tile of 4x4 outputs of a 3x3 convolution takes 36 products per pair of channels, where the direct way
takes 144. A stride of 2 becomes a stride of 1 over four times the channels, and a dilation spreads the tile.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5)  # and infinity; -1/2 rounds better than the usual -2


class Transforms(NamedTuple):
    """Matrices over flattened squares: outputs = output @ ((kernel @ taps) * (input @ patch))."""

    input: np.ndarray
    kernel: np.ndarray
    output: np.ndarray


def transforms(tile: int, taps: int) -> Transforms:
    """Toom-Cook interpolation, for `tile` x `tile` outputs of a kernel of `taps` x `taps`."""
    span = tile + taps - 1

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: span - 1], terms, increasing=True), np.eye(terms)[-1]])

    lines = np.linalg.inv(evaluation(span)).T, evaluation(taps), evaluation(tile).T
    return Transforms(*(np.kron(line, line).round(12).astype(np.float32) for line in lines))


@dataclass(frozen=True)
class Tiling:
    """How a square convolution's output is cut into tiles."""

    side: int  # of the output
    kernel: int
    stride: int
    dilation: int
    padding: int
    tile: int = 4  # outputs along each side

    @property
    def taps(self) -> int:
        return self.kernel // self.stride

    @property
    def starts(self) -> np.ndarray:
        """The first output of each tile, along one axis."""
        outputs = np.arange(self.side)
        return outputs[outputs % (self.tile * self.dilation) < self.dilation]

    @property
    def count(self) -> int:
        return len(self.starts) ** 2

    def patches(self, index: np.ndarray, outside: int) -> np.ndarray:
        """From each input pixel's row, the rows that tiles read: (position in the patch, tile, phase)."""
        steps, phases = np.arange(self.tile + self.taps - 1) * self.dilation, np.arange(self.stride)
        line = (steps[:, None, None] + self.starts[:, None]) * self.stride + phases
        padded = np.pad(index, (self.padding, line.max()), constant_values=outside)
        rows: np.ndarray = padded[line[:, None, :, None, :, None], line[None, :, None, :, None, :]]
        return rows.reshape(len(steps) ** 2, self.count, self.stride**2)

    def outputs(self) -> tuple[np.ndarray, np.ndarray]:
        """For each output pixel, its tile and its position in that tile."""
        block, within = np.divmod(np.arange(self.side), self.tile * self.dilation)
        position, phase = np.divmod(within, self.dilation)
        tile = block * self.dilation + phase
        return tile[:, None] * len(self.starts) + tile, position[:, None] * self.tile + position

    def arrange(self, weight: np.ndarray) -> np.ndarray:
        """Out,in,kernel,kernel -> (phase and input channel, tap, output channel)."""
        split = weight.reshape(*weight.shape[:2], self.taps, self.stride, self.taps, self.stride)
        return split.transpose(3, 5, 1, 2, 4, 0).reshape(-1, self.taps**2, len(weight))
