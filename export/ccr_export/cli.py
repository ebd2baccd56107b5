"""ccr-export."""

import re
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ccr_runtime.bundle import Bundle, read_manifest
from ccr_runtime.command import new_app, run_app
from ccr_runtime.errors import UsageError, needs_extra
from ccr_runtime.manifest import Precision

app = new_app()


class Target(StrEnum):
    onnx = "onnx"
    cuda = "cuda"
    tensorrt = "tensorrt"


@app.command()
def export_command(
    domains: Annotated[str, typer.Option(help="'all', or names separated by commas.")] = "all",
    fp16: Annotated[bool, typer.Option("--fp16", help="Write FP16 graphs instead of FP32.")] = False,
    checkpoint: Annotated[Path | None, typer.Option(help="[default: the embedded model]")] = None,
    out: Annotated[Path, typer.Option(help="The bundle to make or add to.")] = Path("ccr-bundle"),
    target: Annotated[
        list[Target] | None, typer.Option(help="Repeatable. [default: ONNX and what this machine's GPU runs]")
    ] = None,
    arch: Annotated[
        list[str] | None, typer.Option(help="Compile kernels for another GPU, such as sm_90. Repeatable.")
    ] = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Time kernel tiles on this GPU; keep the best.")
    ] = False,
    int8: Annotated[bool, typer.Option("--int8", help="Add INT8 graphs for the openvino backend.")] = False,
    calibration: Annotated[
        Path | None,
        typer.Option(help="A folder of aligned faces for --int8. [default: the embedded portrait]"),
    ] = None,
    from_onnx: Annotated[
        bool, typer.Option("--from-onnx", help="Build targets from the ONNX already in --out, without torch.")
    ] = False,
) -> None:
    """Export a checkpoint as separate, verified engines: E, G, and each domain's FM, BM and translator."""
    started = time.perf_counter()
    names = [name for name in re.split(r"[,\s]+", domains) if name]
    if not names:
        raise UsageError("--domains needs 'all' or a list of names")
    chosen = None if [name.casefold() for name in names] == ["all"] else names
    if from_onnx and (checkpoint or chosen):
        raise UsageError("--from-onnx builds the whole bundle as it is; drop --checkpoint and --domains")
    if calibration and not int8:
        raise UsageError("--calibration goes with --int8")

    def report(message: str) -> None:
        typer.echo(f"[{time.perf_counter() - started:5.1f} s] {message}")

    with needs_extra("export"):
        from ccr_export.gpu_targets import GpuTargets
        from ccr_export.targets import Targets, build_from_onnx
        from ccr_export.writer import check_destination
    precision: Precision = read_manifest(out).precision if from_onnx else "fp16" if fp16 else "fp32"
    architectures = [_architecture(name) for name in arch or ()]
    targets = Targets(GpuTargets(target or (), architectures, tune, precision), int8, calibration)
    check_destination(out)
    scores: dict[str, dict[str, float]] = {}
    if from_onnx:
        bundle = build_from_onnx(out, targets, report)
    else:
        with needs_extra("cpu"):
            import ccr_runtime.backends.ort_cpu  # noqa: F401 - it verifies the export
        with needs_extra("export"):
            from ccr_export.export import export
            from ccr_train.checkpoint import EMBEDDED, load_checkpoint
        loaded = load_checkpoint(checkpoint or EMBEDDED)
        typer.echo(f"Model: {loaded.provenance.origin}\nLicence: {loaded.provenance.licence}")
        bundle, scores = export(loaded, out, chosen, precision, targets, report)
    _print_table(bundle, scores)
    report(f"wrote {out}")


def _architecture(name: str) -> int:
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)a?", name.lower())
    if not match:
        raise UsageError(f"--arch takes a GPU architecture such as sm_90, not {name!r}")
    return int(match[1] + match[2])


def _print_table(bundle: Bundle, scores: dict[str, dict[str, float]]) -> None:
    table = Table(
        box=None,
        pad_edge=False,
        caption="error: PSNR against the checkpoint; higher is closer" if scores else None,
    )
    table.add_column("file", no_wrap=True)
    for heading in ("MB", *(f"{name}\ndB" for name in scores)):
        table.add_column(heading, justify="right")

    def add(label: str, paths: list[str], checked: str) -> None:
        size = sum((bundle.folder / path).stat().st_size for path in paths)
        errors = [_decibels(by_name.get(checked)) for by_name in scores.values()]
        table.add_row(Text(label), f"{size / 1e6:.2f}" if paths else "", *errors)

    manifest = bundle.manifest
    for name, engine in manifest.engines.items():
        add(engine.onnx.path, [engine.onnx.path], name)
    for target, device in dict.fromkeys((build.target, build.device) for build in manifest.builds):
        files = [
            build.file.path for build in manifest.builds if (build.target, build.device) == (target, device)
        ]
        add(f"{target}/ {device}", files, "")
    for name in dict.fromkeys(name for by_name in scores.values() for name in by_name):
        if name not in manifest.engines:
            add(name, [], name)
    console = Console()
    console.width = max(console.width, 100)
    console.print(table)


def _decibels(score: float | None) -> str:
    return "" if score is None else "exact" if score == float("inf") else f"{score:.1f}"


def main() -> None:
    run_app(app)
