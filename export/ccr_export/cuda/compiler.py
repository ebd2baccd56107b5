"""Kernel calls -> cubins and PTX -> packed plans."""

import gc
import hashlib
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ccr_export.cuda import kernels
from ccr_export.cuda.calls import Call, Program, glue_calls
from ccr_export.cuda.tiles import Tile, Tiling
from ccr_runtime.backends.host import usable_cores
from ccr_runtime.errors import BackendError, first_line
from ccr_runtime.gpu.plan import Kernel, Launch, Plan, Schedule, pack
from ccr_runtime.manifest import Manifest

# Each schedule serves batches from the first number up, with tiles chosen for the second.
SCHEDULES = ((1, 1), (4, 8), (16, 32))
PORTABLE_ARCHITECTURE = 70  # the driver compiles this PTX for any later GPU
_PORTABLE_PTX_VERSION = 80  # every CUDA 12 driver reads it
_FIRST_OVERLAPPING_ARCHITECTURE = 90

Tiled = tuple[Call, Tile]


@dataclass(frozen=True)
class Variant:
    """All that a compiled kernel depends on."""

    function: str
    pointers: tuple[tuple[str, str, bool], ...]  # name, element type, aligned
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int
    architecture: int


_compiled: dict[Variant, tuple[Kernel, bytes]] = {}


def variant(call: Call, tile: Tile, architecture: int) -> Variant:
    constants = call.constants | {name: None for name, pointer in call.pointers.items() if pointer is None}
    constants["BLOCK_ROWS"] = tile.rows
    if call.gemm:
        overlap = architecture >= _FIRST_OVERLAPPING_ARCHITECTURE
        constants |= {"BLOCK_COLUMNS": tile.columns, "BLOCK_DEPTH": tile.depth, "OVERLAP": overlap}
    pointers = tuple(
        (name, pointer.dtype, pointer.aligned) for name, pointer in call.pointers.items() if pointer
    )
    return Variant(call.function, pointers, tuple(constants.items()), tile.warps, tile.stages, architecture)


def run_triton(wanted: Variant) -> Any:
    function, constants = getattr(kernels, wanted.function), dict(wanted.constants)
    types = {name: f"*{dtype}" for name, dtype, _ in wanted.pointers} | {"batch": "i32"}
    hints = {
        (function.arg_names.index(name),): [["tt.divisibility", 16]]
        for name, _, aligned in wanted.pointers
        if aligned
    }
    source = ASTSource(
        function, {name: types.get(name, "constexpr") for name in function.arg_names}, constants, hints
    )
    options = {"num_warps": wanted.warps, "num_stages": wanted.stages}
    if wanted.architecture == PORTABLE_ARCHITECTURE:
        options["ptx_version"] = _PORTABLE_PTX_VERSION
    return triton.compile(source, target=GPUTarget("cuda", wanted.architecture, 32), options=options)


def compile_variant(wanted: Variant) -> tuple[Kernel, bytes]:
    try:
        compiled = run_triton(wanted)
    except (RuntimeError, triton.TritonError) as error:
        raise BackendError(
            f"Triton cannot compile for sm_{wanted.architecture}: {first_line(error)}"
        ) from error
    ptx, facts = compiled.asm["ptx"], compiled.metadata
    assert not facts.global_scratch_size, "the runtime passes null for Triton's scratch pointers"
    hidden = len(set(re.findall(rf"{facts.name}_param_\d+", ptx))) - len(wanted.pointers) - 1
    kernel = Kernel(facts.name, 32 * facts.num_warps, facts.shared, hidden, "griddepcontrol.wait" in ptx)
    return kernel, ptx.encode() if wanted.architecture == PORTABLE_ARCHITECTURE else compiled.asm["cubin"]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """On Python 3.11, `ast.parse` fails if a collection inside it lets another parsing thread run."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def compile_all(calls: Iterable[Tiled], architecture: int) -> None:
    missing = list(
        {variant(call, tile, architecture): None for call, tile in calls}.keys() - _compiled.keys()
    )
    with _collector_paused(), triton.knobs.compilation.scope(), ThreadPoolExecutor(usable_cores()) as pool:
        triton.knobs.compilation.disable_line_info = True  # it would put local paths into the bundle
        _compiled.update(zip(missing, pool.map(compile_variant, missing), strict=True))


def packed_plan(schedules: dict[tuple[str, int], list[Tiled]], program: Program, architecture: int) -> bytes:
    compile_all((tiled for calls in schedules.values() for tiled in calls), architecture)
    described, code = {}, {}

    def launch(call: Call, tile: Tile) -> Launch:
        kernel, binary = _compiled[variant(call, tile, architecture)]
        suffix = "ptx" if architecture == PORTABLE_ARCHITECTURE else "cubin"
        name = f"{call.function}.{hashlib.sha256(binary).hexdigest()[:16]}.{suffix}"
        described[name], code[name] = kernel, binary
        arguments = tuple((pointer.buffer, pointer.offset) for pointer in call.pointers.values() if pointer)
        return Launch(
            name,
            arguments,
            call.rows_per_face,
            tile.rows,
            call.gemm.columns // tile.columns if call.gemm else 1,
        )

    ordered = tuple(
        Schedule(*key, tuple(launch(*tiled) for tiled in calls)) for key, calls in schedules.items()
    )
    return pack(
        Plan(f"Triton {triton.__version__}", described, program.scratch, ordered),
        bytes(program.weights),
        code,
    )


def engine_plan(engine: str, program: Program, tiling: Tiling, architecture: int) -> bytes:
    schedules = {
        (engine, least): [(call, tiling.choose(call.problem(batch))) for call in program.calls]
        for least, batch in SCHEDULES
    }
    return packed_plan(schedules, program, architecture)


def glue_plan(manifest: Manifest) -> bytes:
    schedules = {(call.function, 1): [(call, tile)] for call, tile in glue_calls(manifest)}
    return packed_plan(schedules, Program([]), PORTABLE_ARCHITECTURE)
