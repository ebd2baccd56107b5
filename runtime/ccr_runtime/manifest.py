"""The schema of a bundle's manifest.json."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ccr_runtime.errors import BundleError
from ccr_runtime.names import check_domains

FORMAT = "ccr-bundle"
FORMAT_VERSION = 1

ENCODER = "E"
GENERATOR = "G"
GLUE = "glue"  # the kernels between engines, which belong to no engine

# No part starts with a dot or a slash, so no path can climb out of the folder.
RelativePath = Annotated[str, Meta(pattern=r"\A\w[\w.-]*(/\w[\w.-]*)*\Z", max_length=240)]
Sha256 = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Extent = Annotated[int, Meta(ge=1, le=8192)]
Precision = Literal["fp16", "fp32"]


def mapper(domain: str) -> str:
    return f"{domain}.FM.mapper"


def extractor(domain: str) -> str:
    return f"{domain}.BM.extractor"


def translator(domain: str) -> str:
    return f"{domain}.translator"


def domain_engines(domain: str) -> tuple[str, str, str]:
    return mapper(domain), extractor(domain), translator(domain)


class FileRef(Struct, frozen=True):
    path: RelativePath
    sha256: Sha256


class Port(Struct, frozen=True):
    """An engine's input or output. The shape leaves out the batch, which comes first."""

    name: str
    dtype: Literal["float16", "float32"]
    shape: tuple[Extent, ...]


class Engine(Struct, frozen=True):
    onnx: FileRef
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


class Build(Struct, frozen=True):
    """An engine's ONNX, prepared for one target. It is stale unless every field but `file` matches."""

    target: str
    engine: str
    source_sha256: str
    library: str
    device: str
    file: FileRef


class Weights(Struct, frozen=True):
    sha256: Sha256
    origin: str
    licence: str


class Domain(Struct, frozen=True):
    attributes: tuple[str, ...]
    weights: Weights
    probe: FileRef


class Manifest(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = FORMAT_VERSION
    size: Extent
    precision: Precision
    weights: Weights  # of E and G
    order: tuple[str, ...]
    domains: dict[str, Domain]
    engines: dict[str, Engine]
    probe: FileRef
    detector: dict[str, FileRef]
    builds: tuple[Build, ...]

    def __post_init__(self) -> None:
        check_domains({name: domain.attributes for name, domain in self.domains.items()})
        if not self.order or sorted(self.order) != sorted(self.domains):
            raise ValueError("`order` must list each domain once")
        if {name: _signature(engine) for name, engine in self.engines.items()} != self._expected_signatures():
            raise ValueError("the engines do not fit each other, the size or the domains")

    def _expected_signatures(self) -> dict[str, object]:
        """GPU buffers are sized from these shapes, so they must agree from engine to engine."""
        try:
            picture = ("picture", (3, self.size, self.size))
            latent, style = ("latent", self.latent_shape), ("style", (self.style_dim,))
            expected: dict[str, object] = {ENCODER: ([picture], [latent]), GENERATOR: ([latent], [picture])}
            for name, domain in self.domains.items():
                choice = [("noise", (self.noise_dim,)), ("attribute", (len(domain.attributes),))]
                ports = self.engines[translator(self.order[0])].outputs
                maps = [
                    (label, (1 if port.shape[0] == 1 else self.latent_shape[0], *self.latent_shape[1:]))
                    for label, port in zip(("attention", "scale", "shift"), ports, strict=True)
                ]
                expected[mapper(name)] = (choice, [style])
                expected[extractor(name)] = ([picture], [style])
                expected[translator(name)] = ([latent, style], maps)
        except LookupError as error:
            raise ValueError(f"an engine or one of its ports is missing ({error})") from error
        return expected

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return self.engines[ENCODER].outputs[0].shape

    @property
    def noise_dim(self) -> int:
        return self.engines[mapper(self.order[0])].inputs[0].shape[0]

    @property
    def style_dim(self) -> int:
        return self.engines[mapper(self.order[0])].outputs[0].shape[0]

    def source_files(self) -> Iterator[FileRef]:
        """Every file but the builds, which can be made again from these."""
        yield from (engine.onnx for engine in self.engines.values())
        yield self.probe
        yield from (domain.probe for domain in self.domains.values())
        yield from self.detector.values()


def _signature(engine: Engine) -> object:
    return tuple([(port.name, port.shape) for port in ports] for ports in (engine.inputs, engine.outputs))


class NewerFormatError(BundleError):
    pass


class _Header(Struct):
    format: object = None
    version: object = None


def parse_manifest(content: bytes, where: object) -> Manifest:
    try:
        text = content.decode("utf-8-sig")
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise BundleError(f"{where} is not the manifest of a CCR bundle")
        if header.version != FORMAT_VERSION:
            raise NewerFormatError(f"{where} has format version {header.version!r}; upgrade CCR to open it")
        return msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BundleError(f"{where} is damaged ({error}); copy or export the bundle again") from error


def format_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
