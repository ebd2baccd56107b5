"""Timing candidate tiles on this machine's GPU."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from functools import partial

from ccr_export.builds import Report
from ccr_export.cuda.calls import Call, Program
from ccr_export.cuda.compiler import SCHEDULES, packed_plan
from ccr_export.cuda.tiles import Tile, Tiling
from ccr_runtime import gpu
from ccr_runtime.gpu.plan import WEIGHTS, LoadedPlan

CANDIDATES = 6
CHAIN = 20  # launches in a graph, so that the gaps between them count as they do in a path
REPEATS = 7


def tune(programs: Iterable[Program], tiling: Tiling, report: Report) -> None:
    """Store the fastest tile for each distinct problem, for this export and later ones."""
    problems = {
        call.problem(batch): (program, call, batch)
        for program in programs
        for call in program.calls
        for _, batch in SCHEDULES
    }
    best = {}
    for number, (problem, (program, call, batch)) in enumerate(problems.items(), 1):
        timings = _time_ms(program, call, batch, tiling.candidates(problem)[:CANDIDATES])
        tile = best[problem.key] = min(timings, key=timings.__getitem__)
        report(f"tuned {number}/{len(problems)}, {problem.key}: {tuple(tile)}, {timings[tile]:.4f} ms")
    tiling.remember(best)


def _time_ms(program: Program, call: Call, batch: int, tiles: list[Tile]) -> dict[Tile, float]:
    with closing(gpu.open_device(0)) as device, device:
        content = packed_plan(
            {(str(tile), 1): [(call, tile)] * CHAIN for tile in tiles}, program, device.architecture
        )
        plan = LoadedPlan(device, content, {})
        sizes = defaultdict(lambda: _largest_port_bytes(call), program.scratch)
        names = {pointer.buffer for pointer in call.pointers.values() if pointer} - {WEIGHTS}
        buffers = {name: device.allocate(batch * sizes[name]) for name in names}
        timings = {}
        for tile in tiles:
            graph = device.capture(partial(plan.enqueue, str(tile), batch, buffers))
            timings[tile] = min(device.time_ms(partial(device.replay, graph)) for _ in range(REPEATS)) / CHAIN
            device.discard(graph)
        return timings


def _largest_port_bytes(call: Call) -> int:
    """Enough for one face of the call's input or output, in FP32."""
    assert call.gemm is not None
    stride = int(call.constants.get("STRIDE", 1))
    return 4 * call.rows_per_face * max(call.gemm.columns, call.gemm.depth * stride**2)
