"""A checkpoint -> a verified bundle."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

import torch
from torch import nn

from ccr_export.builds import Report
from ccr_export.detector import detector_files
from ccr_export.graphs import describe_ports, to_onnx
from ccr_export.reference import Reference
from ccr_export.targets import Targets, build_targets, runnable_backends
from ccr_export.verify import Scores, TrueFp16, Verifier
from ccr_export.writer import BundleWriter, editing
from ccr_runtime.bundle import Bundle
from ccr_runtime.errors import BundleError
from ccr_runtime.manifest import (
    ENCODER,
    GENERATOR,
    Domain,
    Engine,
    Manifest,
    Precision,
    Weights,
    domain_engines,
)
from ccr_runtime.names import find_name
from ccr_runtime.probe import check_once
from ccr_train.checkpoint import Checkpoint, fingerprint


def export(
    checkpoint: Checkpoint,
    folder: Path,
    domains: Sequence[str] | None,
    precision: Precision,
    targets: Targets,
    report: Report,
) -> tuple[Bundle, dict[str, Scores]]:
    """Add `domains` (None for all) to the bundle. Return it with each checked backend's scores."""
    known = checkpoint.model.config.domains
    wanted = known if domains is None else {find_name(name, known, "domain") for name in domains}
    chosen = [name for name in known if name in wanted]
    with _one_torch_thread(), editing(folder) as writer:
        reference = Reference(checkpoint.model)
        kept = _kept_manifest(writer, checkpoint, precision, chosen, everything=domains is None)
        manifest = _write_sources(writer, checkpoint, reference, precision, chosen, kept, report)
        bundle = Bundle(folder, manifest)
        bundle.check_sources()  # files kept from the earlier bundle may have been damaged since
        bundle = build_targets(writer, bundle, targets, report)
        verifier = Verifier(reference, chosen, report)
        scores = {}
        if precision == "fp16":
            report("checking in FP16 arithmetic")
            scores["FP16"] = verifier.verify(TrueFp16(bundle))
        for name, backend in runnable_backends(bundle, report):
            report(f"checking on {name}")
            with closing(backend):
                scores[name] = verifier.verify(backend)
                check_once(backend, bundle)  # proves the stored probe, and spares the first load here
        writer.commit(bundle.manifest)
    return bundle, scores


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """The checks run side by side instead: spinning thread pools slow tenfold on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _weights(checkpoint: Checkpoint, module: nn.Module) -> Weights:
    provenance = checkpoint.provenance
    return Weights(fingerprint(module.state_dict()), provenance.origin, provenance.licence)


def shared_weights(checkpoint: Checkpoint) -> Weights:
    return _weights(checkpoint, nn.ModuleList([checkpoint.model.encoder, checkpoint.model.generator]))


def _kept_manifest(
    writer: BundleWriter, checkpoint: Checkpoint, precision: Precision, chosen: list[str], everything: bool
) -> Manifest | None:
    """The manifest to add to, or None when the export replaces all that the bundle holds."""
    previous = writer.previous
    if previous is None or (everything and not _other_domains(previous, chosen)):
        return None
    if (
        previous.weights.sha256 != shared_weights(checkpoint).sha256
        or previous.size != checkpoint.model.config.size
    ):
        raise BundleError(
            f"{', '.join(chosen)}: trained on another E and G than those in {writer.folder}; "
            "choose another --out"
        )
    if previous.precision != precision:
        remedy = "add --fp16" if previous.precision == "fp16" else "drop --fp16"
        raise BundleError(
            f"{writer.folder} is an {previous.precision.upper()} bundle; {remedy} or choose another --out"
        )
    return previous


def _other_domains(manifest: Manifest, chosen: list[str]) -> list[str]:
    replaced = {name.casefold() for name in chosen}
    return [name for name in manifest.order if name.casefold() not in replaced]


def _write_sources(
    writer: BundleWriter,
    checkpoint: Checkpoint,
    reference: Reference,
    precision: Precision,
    chosen: list[str],
    kept: Manifest | None,
    report: Report,
) -> Manifest:
    model = checkpoint.model
    others = _other_domains(kept, chosen) if kept else []
    domains = {name: kept.domains[name] for name in others} if kept else {}
    shared = [ENCODER, GENERATOR]
    fresh = [*([] if kept else shared), *(name for domain in chosen for name in domain_engines(domain))]
    report(f"exporting {len(fresh)} ONNX graphs")
    engines = dict(kept.engines) if kept else {}
    for name, graph in to_onnx(
        model.config, {name: reference.parts[name] for name in fresh}, precision
    ).items():
        engines[name] = Engine(writer.add(f"{name}.onnx", graph.SerializeToString()), *describe_ports(graph))
    for name in chosen:
        probe = writer.add(f"probes/{name}.npz", reference.domain_probe(name))
        domains[name] = Domain(
            tuple(model.config.domains[name]), _weights(checkpoint, model.domain(name)), probe
        )

    # Adding a domain must not reorder those that were there: stored recipes would then look different.
    earlier = [name for name in kept.order if name in domains] if kept else []
    order = [name for name in model.config.domains if name in domains]
    if [name for name in order if name in earlier] != earlier:
        order = earlier + [name for name in order if name not in earlier]

    if kept:
        weights, shared_probe, detector = kept.weights, kept.probe, kept.detector
    else:
        weights = shared_weights(checkpoint)
        shared_probe = writer.add("probes/shared.npz", reference.shared_probe())
        detector = {
            name: writer.add(f"detector/{name}.onnx", graph) for name, graph in detector_files().items()
        }
    try:
        return Manifest(
            size=model.config.size,
            precision=precision,
            weights=weights,
            order=tuple(order),
            domains={name: domains[name] for name in order},
            engines={name: engines[name] for name in (*shared, *chain(*map(domain_engines, order)))},
            probe=shared_probe,
            detector=detector,
            builds=writer.previous.builds if writer.previous else (),
        )
    except ValueError as error:
        raise BundleError(f"{', '.join(chosen)} cannot join {writer.folder}: {error}") from error
