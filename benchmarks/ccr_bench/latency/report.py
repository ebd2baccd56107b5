"""The results as terminal tables and as a plot."""

import io
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ccr_bench.latency.results import Results, Row
from ccr_bench.latency.timing import HEADLINE_PATH


def _number(value: float | None, suffix: str = "") -> str:
    if not value:
        return ""
    return (f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}") + suffix


def _table(title: str, labels: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(title=f"\n{title}", title_justify="left", box=None, pad_edge=False)
    rows = list(rows)
    used = [index for index in range(len(labels) + len(figures)) if any(row[index] for row in rows)]
    for index in used:
        table.add_column(
            [*labels, *figures][index], justify="left" if index < len(labels) else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(row[index]) for index in used))
    return table


def _timing_table(title: str, subject: str, rows: list[Row]) -> Table:
    def cells(row: Row) -> list[str]:
        host = row.to_host
        return [
            row.subject,
            str(row.batch),
            row.contender,
            *map(_number, (host.p50_ms, host.p90_ms, host.p99_ms)),
            _number(row.device.p50_ms if row.device else None),
            _number(row.on_gpu_arrays.p50_ms if row.on_gpu_arrays else None),
            _number(row.faces_per_second),
            str(host.runs),
            *(f"{ratio:.2f}x" if ratio else "" for ratio in (row.speedup, row.device_speedup)),
        ]

    figures = ["p50", "p90", "p99", "device", "GPU arrays", "faces/s", "runs", "ratio", "device ratio"]
    return _table(title, [subject, "batch", ""], figures, map(cells, rows))


def print_results(results: Results) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 160
    for name, value in results.machine.items():
        console.print(Text(f"{name}: {value}"), soft_wrap=True)
    if results.paths:
        console.print(_timing_table("Engines, ms", "engine", results.engines))
        fusion = (
            [
                where,
                name,
                _number(1e3 * timing.p50_ms),
                f"{max(t.p50_ms for t in forms.values()) / timing.p50_ms:.2f}x",
            ]
            for where, forms in results.fusion.items()
            for name, timing in forms.items()
        )
        console.print(_table("Attention-affine fusion", ["", ""], ["p50, us", "ratio"], fusion))
        headings = [
            "import, ms",
            "load, ms",
            "start to first edit, ms",
            "after 1 s idle, ms",
            "peak MB",
            "GPU MB",
        ]
        starts = ([name, *map(_number, figures.values())] for name, figures in results.startup.items())
        console.print(_table("A new process, 3 edits", [""], headings, starts))
        title = "Paths, ms to pixels on the host; ratio to the fastest baseline"
        console.print(_timing_table(title, "path", results.paths))
    if results.photo_ms:
        stages = ([name, _number(value)] for name, value in results.photo_ms.items())
        console.print(_table("Photo", ["stage"], ["p50, ms"], stages))
    console.print()
    for name, reason in results.not_run.items():
        console.print(Text(f"not run: {name}: {reason}"), soft_wrap=True)


def plot(results: Results, file_format: str) -> bytes:
    from matplotlib.figure import Figure

    panels = (
        {"photo": {name: (value, True) for name, value in results.photo_ms.items()}}
        if results.photo_ms
        else {}
    )
    for row in results.paths:
        if row.subject == HEADLINE_PATH:
            title = f"{row.subject}, batch {row.batch}, {'GPU' if row.on_gpu else 'CPU'}"
            panels.setdefault(title, {})[row.contender] = row.to_host.p50_ms, row.is_ours
    heights = [len(bars) + 1 for bars in panels.values()]
    figure = Figure(figsize=(8, 1.2 + 0.36 * sum(heights)), dpi=130, layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, (title, bars) in zip(grid[:, 0], panels.items(), strict=True):
        times, colours = zip(
            *((ms, "#1f6feb" if ours else "#9aa4b2") for ms, ours in bars.values()), strict=True
        )
        axes.bar_label(
            axes.barh(list(bars), times, color=colours), [_number(ms, " ms") for ms in times], padding=3
        )
        axes.set_title(f"{title}: median time to pixels on the host", loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(
        "\n".join(textwrap.fill(value, 130) for value in results.machine.values()),
        fontsize=7,
        parse_math=False,
    )
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format)
    return buffer.getvalue()
