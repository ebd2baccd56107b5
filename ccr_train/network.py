"""CCR's own architecture: convolutions, ReLU and pixel shuffles, with no normalisation over the picture."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccr_runtime.errors import UsageError
from ccr_train.model import Domain, FaceEditor, Maps

Fusion = Literal["full", "attention", "affine", "none"]
_ALWAYS_ATTENDED = -20.0  # a logit whose gate is 1 in FP32
_NO_LATENT = -1.0  # a scale that leaves the shift alone as the target


@dataclass(frozen=True)
class NetworkConfig:
    domains: dict[str, list[str]]
    size: int = 256
    width: int = 32  # channels at half the picture's side; the latent has four times as many
    translator_width: int = 128
    mapper_width: int = 128
    noise_dim: int = 8
    style_dim: int = 64
    fusion: Fusion = "full"  # the others are the paper's ablations, named for the part they keep
    architecture: str = "ccr"

    def __post_init__(self) -> None:
        if self.size < 64 or self.size % 64:
            raise UsageError(f"the picture size must be a multiple of 64, not {self.size}")


def _conv(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=dilation, dilation=dilation)


def _halve(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 4, stride=2, padding=1)


def unit(style: Tensor) -> Tensor:
    style = style.float()
    return style / torch.sqrt((style * style).mean(1, keepdim=True) + 1e-6)


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = _conv(channels, channels)
        self.conv2 = _conv(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.conv2(self.conv1(x).relu())
        return x + branch


class Encoder(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.unshuffle = nn.PixelUnshuffle(2)
        self.stem = _conv(12, width)
        self.down1 = _halve(width, 2 * width)
        self.res1 = Residual(2 * width)
        self.down2 = _halve(2 * width, 4 * width)
        self.res2 = Residual(4 * width)


class Generator(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.res1 = Residual(4 * width)
        self.up1 = _conv(4 * width, 8 * width)
        self.shuffle1 = nn.PixelShuffle(2)
        self.res2 = Residual(2 * width)
        self.up2 = _conv(2 * width, 4 * width)
        self.shuffle2 = nn.PixelShuffle(2)
        self.res3 = Residual(width)
        self.head = _conv(width, 12)
        self.shuffle3 = nn.PixelShuffle(2)


class Mapper(nn.Module):
    def __init__(self, config: NetworkConfig, attributes: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.noise_dim, config.mapper_width)
        self.fc2 = nn.Linear(config.mapper_width, config.style_dim)
        self.hidden_offset = nn.Parameter(torch.randn(attributes, config.mapper_width))
        self.style_offset = nn.Parameter(torch.randn(attributes, config.style_dim))

    def forward(self, noise: Tensor, attribute: Tensor) -> Tensor:
        hidden = (self.fc1(noise) + attribute @ self.hidden_offset).relu()
        return unit(self.fc2(hidden) + attribute @ self.style_offset)


class Extractor(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        widths = [config.width * factor for factor in (1, 2, 3, 4, 4)]
        self.convs = nn.ModuleList([_conv(12, widths[0])])
        self.convs.extend(_conv(widths[i], widths[i + 1], stride=2) for i in range(4))
        self.fc1 = nn.Linear(widths[-1] * (config.size // 64) ** 2, widths[-1])
        self.fc2 = nn.Linear(widths[-1], config.style_dim)

    def forward(self, picture: Tensor) -> Tensor:
        h = functional.pixel_unshuffle(functional.avg_pool2d(picture, 2), 2)
        for conv in self.convs:
            h = functional.leaky_relu(conv(h), 0.2)
        # -1 for the batch keeps shape arithmetic out of the exported graph.
        h = functional.leaky_relu(self.fc1(h.reshape(-1, self.fc1.in_features)), 0.2)
        return unit(self.fc2(h))


class StyleBlock(nn.Module):
    def __init__(self, channels: int, style_dim: int, dilation: int = 1) -> None:
        super().__init__()
        self.conv1 = _conv(channels, channels, dilation=dilation)
        self.conv2 = _conv(channels, channels)
        self.film = nn.Linear(style_dim, 2 * channels)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        scale, shift = self.film(style)[:, :, None, None].chunk(2, dim=1)
        return torch.relu(x + self.conv2((self.conv1(x) * (1 + scale) + shift).relu()))


class Translator(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        latent, width, side = 4 * config.width, config.translator_width, config.size // 8
        self.fusion = config.fusion
        self.stem = _conv(latent, width)
        self.position = nn.Parameter(torch.zeros(1, width, side, side))
        self.pre = StyleBlock(width, config.style_dim)
        self.down = _halve(width, width)
        self.low = nn.ModuleList(StyleBlock(width, config.style_dim, dilation) for dilation in (1, 2, 4))
        self.up = nn.Conv2d(width, 4 * width, 1)
        self.post = nn.ModuleList(StyleBlock(width, config.style_dim) for _ in range(2))
        self.attention = nn.Conv2d(width, 1, 1)
        self.affine = nn.Conv2d(width, 2 * latent, 1)

    def forward(self, latent: Tensor, style: Tensor) -> Maps:
        h = self.pre((self.stem(latent) + self.position).relu(), style)
        low = self.down(h).relu()
        for block in self.low:
            low = block(low, style)
        h = h + functional.pixel_shuffle(self.up(low), 2)
        for block in self.post:
            h = block(h, style)
        attention = self.attention(h)
        scale, shift = self.affine(h).chunk(2, dim=1)
        if self.fusion in ("affine", "none"):
            attention = attention * 0 + _ALWAYS_ATTENDED
        if self.fusion in ("attention", "none"):
            scale = scale * 0 + _NO_LATENT
        return attention, scale, shift


def build(config: NetworkConfig) -> FaceEditor:
    domains = {
        name: Domain(Mapper(config, len(attributes)), Extractor(config), Translator(config))
        for name, attributes in config.domains.items()
    }
    return FaceEditor(config, Encoder(config.width), Generator(config.width), domains)
