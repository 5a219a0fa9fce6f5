"""``feedline preview``."""

import re
from pathlib import Path
from typing import Annotated

import typer

import feedline as fl
from feedline.cli.data import Arguments, Source, build
from feedline.cli.output import counted, say
from feedline.core.errors import UsageError

_SHEET = Path("sheet.png")


def preview(
    source: Source,
    arguments: Arguments = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png or .jpg.")] = _SHEET,
    count: Annotated[
        int, typer.Option("--count", "-n", min=1, max=1024, help="Samples to show.")
    ] = 24,
    bands: Annotated[
        str | None,
        typer.Option(help="The bands to show as red, green and blue, as in 3,2,1, or one as grey."),
    ] = None,
) -> None:
    """Draw some samples, after augmentation, on one sheet."""
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UsageError(f"{output} must end in .png or .jpg")
    if bands is not None and not re.fullmatch(r"\d+(,\d+,\d+)?", bands := bands.replace(" ", "")):
        raise UsageError(f"--bands takes one number or three, as in 3,2,1, not {bands!r}.")
    chosen = [*map(int, bands.split(","))] if bands else None
    sheet = fl.preview(build(source, arguments), count, bands=chosen)
    output.expanduser().parent.mkdir(parents=True, exist_ok=True)
    sheet.save(output.expanduser())
    say(f"Drew {counted(sheet.info['samples'], 'sample')} to {output}.")
