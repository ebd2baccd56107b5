"""The architecture that imported HiSD models (Li et al., CVPR 2021) run as.

It computes what HiSD computes with less arithmetic: `hisd_import` folds each pooling, each upsampling and
each constant factor into the weights beside it.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccr_runtime.errors import UsageError
from ccr_train.model import Domain, FaceEditor, Maps

_EPSILON = 1e-5


@dataclass(frozen=True)
class HisdConfig:
    domains: dict[str, list[str]]
    size: int
    noise_dim: int
    style_dim: int
    encoder: list[int]  # this and the rest: the channels before, between and after the blocks
    generator: list[int]
    translator: list[int]
    extractor: list[int]
    mapper_shared: list[int]
    mapper_per_attribute: list[int]
    architecture: str = "hisd"

    def __post_init__(self) -> None:
        step = 2 ** (len(self.encoder) - 1)
        if len(self.generator) != len(self.encoder) or self.generator[0] != self.encoder[-1]:
            raise UsageError("the decoder must start from the encoder's last channels, with as many blocks")
        if self.mapper_shared[-1] != self.mapper_per_attribute[0]:
            raise UsageError("the mappers' post_channels must start from the last of their pre_channels")
        smallest = max(2 * step, 2 ** (len(self.extractor) - 1))
        if self.size % step or self.size < smallest:
            raise UsageError(f"the picture size must be a multiple of {step}, and at least {smallest}")


def _activate(x: Tensor) -> Tensor:
    return functional.leaky_relu(x, 0.2)


def _mean(x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True)


def normalise(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    """(x - mean) / (unbiased std + epsilon) * gain + bias, in FP32 whatever the type of `x`."""
    pixels = x.shape[2] * x.shape[3]
    wide = x.float()
    # Measured from one of its own pixels, a flat map is exactly 0. A rounded mean would leave a residue,
    # which the division blows up, and differently in every library.
    offset = wide - wide[:, :, :1, :1]
    mean = _mean(offset)
    deviation = offset - mean
    factor = gain.float() / (torch.sqrt(_mean(deviation * deviation) * (pixels / (pixels - 1))) + _EPSILON)
    return (offset * factor + (bias.float() - mean * factor)).to(x.dtype)


class Norm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, channels, 1, 1))
        self.bias = nn.Parameter(torch.zeros(1, channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return normalise(x, self.weight, self.bias)


class StyleNorm(nn.Module):
    def __init__(self, channels: int, style_dim: int) -> None:
        super().__init__()
        self.bias = nn.Linear(style_dim, channels)
        self.gain = nn.Linear(style_dim, channels)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        return normalise(x, self.gain(style)[:, :, None, None], self.bias(style)[:, :, None, None])


class DownBlock(nn.Module):
    """`conv1` is a 3x3 convolution and the pooling after it, as one 4x4 with a stride of 2."""

    def __init__(self, inputs: int, outputs: int, normalised: bool) -> None:
        super().__init__()
        self.norm1 = Norm(inputs) if normalised else nn.Identity()
        self.conv1 = nn.Conv2d(inputs, inputs, 4, stride=2, padding=1, bias=not normalised)
        self.norm2 = Norm(inputs) if normalised else nn.Identity()
        self.conv2 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.conv2(_activate(self.norm2(self.conv1(_activate(self.norm1(x))))))
        shortcut: Tensor = self.shortcut(functional.avg_pool2d(x, 2))
        return shortcut + branch


class UpBlock(nn.Module):
    """`conv1` is the upsampling and the 3x3 convolution after it: each 2x2 of inputs gives 2x2 outputs."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1 = Norm(inputs)
        self.conv1 = nn.Conv2d(inputs, 4 * outputs, 2, padding=1, bias=False)
        self.norm2 = Norm(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        larger = functional.pixel_shuffle(self.conv1(_activate(self.norm1(x))), 2)[:, :, 1:-1, 1:-1]
        branch: Tensor = self.conv2(_activate(self.norm2(larger)))
        shortcut: Tensor = functional.interpolate(self.shortcut(x), scale_factor=2.0)
        return shortcut + branch


class StyleBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, style_dim: int) -> None:
        super().__init__()
        self.norm1 = StyleNorm(inputs, style_dim)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.norm2 = StyleNorm(outputs, style_dim)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, bias=False)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        hidden = self.conv1(_activate(self.norm1(x, style)))
        branch: Tensor = self.conv2(_activate(self.norm2(hidden, style)))
        shortcut: Tensor = self.shortcut(x)
        return shortcut + branch


def _descent(channels: list[int], normalised: bool) -> nn.Sequential:
    blocks = (DownBlock(*pair, normalised) for pair in pairwise(channels))
    return nn.Sequential(nn.Conv2d(3, channels[0], 1), *blocks)


class Extractor(nn.Module):
    def __init__(self, config: HisdConfig) -> None:
        super().__init__()
        self.trunk = _descent(config.extractor, normalised=False)
        self.head = nn.Linear(config.extractor[-1], config.style_dim)

    def forward(self, picture: Tensor) -> Tensor:
        style: Tensor = self.head(self.trunk(picture).float().mean((2, 3)).to(picture.dtype))
        return style


def _rectified(widths: list[int]) -> list[nn.Module]:
    return [layer for pair in pairwise(widths) for layer in (nn.ReLU(), nn.Linear(*pair))]


class Mapper(nn.Module):
    def __init__(self, config: HisdConfig, attributes: int) -> None:
        super().__init__()
        shared, own = config.mapper_shared, config.mapper_per_attribute
        self.shared = nn.Sequential(nn.Linear(config.noise_dim, shared[0]), *_rectified(shared))
        self.heads = nn.ModuleList(
            nn.Sequential(*_rectified(own), nn.Linear(own[-1], config.style_dim)) for _ in range(attributes)
        )

    def forward(self, noise: Tensor, attribute: Tensor) -> Tensor:
        hidden = self.shared(noise)
        return (torch.stack([head(hidden) for head in self.heads], dim=1) * attribute[:, :, None]).sum(1)


class Translator(nn.Module):
    """HiSD's g * f + (1 - g) * z is the fusion with a gate per channel, a scale of -1 and f as the shift."""

    def __init__(self, config: HisdConfig) -> None:
        super().__init__()
        latent, channels = config.encoder[-1], config.translator
        self.stem = nn.Conv2d(latent, channels[0], 1)
        self.blocks = nn.ModuleList(StyleBlock(*pair, config.style_dim) for pair in pairwise(channels))
        self.attention = nn.Conv2d(channels[-1], latent, 1)
        self.scale = nn.Conv2d(channels[-1], 1, 1)  # a constant, which takes its batch size from `h`
        self.shift = nn.Conv2d(channels[-1], latent, 1)

    def forward(self, latent: Tensor, style: Tensor) -> Maps:
        h = self.stem(latent)
        for block in self.blocks:
            h = block(h, style)
        return self.attention(h), self.scale(h), self.shift(h)


def build(config: HisdConfig) -> FaceEditor:
    domains = {
        name: Domain(Mapper(config, len(attributes)), Extractor(config), Translator(config))
        for name, attributes in config.domains.items()
    }
    blocks = (UpBlock(*pair) for pair in pairwise(config.generator))
    generator = nn.Sequential(*blocks, nn.Conv2d(config.generator[-1], 3, 1))
    return FaceEditor(config, _descent(config.encoder, normalised=True), generator, domains)
