"""ccr-train import-hisd."""

from pathlib import Path
from typing import Annotated

import typer

from ccr_runtime.errors import UsageError, needs_extra


def import_hisd(
    checkpoint: Annotated[Path, typer.Argument(help="HiSD's generator file, gen_*.pt.")],
    config: Annotated[Path, typer.Option(help="The YAML config that it was trained with.")],
    out: Annotated[Path, typer.Option(help="The CCR checkpoint to write (.safetensors).")],
) -> None:
    """Turn a HiSD model into a CCR checkpoint, for ccr-export --checkpoint."""
    if out.is_dir():
        raise UsageError(f"{out} is a folder; --out needs a file name")
    if out.exists() and any(source.exists() and out.samefile(source) for source in (checkpoint, config)):
        raise UsageError(f"--out would overwrite the input {out}")
    with needs_extra("train"):
        from ccr_train.checkpoint import save_checkpoint
        from ccr_train.hisd_import import read_hisd
    imported = read_hisd(checkpoint, config)
    out.parent.mkdir(parents=True, exist_ok=True)
    save_checkpoint(imported, out)
    for domain, attributes in imported.model.config.domains.items():
        typer.echo(f"{domain}: {', '.join(attributes)}")
    typer.echo(f"Licence: {imported.provenance.licence}\nwrote {out}")
