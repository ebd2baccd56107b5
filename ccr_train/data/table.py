"""Finds the pictures, and reads their labels from CelebA's attribute file, a CSV file or folder names."""

import csv
import io
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer

from ccr_runtime.errors import UsageError
from ccr_runtime.photos import PICTURE_SUFFIXES

_PICTURE_SUFFIXES = tuple(PICTURE_SUFFIXES)
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_SEPARATORS = (",", ";", "\t", "|", " ")
_ROWS_FOR_LAYOUT = 200

Row = tuple[int, list[str]]
"""A line number and that line's cells."""


@dataclass(frozen=True)
class Table:
    source: Path
    pictures: list[Path]
    lines: list[int]  # where each picture's row is in `source`; 0 for folders
    columns: list[tuple[str, list[str]]]  # each heading, with one cell per picture
    missing: list[str]  # one message per row whose picture is not there


def fold(text: str) -> str:
    """A name without the differences that typing and file systems bring."""
    return unicodedata.normalize("NFC", text).casefold().strip()


def list_pictures(folder: Path) -> list[str]:
    """Sorted paths relative to `folder`, with forward slashes, leaving out hidden files."""
    found = []
    for parent, children, names in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        children[:] = [
            child
            for child in children
            if not child.startswith((".", "__MACOSX")) and not real.is_relative_to((real / child).resolve())
        ]
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        found += [prefix + n for n in names if n.lower().endswith(_PICTURE_SUFFIXES) and n[0] != "."]
    return sorted(found)


def read_table(data: Path, labels: Path | None = None) -> Table:
    """`data` is a folder of pictures, or a label file that lies in one."""
    if data.is_file() and labels is None:
        data, labels = data.parent, data
    if not data.is_dir():
        raise UsageError(f"no folder at {data}")
    pictures = list_pictures(data)
    if not pictures:
        raise UsageError(f"{data} holds no pictures")
    labels = labels or _find_label_file(data)
    return _from_file(labels, data, pictures) if labels else _from_folders(data, pictures)


def _find_label_file(folder: Path) -> Path | None:
    tables = sorted(p for p in folder.iterdir() if p.suffix.lower() in _TABLE_SUFFIXES and p.name[0] != ".")
    named = [path for path in tables if "label" in path.name.lower() or "attr" in path.name.lower()]
    found = named or [path for path in tables if path.suffix.lower() != ".txt"]
    if len(found) > 1:
        raise UsageError(f"choose the label file with --labels: {', '.join(path.name for path in found)}")
    return found[0] if found else None


def _from_folders(folder: Path, pictures: list[str]) -> Table:
    """ATTRIBUTE/picture gives one unnamed column; DOMAIN/ATTRIBUTE/picture gives one per domain."""
    sorted_pictures = [name for name in pictures if "/" in name]
    if not sorted_pictures:
        raise UsageError(f"{folder} has no label file (name one with --labels) and no folders by attribute")
    columns: dict[str, list[str]] = defaultdict(lambda: [""] * len(sorted_pictures))
    for index, name in enumerate(sorted_pictures):
        parts = name.split("/")
        columns[""][index] = parts[0]
        if len(parts) > 2:
            columns[parts[0]][index] = parts[1]
    paths = [folder / name for name in sorted_pictures]
    return Table(folder, paths, [0] * len(paths), list(columns.items()), [])


class _PictureIndex:
    """Finds a picture from the end of its path, with or without the suffix."""

    def __init__(self, pictures: Iterable[str]) -> None:
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._exact = set(pictures)
        for picture in pictures:
            parts = fold(picture).split("/")
            for start in range(len(parts)):
                tail = "/".join(parts[start:])
                self._by_name[tail].append(picture)
                self._by_name[tail.rpartition(".")[0]].append(picture)
            stem = parts[-1].rpartition(".")[0]
            if stem.isdecimal() and stem != (bare := stem.lstrip("0") or "0"):
                self._by_name[bare].append(picture)  # spreadsheets drop leading zeros

    def find(self, cell: str) -> list[str]:
        if cell in self._exact:
            return [cell]
        parts = fold(cell).replace("\\", "/").split("/")
        for start in range(len(parts)):
            found = self._by_name.get("/".join(parts[start:]), [])
            # A path that names other folders than the picture's own means another picture.
            if found := [p for p in found if start == 0 or p.count("/") == len(parts) - start - 1]:
                return found
        return []

    def is_picture(self, cell: str) -> bool:
        return cell.lower().endswith(_PICTURE_SUFFIXES) or bool(self.find(cell))


def _split(text: str, separator: str, limit: int | None = None) -> list[Row]:
    lines = io.StringIO(text.replace("\t", " ") if separator == " " else text, newline="")
    reader = csv.reader(
        map(str.strip, lines) if separator == " " else lines, delimiter=separator, skipinitialspace=True
    )
    rows, line = [], 1
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        if any(cells):
            rows.append((line, cells))
        line = reader.line_num + 1
        if len(rows) == limit:
            break
    return rows


def _layout(path: Path, text: str, index: _PictureIndex) -> tuple[str, int]:
    """The separator and the column under which the most different pictures are named."""
    best, most = None, (0, 0)
    for separator in _SEPARATORS:
        names: dict[int, set[str]] = defaultdict(set)
        rows = [cells for _, cells in _split(text, separator, _ROWS_FOR_LAYOUT) if len(cells) > 1]
        for cells in rows:
            for column, cell in enumerate(cells):
                if index.is_picture(cell):
                    names[column].add(cell)
        for column, cells_seen in sorted(names.items()):
            # A running number can pass for the stems of numbered pictures, so full names come first.
            score = (
                sum(c.lower().endswith(_PICTURE_SUFFIXES) and bool(index.find(c)) for c in cells_seen),
                len(cells_seen),
            )
            if score > most:
                best, most = (separator, column), score
            elif score == most and not score[0] and best and best[0] == separator and score[1] > 2:
                raise UsageError(
                    f"{path}: columns {best[1] + 1} and {column + 1} could both name the pictures; "
                    "give the names with their suffix"
                )
    if best is None:
        raise UsageError(f"{path} has no column of picture names beside columns of labels")
    return best


def _read_text(path: Path) -> str:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UsageError(f"{path} is a workbook; save the sheet as CSV")
    encodings = ["utf_8", "utf_16", "cp1252"]
    text = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=10.0).best()
    if text is None:
        raise UsageError(f"{path} is not text; save it as CSV in UTF-8")
    return str(text)


def _from_file(path: Path, folder: Path, pictures: list[str]) -> Table:
    text, index = _read_text(path), _PictureIndex(pictures)
    try:
        separator, name_column = _layout(path, text, index)
        rows = _split(text, separator)
    except csv.Error as error:
        raise UsageError(f"{path} is not a readable table ({error}); look for an unclosed quote") from error
    first = next(
        i
        for i, (_, cells) in enumerate(rows)
        if len(cells) > max(1, name_column) and index.is_picture(cells[name_column])
    )
    if first == 0:
        raise UsageError(f"{path} needs a line of column names above line {rows[0][0]}")
    typed_header = header = rows[first - 1][1]
    if separator == " " and len(header) == len(rows[first][1]) - 1:
        header = ["", *header]  # CelebA's header leaves out the column of file names

    kept: dict[str, Row] = {}
    missing = []
    for line, cells in rows[first:]:
        if cells == typed_header or (cells[0].startswith("#") and not index.find(cells[0])):
            continue
        if any(cells[len(header) :]) or (separator == " " and len(cells) != len(header)):
            raise UsageError(f"{path}, line {line}: {len(cells)} values under {len(header)} column names")
        if any("\n" in cell and len(cell.splitlines()[-1].split(separator)) >= len(header) for cell in cells):
            raise UsageError(f"{path}, line {line}: an unclosed quote swallows the rows below it")
        cells = (cells + [""] * len(header))[: len(header)]
        name = cells[name_column]
        found = index.find(name)
        if len(found) > 1:
            raise UsageError(f"{path}, line {line}: {name!r} could be {found[0]} or {found[1]}")
        if not found:
            missing.append(f"line {line}: no picture {name!r}")
            continue
        cells[name_column] = ""
        earlier_line, earlier = kept.setdefault(found[0], (line, cells))
        if list(map(fold, earlier)) != list(map(fold, cells)):
            raise UsageError(f"{path}: lines {earlier_line} and {line} give {name!r} different labels")

    names = sorted(kept)  # so that the order of the rows changes nothing
    columns = [
        (heading, [kept[name][1][column] for name in names])
        for column, heading in enumerate(header)
        if column != name_column and heading
    ]
    return Table(path, [folder / n for n in names], [kept[n][0] for n in names], columns, missing)
