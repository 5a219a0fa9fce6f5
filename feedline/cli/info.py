"""``feedline info``."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from feedline.cli.output import console, print_table
from feedline.core.jsonable import to_json
from feedline.shards.index import read_index
from feedline.shards.schema import Field

_LONGEST_META = 400


def info(dest: Annotated[Path, typer.Argument(help="The folder of a shard set.")]) -> None:
    """Show the size, fields and origin of a shard set."""
    index = read_index(dest.expanduser())
    facts: list[list[object]] = [
        ["Samples", f"{sum(shard.nsamples for shard in index.shards):,}"],
        ["Shards", f"{len(index.shards):,}"],
        ["Size", decimal(sum(shard.filesize for shard in index.shards))],
        ["Pipeline", index.pipeline],
        ["Written by", index.written_by],
    ]
    for name, value in index.meta.items():
        text = to_json(value)
        facts.append([f"meta.{name}", text[:_LONGEST_META] + "..." * (len(text) > _LONGEST_META)])
    print_table(facts)
    console.print()
    fields: list[list[object]] = [
        [name, ", ".join(field.codecs), *_layout(field)] for name, field in index.schema.items()
    ]
    print_table(fields, "Field", "Codec", "Dtype", "Shape")


def _layout(field: Field) -> tuple[str, str]:
    if field.mode == "RGB":
        return "uint8", "3×?×?"
    if field.shape is None:
        return field.dtype or "", ""
    sides = "×".join("?" if side is None else str(side) for side in field.shape)
    return field.dtype or "varies", sides or "scalar"
