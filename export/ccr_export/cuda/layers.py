"""What a graph is lowered to: a short list of convolutions, each with all that folds into it."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Tensor:
    """A channels-last activation. `port` names it if it is one of the pipeline's buffers."""

    height: int
    width: int
    channels: int
    dtype: str = "fp16"
    port: str | None = None


@dataclass(eq=False)
class Layer:
    """A convolution; a linear layer is one on a 1x1 picture. The fields after `out` apply in order."""

    source: Tensor
    weight: np.ndarray  # float32: out, y, x, in
    bias: np.ndarray
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    out: Tensor = field(init=False)
    scale: "Columns | None" = None
    shift: "Columns | None" = None
    shuffle: bool = False
    residual: Tensor | np.ndarray | None = None  # an array is H,W,C and serves every face
    slope: float | None = None
    unit_epsilon: float | None = None

    def __post_init__(self) -> None:
        self.out = Tensor(*self.grid, len(self.weight))

    @property
    def grid(self) -> tuple[int, int]:
        """The output's height and width before any pixel shuffle."""
        reach = self.dilation * (self.weight.shape[1] - 1) + 1 - 2 * self.padding
        return (self.source.height - reach) // self.stride + 1, (self.source.width - reach) // self.stride + 1

    def is_open_from(self, part: str) -> bool:
        """Whether `part` and all that would apply after it are still unused."""
        parts = ["scale", "shift", "shuffle", "residual", "slope", "unit_epsilon"]
        values = [getattr(self, name) for name in parts[parts.index(part) :]]
        return all(value is None or value is False for value in values)


@dataclass(eq=False)
class Columns:
    """Some of a layer's output channels."""

    layer: Layer
    start: int
    count: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.count)


@dataclass(eq=False)
class Projection:
    """A translator's last 1x1 convolutions, which run inside the fusion."""

    source: Tensor
    weight: np.ndarray  # the scale's rows, the shift's, then the attention's one
    bias: np.ndarray


Operation = Layer | Projection
