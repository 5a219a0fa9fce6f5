"""``feedline write``."""

import time
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

import feedline as fl
from feedline.cli.output import console, counted, printable
from feedline.cli.sources import build_pipeline, parse_pairs
from feedline.shards.index import read_index


def write(
    source: Annotated[str, typer.Argument(help="A source's name, or the folder of a shard set.")],
    dest: Annotated[str, typer.Argument(help="A new or empty folder.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", help="The source's arguments.")
    ] = None,
    samples_per_shard: Annotated[
        int | None, typer.Option(help="By default, as many as make about 128 MB.")
    ] = None,
    codec: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=CODEC", help="As in x=npy.zst; repeatable.")
    ] = None,
    workers: Annotated[int | None, typer.Option(help="Threads, each writing a shard.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a shard set that is there.")
    ] = False,
) -> None:
    """Write a source to shards. After an interruption, the same command continues."""
    if "=" in dest and dest.partition("=")[0].isidentifier():
        raise fl.UsageError(
            f"the destination is missing before {dest!r}. For a folder of that name, write ./{dest}"
        )
    began = time.monotonic()
    pipeline = build_pipeline(source, arguments or [])
    codecs = {field: str(name) for field, name in parse_pairs(codec or []).items()}
    pipeline.write(dest, samples_per_shard, codecs=codecs, workers=workers, overwrite=overwrite)
    shards = read_index(Path(dest).expanduser()).shards
    console.print(
        f"Wrote {counted(len(pipeline), 'sample')} to {printable(dest)}: "
        f"{counted(len(shards), 'shard')}, {decimal(sum(s.filesize for s in shards))}, "
        f"in {time.monotonic() - began:.1f} s.",
        soft_wrap=True,
    )
