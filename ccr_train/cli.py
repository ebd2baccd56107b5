"""The `ccr-train` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from ccr_runtime.command import new_app, run_app
from ccr_runtime.errors import BundleError, UsageError, needs_extra
from ccr_train import options
from ccr_train.hisd_cli import import_hisd
from ccr_train.recipe import BACKBONE, Method, Recipe, parse_weights
from ccr_train.schedule import Budget

app = new_app("Train a face editor, or the classifier that judges it.")


@app.command()
def fit(
    data: options.Data,
    out: Annotated[Path, Option(help="The run's folder. Repeat the command to resume.")] = Path("ccr-run"),
    start_from: Annotated[
        str | None, Option("--from", metavar="FILE", help="A checkpoint to start from, or 'embedded'.")
    ] = None,
    domain: options.Domains = None,
    stage: Annotated[
        list[int] | None,
        Option(
            min=1, max=3, help="1: E and G. 2: each domain. 3: paths. [default: all; with --from, 2 and 3]"
        ),
    ] = None,
    method: Annotated[
        Method, Option(help="full: the paper's five losses. supervised: no critic, which suits a CPU.")
    ] = "full",
    labels: options.Labels = None,
    align: options.Align = None,
    masks: options.Masks = None,
    region: options.Regions = None,
    pairs: Annotated[
        list[str] | None, Option(help="DOMAIN=shade, paste or recolour: how to composite its pairs.")
    ] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A yes/no label to preserve. [default: Male, Young]")
    ] = None,
    skip_bad: options.SkipBad = False,
    steps: Annotated[int | None, Option(min=1, help="Steps in all, shared among the stages.")] = None,
    minutes: options.Minutes = None,
    batch: Annotated[int | None, Option(min=1, help="Faces per process. [default: 48; on a CPU, 4]")] = None,
    rate: Annotated[
        float, Option(min=0, callback=options.finite, help="A factor on every learning rate.")
    ] = 1.0,
    weight: Annotated[list[str] | None, Option(help="LOSS=NUMBER; 0 turns a loss off.")] = None,
    seed: options.Seed = 0,
    check_every: Annotated[
        int | None, Option(min=1, help="Steps between validating and saving. [default: 1000; on a CPU, 100]")
    ] = None,
    size: Annotated[int | None, Option(max=1024, help="A new model's picture size. [default: 256]")] = None,
    width: Annotated[int | None, Option(min=4, max=128, help="A new model's width. [default: 32]")] = None,
    fusion: Annotated[
        Literal["full", "attention", "affine", "none"] | None,
        Option(help="An ablation, named for the part that it keeps. [default: full]"),
    ] = None,
    order: Annotated[str, Option(help="The fixed order of domains on a canvas, with commas between.")] = "",
    licence: Annotated[str | None, Option(help="The terms that your pictures put on the weights.")] = None,
    backbone: options.Backbone = BACKBONE,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    compiled: Annotated[
        bool | None,
        Option("--compile/--no-compile", help="Compile and capture the step. [default: on a GPU]"),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the data and try one step of each stage.")
    ] = False,
) -> None:
    """Train an editor, or add a domain to one."""
    weights = parse_weights(weight or [])
    options.check_alignment(bool(align), masks)
    with needs_extra("train"):
        from ccr_train.checkpoint import EMBEDDED
        from ccr_train.data.faces import Source
        from ccr_train.devices import choose_machine, joined
        from ccr_train.fit import Trainer
        from ccr_train.job import Start, prepare

    checkpoint = EMBEDDED if start_from == "embedded" else Path(start_from) if start_from else None
    stages = sorted(set(stage or ([2, 3] if checkpoint else [1, 2, 3])))
    shape = {"size": size, "width": width, "translator_width": width and 4 * width, "fusion": fusion}
    start = Start(
        checkpoint,
        {name: value for name, value in shape.items() if value is not None},
        [name.strip() for name in order.split(",") if name.strip()],
        licence,
    )
    with joined(choose_machine(device, precision)) as machine:

        def say(line: str) -> None:
            if machine.rank == 0:
                typer.echo(line)

        recipe = Recipe(
            domains=domain or [],
            stages=stages,
            method=method,
            batch=batch or (48 if machine.is_gpu else 4),
            seed=seed,
            rate=rate,
            weights=weights,
            regions=region or [],
            pairs=pairs or [],
            keep=keep or [],
            backbone=backbone,
        )
        job = prepare(recipe, start, Source(data, labels, align, skip_bad), masks, steps, minutes, say)
        say(f"licence: {job.provenance.licence}")
        say(f"{machine.processes} x {machine.device.type}, {str(machine.dtype).removeprefix('torch.')}")
        if job.critic and not machine.is_gpu:
            say("note: a critic needs days on a CPU; --method supervised gives rough edits in minutes")
        check_every = check_every or (1000 if machine.is_gpu else 100)
        trainer = Trainer(
            job, machine, out, check_every, machine.is_gpu if compiled is None else compiled, say
        )
        if dry_run:
            trainer.dry_run()
        else:
            trainer.run()


@app.command()
def classifier(
    data: options.Data,
    out: Annotated[Path, Option(help="Where `ccr-bench quality` finds the judge.")] = options.JUDGE_FILE,
    domain: options.Domains = None,
    labels: options.Labels = None,
    align: options.Align = None,
    skip_bad: options.SkipBad = False,
    steps: Annotated[int, Option(min=1)] = 1500,
    minutes: options.Minutes = None,
    batch: Annotated[int, Option(min=2)] = 32,
    size: Annotated[int, Option(min=64, max=256, help="The side to which the judge scales faces.")] = 128,
    seed: options.Seed = 0,
    backbone: options.Backbone = BACKBONE,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Train the judge that `ccr-bench quality` uses."""
    with needs_extra("train"):
        import torch

        from ccr_train.data.faces import Source, check_classes, load_faces, read_domains
        from ccr_train.data.labels import default_domains
        from ccr_train.data.table import read_table
        from ccr_train.devices import choose_machine
        from ccr_train.judge import Judge, JudgeConfig, load_judge, pretrained_resnet, save_judge
        from ccr_train.judge_training import train_judge

    if out.exists():
        try:
            load_judge(out)
        except BundleError as error:
            raise UsageError(f"{out} exists and is not a judge; choose another --out") from error
    machine, table = choose_machine(device, precision), read_table(data, labels)
    domains = read_domains(table, domain or default_domains(table), {})
    faces = load_faces(table, domains, Source(data, labels, align, skip_bad), 256, typer.echo)
    check_classes(faces, typer.echo)
    out.parent.mkdir(parents=True, exist_ok=True)
    config = JudgeConfig(
        {name: found.attributes for name, found in domains.items()},
        {name: found.spec for name, found in domains.items()},
        size,
        f"{Path(backbone).name}, fine-tuned on {len(faces.usable)} faces in {data.resolve().name}",
    )
    torch.manual_seed(seed)
    judge = Judge(config, pretrained_resnet(backbone))
    train_judge(judge, faces, Budget(steps, minutes and minutes * 60), batch, seed, machine, typer.echo)
    save_judge(judge, out)
    typer.echo(f"wrote {out}")


app.command("import-hisd")(import_hisd)


def main() -> None:
    run_app(app)
