"""A quality report as Markdown tables, which read as well in a terminal."""

from collections.abc import Sequence
from typing import Any


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _shown(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def format_report(report: dict[str, Any]) -> str:
    run = report["run"]
    heading = (
        f"{run['faces']} faces of {run['data']}; bundle {run['bundle']} on {run['backend']}; "
        f"seed {run['seed']}; strength {run['strength']:g}\n"
        f"order 1: {', '.join(run['order'])}; order 2 is its opposite\n"
        f"judge: {run['judge']['origin'] if run['judge'] else 'none'}"
    )
    edits = _table(
        ["Edit", "Faces", "Accuracy", "Do nothing", "Real faces", "Outside, levels", "Skin, dE"],
        [
            [
                edit,
                str(row["faces"]),
                *(_shown(row[key], ".1%") for key in ("accuracy", "do_nothing", "real")),
                *(_shown(row[key], ".2f") for key in ("outside_levels", "skin_shift")),
            ]
            for edit, row in report["edits"].items()
        ],
    )
    paths = _table(
        ["Per domain (all at once)", *report["paths"]["RAC"]],
        [
            [
                figure,
                *(
                    f"{_shown(m['per_domain'], '.1%')} ({_shown(m['all_domains'], '.1%')})"
                    for m in modes.values()
                ),
            ]
            for figure, modes in report["paths"].items()
        ],
    )
    measures = report["similarity"]
    comparisons = list(
        dict.fromkeys(key for measure in measures.values() for key in measure.get("values", ()))
    )
    similarity = _table(
        ["Measure", "Better", *comparisons],
        [
            [
                name,
                measure["better"],
                *(_shown(measure.get("values", {}).get(key), "#.4g") for key in comparisons),
            ]
            for name, measure in measures.items()
        ],
    )
    variety = _table(
        ["Variety, levels", "Two seeds", "Two references"],
        [
            [name, *(_shown(value, ".1f") for value in row.values())]
            for name, row in report["variety"].items()
        ],
    )
    notes = [
        f"{name} is unavailable: {m['unavailable']}" for name, m in measures.items() if "unavailable" in m
    ]
    return "\n\n".join(
        [heading, edits, paths, similarity, variety, "\n".join([*notes, *report["notes"]])]
    ).rstrip()
