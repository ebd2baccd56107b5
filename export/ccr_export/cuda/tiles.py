"""How a convolution is cut into thread blocks: tuned choices where there are any, and a rule elsewhere."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ccr_runtime.files import cache_path, store_in_cache

_FAMILIES = json.loads((Path(__file__).parent / "tiles.json").read_text())
_SIDES = (16, 32, 64, 128)


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


class Problem(NamedTuple):
    """A GEMM's padded extents. `channels` is the run of contiguous depth."""

    rows: int
    columns: int
    depth: int
    channels: int
    kind: str  # "conv"; "unit" needs all its columns in one block; "fuse" has two accumulators

    @property
    def key(self) -> str:
        return f"{self.kind} {self.rows}x{self.columns}x{self.depth}/{self.channels}"


class Tiling:
    def __init__(self, architecture: int) -> None:
        family = _FAMILIES.get(f"sm_{architecture}", _FAMILIES["default"])
        self._blocks: int = family["blocks"]
        self._shared_bytes: int = family["shared_kib"] << 10
        self._cache_name = f"tiles/sm_{architecture}.json"
        self._chosen = {key: Tile(*tile) for key, tile in family["tiles"].items()}
        with suppress(OSError, ValueError, TypeError, AttributeError):
            tuned = json.loads(cache_path(self._cache_name).read_bytes())
            self._chosen |= {key: Tile(*tile) for key, tile in tuned.items()}

    def choose(self, problem: Problem) -> Tile:
        return self._chosen.get(problem.key) or self.candidates(problem)[0]

    def remember(self, tuned: dict[str, Tile]) -> None:
        self._chosen |= tuned
        store_in_cache(self._cache_name, json.dumps(self._chosen, indent=1).encode())

    def candidates(self, problem: Problem) -> list[Tile]:
        """Best guess first: fill the chip with blocks, and then load the least memory."""

        def cost(tile: Tile) -> tuple[int, ...]:
            blocks = -(-problem.rows // tile.rows) * (problem.columns // tile.columns)
            return -min(blocks, self._blocks), blocks * (tile.rows + tile.columns), -tile.rows

        return sorted(self._tiles(problem), key=cost)

    def _tiles(self, problem: Problem) -> Iterator[Tile]:
        widths = [side for side in _SIDES if problem.columns % side == 0]
        if problem.kind == "unit":
            widths = [problem.columns]
        elif problem.kind == "fuse":
            widths = widths[:3]
        # A block within one tap has cheaper addressing; without one, loads cannot be vectors anyway.
        run = (
            problem.channels if problem.channels % _SIDES[0] == 0 else min(problem.depth & -problem.depth, 32)
        )
        for rows in _SIDES:
            for columns in widths:
                loaded_columns = 2 * columns + 16 if problem.kind == "fuse" else columns
                area = rows * loaded_columns
                depth = max(side for side in _SIDES if run % side == 0 and (side <= 64 or area <= 64 * 64))
                stages = min(
                    4, self._shared_bytes // (2 * depth * (rows + loaded_columns)), problem.depth // depth
                )
                yield Tile(rows, columns, depth, 8 if area >= 128 * 128 else 4, stages)
