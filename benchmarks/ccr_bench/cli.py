"""ccr-bench."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ccr_bench.latency.benchmark import Benchmark, Settings
from ccr_bench.latency.report import plot, print_results
from ccr_bench.quality_cli import quality
from ccr_runtime.command import new_app, run_app
from ccr_runtime.errors import UsageError, needs_extra
from ccr_runtime.files import write_atomically

PLOT_FORMATS = ("png", "svg", "pdf")

app = new_app("Measure a bundle.")


@app.command()
def latency(
    bundle: Path = Path("ccr-bundle"),
    checkpoint: Annotated[
        Path | None, typer.Option(help="The bundle's checkpoint, for PyTorch. [default: the embedded model]")
    ] = None,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, max=1024, help="Repeatable. [default: 1, 8, 32]")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Every contender at every batch, for longer.")] = False,
    photo: Annotated[Path | None, typer.Option(help="Time the edit of this photo instead, by stage.")] = None,
    json_path: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Also write JSON.")] = None,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", dir_okay=False, help="Also plot: .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Time every backend that works here, interleaved with PyTorch and with the path as one ONNX graph."""
    taken = {path.resolve() for path in (checkpoint, photo, bundle / "manifest.json") if path}
    for output in filter(None, (json_path, plot_path)):
        if output.resolve() in taken or not output.parent.is_dir():
            raise UsageError(f"{output} is an input, another output, or in a folder that does not exist")
        taken.add(output.resolve())
    if plot_path:
        if plot_path.suffix[1:].lower() not in PLOT_FORMATS:
            raise UsageError(f"--plot writes {', '.join(PLOT_FORMATS)}, not {plot_path.name}")
        with needs_extra("export"):
            import matplotlib  # noqa: F401 - missing now is better than missing after the run

    settings = Settings(bundle, checkpoint, batch or (1, 8, 32), full, photo)
    results = Benchmark(settings, lambda message: typer.echo(f"timing {message}", err=True)).run()
    print_results(results)
    if json_path:
        write_atomically(json_path, json.dumps(asdict(results), indent=1).encode())
    if plot_path:
        write_atomically(plot_path, plot(results, plot_path.suffix[1:].lower()))


app.command()(quality)


def main() -> None:
    run_app(app)
