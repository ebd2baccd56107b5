"""The interface that every architecture has, and that the exporter and the benchmarks rely on."""

from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from ccr_runtime.errors import UsageError
from ccr_runtime.names import check_domains

Maps = tuple[Tensor, Tensor, Tensor]
"""Attention logits, scale and shift. Each is N,C,h,w like the latent, or N,1,h,w."""


class Config(Protocol):
    """A frozen dataclass of JSON values, with at least these fields."""

    @property
    def architecture(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def noise_dim(self) -> int: ...
    @property
    def style_dim(self) -> int: ...
    @property
    def domains(self) -> dict[str, list[str]]:
        """Each domain's attributes. Canvases apply the domains in this order."""


@dataclass(frozen=True)
class Provenance:
    origin: str
    licence: str


def fuse(latent: Tensor, maps: Maps, strength: float | Tensor = 1.0) -> Tensor:
    """The attention-affine fusion, differentiable. `ccr_runtime.fusion.fuse` defines it."""
    attention, scale, shift = maps
    return latent + strength * torch.sigmoid(-attention) * (scale * latent + shift)


class Domain(nn.Module):
    """One domain's three parts.

    mapper (FM):    noise N,noise_dim and a one-hot attribute N,A -> style N,style_dim
    extractor (BM): picture N,3,size,size in [-1, 1] -> style
    translator:     latent and style -> `Maps`
    """

    def __init__(self, mapper: nn.Module, extractor: nn.Module, translator: nn.Module) -> None:
        super().__init__()
        self.mapper = mapper
        self.extractor = extractor
        self.translator = translator

    def forward(self, latent: Tensor, style: Tensor, strength: float | Tensor = 1.0) -> Tensor:
        return fuse(latent, self.translator(latent, style), strength)


class FaceEditor(nn.Module):
    """A shared encoder and generator, and independent domains between them."""

    def __init__(
        self, config: Config, encoder: nn.Module, generator: nn.Module, domains: dict[str, Domain]
    ) -> None:
        super().__init__()
        check_domains(config.domains)
        self.config = config
        self.encoder = encoder
        self.generator = generator
        try:
            self.domains = nn.ModuleDict(domains)
        except KeyError as error:
            raise UsageError(f"PyTorch reserves this domain name; choose another ({error})") from error

    def domain(self, name: str) -> Domain:
        return cast(Domain, self.domains[name])


def to_tensor(faces: Tensor) -> Tensor:
    """uint8 N,H,W,3 -> float N,3,H,W in [-1, 1]."""
    return faces.permute(0, 3, 1, 2).float() / 127.5 - 1


def to_faces(pictures: Tensor) -> Tensor:
    """float N,3,H,W in [-1, 1] -> uint8 N,H,W,3."""
    return ((pictures.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)
