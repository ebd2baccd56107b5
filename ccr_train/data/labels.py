"""Turns a table's columns into one attribute per face and domain, as `--domain` describes."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ccr_runtime.errors import UsageError
from ccr_runtime.names import check_domains
from ccr_train.data.table import Table, fold

UNKNOWN = -1  # no label, or two that contradict each other
OTHER = -2  # known to have none of the domain's attributes, like grey hair
BINARY = ["without", "with"]
PAPER_DOMAINS = ["hair", "bangs", "glasses"]

_CELEBA = {
    "hair": "black:Black_Hair,blond:Blond_Hair,brown:Brown_Hair",
    "glasses": "Eyeglasses",
    "smile": "Smiling",
    "beard": "with:-No_Beard,without:No_Beard",
    "makeup": "Heavy_Makeup",
}
_YES = {"yes", "y", "true", "t", "x", "with", "✓", "✔", "ja", "wahr", "oui", "vrai", "sí", "verdadero"}
_NO = {"no", "n", "false", "f", "without", "nein", "falsch", "non", "faux", "falso"}
_BLANK = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-", "–", "—", "unknown"}  # noqa: RUF001
_NUMBER = re.compile(r"'?([-+−]?[01])(?:[.,]0+)?(?:e\+?0+)?")  # noqa: RUF001
_MAX_ATTRIBUTES = 64

Codes = NDArray[np.int64]


@dataclass(frozen=True)
class DomainLabels:
    spec: str
    attributes: list[str]
    codes: Codes  # per face: an index into `attributes`, UNKNOWN or OTHER


def default_domains(table: Table) -> list[str]:
    """The folders of a DOMAIN/ATTRIBUTE layout. For a label file, the paper's three."""
    folders = [heading for heading, _ in table.columns if heading] if table.source.is_dir() else []
    usual = [name for name in PAPER_DOMAINS if name in folders]
    return list(dict.fromkeys([*usual, *folders])) or PAPER_DOMAINS


def domain_name(spec: str) -> str:
    return spec.partition("=")[0].strip()


def read_domain(table: Table, spec: str, attributes: list[str] | None = None) -> DomainLabels:
    """`spec` is NAME, NAME=COLUMN or NAME=ATTRIBUTE:COLUMN,...

    `attributes` are those of a model that already has the domain, whose order the codes must follow.
    """
    name, source = domain_name(spec), spec.partition("=")[2].strip()
    if not source:
        has_column = any(_key(heading) == _key(name) for heading, _ in table.columns)
        if has_column:
            source = name
        elif table.source.is_dir():
            # With folders of folders, the first level names domains and cannot be taken for attributes.
            source = name if any(heading for heading, _ in table.columns) else ""
        else:
            usual = _CELEBA.get(name.casefold(), name)
            first = _key(usual.rpartition(":")[2])
            source = usual if any(_key(heading) == first for heading, _ in table.columns) else name
    if ":" in source:
        found, codes = _from_flags(table, source)
    else:
        found, codes = _from_column(table, source)
    if sorted(found) == sorted(BINARY):
        attributes = attributes or BINARY
    check_domains({name: attributes or found})
    if attributes is None:
        return DomainLabels(spec, found, codes)
    known = {_key(attribute): code for code, attribute in enumerate(attributes)}
    if not any(_key(attribute) in known for attribute in found):
        raise UsageError(
            f"the model's {name} is {', '.join(attributes)}, but {table.source} gives {', '.join(found)}"
        )
    # The last two entries keep OTHER and UNKNOWN, which index from the end.
    renumbered = np.array([*(known.get(_key(attribute), OTHER) for attribute in found), OTHER, UNKNOWN])
    return DomainLabels(spec, attributes, renumbered[codes])


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", _word(name))


def _word(cell: str) -> str:
    return fold(unicodedata.normalize("NFKC", cell)).removesuffix(".")


def _column(table: Table, heading: str) -> list[str]:
    found = [cells for name, cells in table.columns if _key(name) == _key(heading)]
    if not found:
        headings = ", ".join(name for name, _ in table.columns if name)
        raise UsageError(
            f"{table.source} has no column {heading!r}; pass --domain NAME=COLUMN with one of: {headings}"
        )
    if any(cells != found[0] for cells in found):
        raise UsageError(f"{table.source} has two different columns named {heading!r}")
    return found[0]


def _flag(cell: str) -> int | None:
    """1, 0 or UNKNOWN; None for a cell that is no kind of yes or no."""
    word = _word(cell)
    if number := _NUMBER.fullmatch(word):
        return int(number[1] in ("1", "+1"))
    return 1 if word in _YES else 0 if word in _NO else UNKNOWN if word in _BLANK else None


def _place(table: Table, row: int) -> str:
    return f"{table.source}, line {table.lines[row]}" if table.lines[row] else str(table.pictures[row])


def read_flags(table: Table, heading: str) -> Codes:
    cells = _column(table, heading)
    meaning = {cell: _flag(cell) for cell in dict.fromkeys(cells)}
    for cell, flag in meaning.items():
        if flag is None:
            where = _place(table, cells.index(cell))
            raise UsageError(f"{where}: {heading} is {cell!r}, where yes or no (1, or 0 or -1) belongs")
    numbers = {number[1].lstrip("+") for cell in meaning if (number := _NUMBER.fullmatch(_word(cell)))}
    if "0" in numbers and numbers - {"0", "1"}:
        raise UsageError(
            f"{table.source}: {heading} has both 0 and -1, and either could mean no; leave unknowns empty"
        )
    if 0 not in meaning.values():
        meaning[""] = 0  # a column of ticks
    return np.array([meaning[cell] for cell in cells], np.int64)


def _from_flags(table: Table, source: str) -> tuple[list[str], Codes]:
    names, columns = [], []
    for entry in source.split(","):
        attribute, _, heading = (part.strip() for part in entry.partition(":"))
        if not heading:
            raise UsageError(f"write each attribute as ATTRIBUTE:COLUMN, not {entry!r}")
        flags = read_flags(table, heading.removeprefix("-"))
        names.append(attribute)
        columns.append(np.where(flags == UNKNOWN, UNKNOWN, 1 - flags) if heading[0] == "-" else flags)
    stacked = np.stack(columns)
    codes = np.where((stacked == 1).sum(0) == 1, stacked.argmax(0), UNKNOWN)
    return names, np.where((stacked == 0).all(0), OTHER, codes)


def _from_column(table: Table, heading: str) -> tuple[list[str], Codes]:
    cells = _column(table, heading)
    flags = {cell: _flag(cell) for cell in dict.fromkeys(cells)}
    words = {cell: _key(cell) for cell, flag in flags.items() if flag != UNKNOWN}
    # With mostly yes and no, an odd word is a slip to report, not a third attribute.
    if 2 * sum(flags[cell] is None for cell in cells) <= sum(flags[cell] in (0, 1) for cell in cells):
        return BINARY, read_flags(table, heading)
    names = sorted(set(words.values()))
    if len(names) > _MAX_ATTRIBUTES:
        raise UsageError(
            f"{table.source}: {heading!r} has {len(names)} different values; the limit is {_MAX_ATTRIBUTES}"
        )
    code = {cell: names.index(word) for cell, word in words.items()}
    return names, np.array([code.get(cell, UNKNOWN) for cell in cells], np.int64)
