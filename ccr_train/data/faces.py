"""A checked data set: every fault in it is found here, before any training starts."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ccr_runtime.errors import CCRError, UsageError
from ccr_runtime.names import check_domains
from ccr_train.data.labels import OTHER, DomainLabels, domain_name, read_domain
from ccr_train.data.pictures import Pixels, cached_stack, face_reader
from ccr_train.data.table import Table

Rows = NDArray[np.intp]
Say = Callable[[str], None]

_LISTED_FAULTS = 20
_HELD_OUT_SHARE = 0.05
_HELD_OUT_PER_CLASS = 100


@dataclass(frozen=True)
class Source:
    data: Path
    labels: Path | None = None
    align_with: Path | None = None  # a bundle, for its face detector
    skip_bad: bool = False


@dataclass(frozen=True)
class FaceSet:
    table: Table
    pixels: Pixels  # N,size,size,3, one per row of the table
    usable: Rows
    domains: dict[str, DomainLabels]

    def rows_of(self, domain: str, attribute: int, among: Rows) -> Rows:
        rows: Rows = among[self.domains[domain].codes[among] == attribute]
        return rows


def read_domains(
    table: Table, specs: Sequence[str], known: Mapping[str, Sequence[str]]
) -> dict[str, DomainLabels]:
    """Labels for each `--domain`. A domain in `known` keeps its spelling and its attributes."""
    spelled = {name.casefold(): name for name in known}
    domains = {}
    for spec in specs:
        name = spelled.get(domain_name(spec).casefold(), domain_name(spec))
        if name in domains:
            raise UsageError(f"--domain {name} is given twice")
        domains[name] = read_domain(table, spec, list(known[name]) if name in known else None)
    check_domains({name: labels.attributes for name, labels in domains.items()})
    return domains


def report_faults(faults: Sequence[str], skip_bad: bool, say: Say) -> None:
    for fault in faults[:_LISTED_FAULTS]:
        say(fault)
    if len(faults) > _LISTED_FAULTS:
        say(f"... and {len(faults) - _LISTED_FAULTS} more")
    if faults and not skip_bad:
        raise CCRError(f"{len(faults)} files are missing or unusable; mend them, or pass --skip-bad")
    if faults:
        say(f"leaving out {len(faults)} missing or unusable files")


def load_faces(
    table: Table, domains: dict[str, DomainLabels], source: Source, size: int, say: Say
) -> FaceSet:
    missing = [f"{table.source}, {fault}" for fault in table.missing]
    if not table.pictures:
        report_faults(missing, True, say)
        raise CCRError(f"none of the pictures in {table.source} is under {source.data}")
    pixels, failures = cached_stack(
        f"faces {table.source.resolve()} {source.data.resolve()} {source.align_with is not None}",
        [(picture,) for picture in table.pictures],
        face_reader(size, source.align_with),
        (size, size, 3),
    )
    report_faults([*missing, *failures.values()], source.skip_bad, say)
    usable = np.setdiff1d(np.arange(len(pixels)), list(failures))
    if not len(usable):
        raise CCRError(f"none of the pictures under {source.data} is usable")
    return FaceSet(table, pixels, usable, domains)


def check_classes(faces: FaceSet, say: Say) -> None:
    """Print each class's size, and refuse one that cannot be both learned and validated."""
    for name, labels in faces.domains.items():
        counts = {a: len(faces.rows_of(name, code, faces.usable)) for code, a in enumerate(labels.attributes)}
        listed = ", ".join(f"{attribute} {count}" for attribute, count in counts.items())
        say(f"{name}: {listed}, none of these or unlabelled {len(faces.usable) - sum(counts.values())}")
        if len(counts) < 2:
            raise CCRError(f"{name} has only the attribute {listed}; a domain needs at least two")
        for attribute, count in counts.items():
            if count < 2:
                raise CCRError(
                    f"{name}={attribute} has {count} usable faces; each attribute needs at least 2"
                )


def split(faces: FaceSet) -> tuple[Rows, Rows]:
    """Rows to train on, and rows held out: some of every class, chosen by a hash of the file's name."""
    keys = [zlib.crc32(faces.table.pictures[row].name.encode(errors="replace")) for row in faces.usable]
    shuffled = faces.usable[np.argsort(keys, kind="stable")]
    classes = [
        faces.rows_of(name, code, shuffled)
        for name, labels in faces.domains.items()
        for code in [*range(len(labels.attributes)), OTHER]
    ]
    held_out = np.zeros(len(faces.pixels), bool)
    for rows in classes or [shuffled]:
        held_out[rows[: int(np.clip(len(rows) * _HELD_OUT_SHARE, 1, _HELD_OUT_PER_CLASS))]] = True
    training = ~held_out
    for rows in classes or [shuffled]:
        if not training[rows].any():  # a class so small that one face must serve in both
            training[rows[-1:]] = True
    return faces.usable[training[faces.usable]], shuffled[held_out[shuffled]]
