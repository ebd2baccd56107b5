"""What every `ccr-*` command shares: short errors and honest exit codes."""

import gc
import logging
import sys
from typing import NoReturn

import typer

from ccr_runtime.errors import CCRError, UsageError


def new_app(summary: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=summary, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def run_app(app: typer.Typer) -> NoReturn:
    """Exit with 0 on success, 2 for a wrong call and 1 for any other failure."""
    progress = logging.getLogger(
        "ccr_runtime"
    )  # the runtime never prints, but a command should show a long build
    progress.handlers = [logging.StreamHandler()]
    progress.setLevel(logging.INFO)
    # Importing torch makes millions of lasting objects; walking them again and again costs seconds.
    gc.set_threshold(50_000)
    try:
        sys.exit(app(standalone_mode=False))
    except (CCRError, OSError, MemoryError) as error:
        message, code = describe(error), 2 if isinstance(error, UsageError) else 1
    except typer.TyperException as error:
        message, code = f"{error.format_message()} (see --help)", error.exit_code
    typer.echo(f"error: {message}", err=True)
    sys.exit(code)
