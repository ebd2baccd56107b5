"""`ccr-edit`: edit photos, folders of them, or aligned faces."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ccr_runtime.canvas import checked_step, read_recipe, recipe_edits, recipe_steps
from ccr_runtime.command import describe, new_app, run_app
from ccr_runtime.editor import Editor
from ccr_runtime.errors import UsageError
from ccr_runtime.files import write_atomically
from ccr_runtime.names import find_name
from ccr_runtime.photos.jobs import Sources, check_nothing_is_lost, plan_jobs, prepare_folder
from ccr_runtime.photos.pipeline import Task, Work, edit_files, read_aligned
from ccr_runtime.photos.reading import silence_decoders
from ccr_runtime.recipe import FaceChoice, Recipe, checked_strength
from ccr_runtime.steps import MAX_STEPS, Forward, Reverse, Step

app = new_app()


@app.command()
def edit(
    photos: Annotated[list[Path], typer.Argument(metavar="PHOTO|FOLDER...", show_default=False)],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE|FOLDER", help="A folder keeps each input's name.")
    ],
    edits: Annotated[
        list[str] | None,
        typer.Option(
            "--edit",
            "-e",
            metavar="DOMAIN=VALUE",
            help="An attribute (hair=blond), a picture to take the style from (hair=@friend.jpg), "
            "or hair=reverse to undo an edit. Repeat for more edits.",
        ),
    ] = None,
    bundle: Annotated[Path, typer.Option(help="A folder made by ccr-export.")] = Path("ccr-bundle"),
    seed: Annotated[int, typer.Option(help="Picks the style of each attribute.")] = 0,
    strength: Annotated[
        list[str] | None,
        typer.Option(metavar="[DOMAIN=]X", help="0 is no change and 1 the default, for all edits or one."),
    ] = None,
    face: Annotated[
        str | None,
        typer.Option(
            metavar="N|all", help="The Nth face from the left, counting from 1. Default: the largest."
        ),
    ] = None,
    source: Annotated[
        Path | None,
        typer.Option(help="For reverse: the photo before its edit, or a folder matched by file stem."),
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(help="Take edits from a JSON recipe; -e overrides it.")
    ] = None,
    save_recipe: Annotated[Path | None, typer.Option(help="Also write the edits as a JSON recipe.")] = None,
    format_name: Annotated[
        str | None,
        typer.Option("--format", metavar="TYPE", help="The type of a folder's outputs, such as png."),
    ] = None,
    aligned: Annotated[
        bool,
        typer.Option("--aligned", help="Inputs and references are aligned crops; write G's own picture."),
    ] = False,
    in_order: Annotated[
        bool, typer.Option("--in-order", help="Apply the edits as typed; a domain may then repeat.")
    ] = False,
    through_pixels: Annotated[
        bool, typer.Option("--through-pixels", help="As --in-order, and decode and re-encode between steps.")
    ] = False,
    keep_location: Annotated[bool, typer.Option("--keep-location", help="Keep the GPS tags.")] = False,
    backend: Annotated[str, typer.Option(help="auto, cuda, tensorrt, openvino or onnxruntime.")] = "auto",
    int8: Annotated[bool, typer.Option(help="Run the bundle's INT8 graphs, if it has them.")] = True,
) -> None:
    """Edit faces in photos. Example: ccr-edit me.jpg -e hair=blond -e glasses=with -o out.jpg"""
    in_order = in_order or through_pixels
    requests = [_split_edit(text) for text in edits or []]
    reverses = any(value.casefold() == "reverse" for _, value in requests)
    for wrong, message in (
        (not requests and not recipe, "give at least one edit, such as -e hair=blond, or a --recipe"),
        (len(requests) > MAX_STEPS, f"a path may have at most {MAX_STEPS} steps"),
        (reverses and not source and not in_order, "reverse needs --source ORIGINAL, or an --in-order path"),
        (source and not reverses, "--source is only for -e DOMAIN=reverse"),
        (aligned and face, "--face does not go with --aligned, which detects no faces"),
        (in_order and (recipe or save_recipe), "a recipe has no order, so it does not go with --in-order"),
        (reverses and save_recipe, "reverse depends on each photo, so it does not go with --save-recipe"),
        (not output, "-o needs a file or a folder"),
    ):
        if wrong:
            raise UsageError(message)
    stored = read_recipe(recipe) if recipe else Recipe()
    choice = _face_choice(face) if face else stored.face

    jobs, into_folder = plan_jobs(photos, output, format_name)
    sources = Sources(source) if source else None
    references = [_reference(value) for _, value in requests if value.startswith("@")]
    check_nothing_is_lost(
        [
            *(job.photo for job in jobs),
            *references,
            *(sources.files if sources else []),
            *filter(None, [recipe]),
        ],
        [*((job.output, job.photo) for job in jobs), *([(save_recipe, "the recipe")] if save_recipe else [])],
    )

    silence_decoders()
    with Editor(bundle, backend, int8=int8) as editor:
        steps = [_step(editor, domain, value, seed, aligned) for domain, value in requests]
        if not in_order:
            steps = _in_bundle_order(editor, recipe_steps(editor, stored), steps)
        steps = _with_strengths(editor, steps, strength or [])
        prepare_folder(jobs[0].output.parent, create=into_folder)
        if save_recipe:
            used = recipe_edits(editor, [step for step in steps if isinstance(step, Forward)])
            write_atomically(save_recipe, Recipe(face=choice, edits=used).to_json().encode())

        task = Task(steps, choice, sources, aligned, through_pixels, keep_location)
        with _progress(len(jobs)) as advance:
            written = 0
            for work in edit_files(editor, task, jobs):
                written += _report(work)
                advance()
        if written or len(jobs) > 1:
            _say(f"{written} of {len(jobs)} written, with {editor.backend}")
            for reason in dict.fromkeys(editor.skipped.values()):
                names = ", ".join(name for name, why in editor.skipped.items() if why == reason)
                _say(f"skipped {names}: {reason}")
    raise typer.Exit(0 if written == len(jobs) else 1)


def _split_edit(text: str) -> tuple[str, str]:
    domain, _, value = text.partition("=")
    if not domain.strip() or value.strip() in ("", "@"):
        raise UsageError(f"-e takes DOMAIN=ATTRIBUTE, DOMAIN=@FILE or DOMAIN=reverse, not {text!r}")
    return domain.strip(), value.strip()


def _reference(value: str) -> Path:
    # Shells expand no tilde after "=@". Unlike Path's, this expansion leaves an unknown user's name alone.
    return Path(os.path.expanduser(value[1:]))  # noqa: PTH111


def _face_choice(text: str) -> FaceChoice:
    if text.lower() in ("all", "largest"):
        return "all" if text.lower() == "all" else "largest"
    if not text.isdecimal() or len(text) > 6 or int(text) < 1:
        raise UsageError(f"--face takes 'all' or a number that counts from the left from 1, not {text!r}")
    return int(text)


def _step(editor: Editor, domain: str, value: str, seed: int, aligned: bool) -> Step:
    domain = find_name(domain, editor.domains, "domain")
    if value.casefold() == "reverse":
        return Reverse(domain)
    if not value.startswith("@"):
        return checked_step(editor, Forward(domain, value, seed=seed))
    if aligned:
        crop = read_aligned(_reference(value), editor.size).srgb()
        return Forward(domain, style=editor.extract_style(domain, crop[None]))
    return checked_step(editor, Forward(domain, reference=_reference(value)))


def _in_bundle_order(editor: Editor, stored: list[Forward], typed: list[Step]) -> list[Step]:
    domains = [step.domain for step in typed]
    for domain in domains:
        if domains.count(domain) > 1:
            raise UsageError(f"{domain} is edited twice; keep one edit, or add --in-order to apply both")
    by_domain = {step.domain: step for step in (*stored, *typed)}
    return [by_domain[domain] for domain in editor.domains if domain in by_domain]


def _with_strengths(editor: Editor, steps: list[Step], options: list[str]) -> list[Step]:
    strengths = {}
    for option in options:
        name, _, number = option.rpartition("=")
        domain = name and find_name(name, editor.domains, "domain")
        if domain and all(step.domain != domain for step in steps):
            raise UsageError(f"--strength {option} has no {domain} edit to apply to")
        try:
            strengths[domain] = float(number)
        except ValueError:
            raise UsageError(f"--strength takes a number or DOMAIN=NUMBER, not {option!r}") from None
    return [
        replace(step, strength=checked_strength(strengths.get(step.domain, strengths.get("", step.strength))))
        for step in steps
    ]


def _report(work: Work) -> bool:
    if not work.error:
        _say(f"wrote {work.job.output}" + (f" ({work.note})" if work.note else ""))
        return True
    message = describe(work.error)
    named = str(work.job.photo) in message or str(work.job.output) in message
    _say(f"error: {message}" if named else f"error: {work.job.photo}: {message}", error=True)
    return False


def _say(line: str, error: bool = False) -> None:
    """File names may hold anything, such as a newline or a terminal's escape codes."""
    stream = sys.stderr if error else sys.stdout
    line = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    if total == 1 or not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    console = Console(stderr=True, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        counter = bar.add_task("", total=total)
        yield lambda: bar.advance(counter)


def main() -> None:
    run_app(app)
