"""Options that `ccr-train` and `ccr-bench quality` share."""

import math
from pathlib import Path
from typing import Annotated, Literal

from typer import BadParameter, Option

from ccr_runtime.errors import UsageError


def finite(number: float | None) -> float | None:
    if number is not None and not math.isfinite(number):
        raise BadParameter("it must be a finite number")
    return number


JUDGE_FILE = Path("ccr-judge.safetensors")

Data = Annotated[Path, Option(help="A folder of faces, with a label file or with folders by attribute.")]
Labels = Annotated[Path | None, Option(help="CelebA's attribute file or a CSV file, if not found in --data.")]
Domains = Annotated[
    list[str] | None,
    Option(
        "--domain",
        help="NAME, NAME=COLUMN or NAME=ATTRIBUTE:COLUMN,... Repeatable. "
        "[default: the domain folders; else hair, bangs, glasses]",
    ),
]
Align = Annotated[
    Path | None,
    Option(metavar="BUNDLE", help="The pictures are photos: align them with this bundle's detector."),
]
Masks = Annotated[Path | None, Option(help="Region masks: DOMAIN/PICTURE.png, or CelebAMask-HQ's layout.")]
Regions = Annotated[
    list[str] | None,
    Option("--region", help="DOMAIN=X,Y,RADIUS_X,RADIUS_Y on a 256 px face, or DOMAIN=none."),
]
SkipBad = Annotated[
    bool, Option("--skip-bad", help="Leave out missing and unreadable files instead of stopping.")
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1)]
Minutes = Annotated[
    float | None, Option(min=0.001, callback=finite, help="A time budget; the schedule is fitted to it.")
]
Device = Annotated[Literal["auto", "cpu", "cuda"], Option()]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16"],
    Option(help="auto: BF16 on a GPU that has it, else FP16; FP32 on a CPU."),
]
Backbone = Annotated[str, Option(help="A ResNet-18: a repository on the model hub, or a safetensors file.")]


def check_alignment(align: bool, masks: Path | None) -> None:
    if align and masks:
        raise UsageError("--masks are for aligned crops, so they cannot go with --align; use --region")
