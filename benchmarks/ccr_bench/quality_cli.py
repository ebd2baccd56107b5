"""The `ccr-bench quality` command."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ccr_runtime.errors import UsageError, needs_extra
from ccr_runtime.files import write_atomically
from ccr_train import options

_SHEET = Path("ccr-quality.png")


def quality(
    data: options.Data,
    bundle: Annotated[Path, Option()] = Path("ccr-bundle"),
    judge: Annotated[
        Path | None,
        Option(help=f"From `ccr-train classifier`. [default: {options.JUDGE_FILE}, if it exists]"),
    ] = None,
    json_file: Annotated[Path | None, Option("--json", help="Also write the report here.")] = None,
    sheet: Annotated[Path, Option(help="The picture sheet, a PNG or JPEG file.")] = _SHEET,
    domain: Annotated[
        list[str] | None, Option(help="As for `ccr-train`. [default: all of the bundle's]")
    ] = None,
    labels: options.Labels = None,
    align: Annotated[
        bool, Option("--align", help="The pictures are photos: find and align their faces.")
    ] = False,
    masks: options.Masks = None,
    region: options.Regions = None,
    skip_bad: options.SkipBad = False,
    limit: Annotated[
        int | None, Option(min=1, help="Measure only this many faces, chosen by the seed.")
    ] = None,
    measure: Annotated[list[str] | None, Option(help="PSNR, SSIM and so on. [default: all twelve]")] = None,
    offline: Annotated[
        bool, Option("--offline", help="Leave out the measures that download weights.")
    ] = False,
    through_pixels: Annotated[
        bool, Option("--through-pixels/--latent-only", help="Also run paths that decode after every step.")
    ] = True,
    seed: options.Seed = 0,
    strength: Annotated[float, Option()] = 1.0,
    backend: Annotated[str, Option()] = "auto",
) -> None:
    """Measure accuracy, order consistency, reversal and stray change on labelled faces."""
    if judge is None and options.JUDGE_FILE.is_file():
        judge = options.JUDGE_FILE
    options.check_alignment(align, masks)
    _check_outputs(json_file, sheet, folders=[data, bundle, masks], files=[judge, labels])
    with needs_extra("train"):
        from ccr_bench.quality.report import Settings, measure_quality
        from ccr_bench.quality.tables import format_report
        from ccr_runtime import Editor
        from ccr_train.data.faces import Source
        from ccr_train.sheets import save_sheet

    source = Source(data, labels, bundle if align else None, skip_bad)
    settings = Settings(
        judge,
        domain or [],
        masks,
        region or [],
        measure or [],
        offline,
        through_pixels,
        limit,
        seed,
        strength,
    )
    with Editor(bundle, backend) as editor:
        report, columns = measure_quality(editor, source, settings, partial(typer.echo, err=True))
    report["run"]["bundle"] = str(bundle)
    typer.echo(format_report(report))
    if json_file:
        write_atomically(json_file, json.dumps(report, indent=2, allow_nan=False).encode() + b"\n")
    save_sheet(columns, sheet)
    typer.echo(f"\nwrote {sheet}" + (f" and {json_file}" if json_file else ""))


def _check_outputs(
    json_file: Path | None, sheet: Path, folders: list[Path | None], files: list[Path | None]
) -> None:
    """Before minutes of work, and so that no output replaces an input."""
    if sheet.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UsageError(f"--sheet {sheet} must end in .png or .jpg")
    taken = {path.resolve() for path in (*folders, *files) if path}
    for output in filter(None, (sheet, json_file)):
        place = output.resolve()
        if not place.parent.is_dir() or place.is_dir():
            raise UsageError(f"cannot write {output}: it must name a file in an existing folder")
        is_input = place.exists() and not taken.isdisjoint(place.parents) and output != _SHEET
        if place in taken or is_input:
            raise UsageError(f"{output} would replace an input or another output; choose another name")
        taken.add(place)
