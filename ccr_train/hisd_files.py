"""Reading HiSD's two files, a YAML config and a pickle of tensors, without running anything in them."""

import re
import warnings
from pathlib import Path
from typing import Annotated

import msgspec
import torch
import yaml
from msgspec import Meta, Struct
from torch import Tensor

from ccr_runtime.errors import BundleError, UsageError, first_line
from ccr_runtime.manifest import Extent
from ccr_runtime.names import check_domains
from ccr_train.hisd import HisdConfig

MAX_CONFIG_BYTES = 1 << 20

Channels = Annotated[list[Extent], Meta(min_length=1, max_length=256)]


class _Stack(Struct):
    channels: Channels


class _Mappers(Struct):
    pre_channels: Channels
    post_channels: Channels


class _Attribute(Struct):
    name: str


class _Tag(Struct):
    name: str
    attributes: list[_Attribute]


class _Config(Struct):
    new_size: Extent
    noise_dim: Extent
    style_dim: Extent
    encoder: _Stack
    decoder: _Stack
    translators: _Stack
    extractors: _Stack
    mappers: _Mappers
    tags: Annotated[list[_Tag], Meta(min_length=1)]


def read_config(path: Path) -> HisdConfig:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise BundleError(f"{path} is too large to be a HiSD config; --config takes the YAML file")
    try:
        # This loader builds no objects and keeps values as text, so an attribute named `no` is not False.
        config = msgspec.convert(yaml.load(path.read_bytes(), yaml.BaseLoader), _Config, strict=False)
        domains = {
            re.sub(r"[^\w-]+", "_", tag.name.strip()): [attribute.name for attribute in tag.attributes]
            for tag in config.tags
        }
        if len(domains) < len(config.tags):
            raise UsageError("two tags have the same name")
        check_domains(domains)
        return HisdConfig(
            domains,
            size=config.new_size,
            noise_dim=config.noise_dim,
            style_dim=config.style_dim,
            encoder=config.encoder.channels,
            generator=config.decoder.channels,
            translator=config.translators.channels,
            extractor=config.extractors.channels,
            mapper_shared=config.mappers.pre_channels,
            mapper_per_attribute=config.mappers.post_channels,
        )
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError, UsageError) as error:
        raise BundleError(
            f"{path} is not a usable HiSD config: {' '.join(str(error).split())[:300]}"
        ) from error


def read_generator(path: Path) -> dict[str, Tensor]:
    """The averaged weights, which are the ones that HiSD tests with."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise anything
            if code := re.search(r"GLOBAL ([\w.]+)", str(error)):
                raise BundleError(
                    f"{path} holds code ({code[1]}) and was not run; a HiSD checkpoint holds only tensors"
                ) from error
            reason = "" if "weights_only" in str(error) else f" ({first_line(error).split('. ')[0]})"
            raise BundleError(f"{path} is cut or is not a PyTorch checkpoint{reason}") from error
    parts = content if isinstance(content, dict) else {}
    weights = parts.get("gen_test")
    if isinstance(weights, dict) and all(isinstance(tensor, Tensor) for tensor in weights.values()):
        return weights
    if any(isinstance(part, dict) and "param_groups" in part for part in parts.values()):
        raise BundleError(f"{path} holds an optimiser's state; give the generator, gen_*.pt")
    if "dis" in parts:
        raise BundleError(f"{path} holds the discriminator; give the generator, gen_*.pt")
    raise BundleError(f"{path} has no `gen_test` weights, so it is not a HiSD generator (gen_*.pt)")
