"""``feedline write``."""

import re
import time
from typing import Annotated, Any

import typer

import feedline as fl
from feedline.cli.data import Arguments, Source, build, parse_pairs, shard_index
from feedline.cli.output import counted, say
from feedline.core.errors import size_text
from feedline.storage.urls import redacted


def write(
    source: Source,
    dest: Annotated[str, typer.Argument(help="A new or empty folder, or an object store's URL.")],
    arguments: Arguments = None,
    samples_per_shard: Annotated[
        int | None, typer.Option(help="By default, as many as make about 128 MB.")
    ] = None,
    codec: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=CODEC", help="As in x=npy.zst; repeatable.")
    ] = None,
    workers: Annotated[int | None, typer.Option(help="Threads, each writing a shard.")] = None,
    part: Annotated[
        str | None,
        typer.Option(
            metavar="I/N", help="Write part I, from 0, of N; or 'auto' under torchrun or Slurm."
        ),
    ] = None,
    executor: Annotated[
        str | None, typer.Option(metavar="ray", help="Hand the parts to Ray.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a shard set that is there.")
    ] = False,
    append: Annotated[
        bool, typer.Option("--append", help="Add to a shard set that is there.")
    ] = False,
) -> None:
    """Write a source to shards. The same command continues or repairs a set."""
    if "=" in dest and dest.partition("=")[0].isidentifier():
        raise fl.UsageError(
            f"the destination is missing before {dest!r}. For a folder of that name, write ./{dest}"
        )
    began, data = time.monotonic(), build(source, arguments)
    codecs = {field: str(name) for field, name in parse_pairs(codec).items()}
    division = {"workers": workers, "part": _parse_part(part), "executor": executor}
    division = {name: value for name, value in division.items() if value is not None}
    if division and not isinstance(data, fl.Pipeline):
        raise fl.UsageError(f"a stream is written in one piece, without --{next(iter(division))}")
    if append and not isinstance(data, fl.Pipeline):
        raise fl.UsageError("a stream cannot be appended. Write it to a set, and append that set.")
    division |= {"append": True} if append else {}
    written = data.write(dest, samples_per_shard, codecs=codecs, overwrite=overwrite, **division)
    if (index := shard_index(written)) is None:
        which = "this process's part" if part == "auto" else f"part {part}"
        return say(f"Wrote {which} to {redacted(dest)}. The set opens once all parts are there.")
    size = size_text(index.tar_bytes)
    if index.earlier:
        added = len(written) - int(index.starts[index.earlier[-1].shard_count])
        return say(
            f"Version {index.version} of {redacted(dest)} ends with these "
            f"{counted(added, 'sample')}, and has {len(written):,} in all ({size})."
        )
    say(
        f"Wrote {counted(len(written), 'sample')} to {redacted(dest)}: "
        f"{counted(len(written.blocks), 'shard')}, {size}, in {time.monotonic() - began:.1f} s."
    )


def _parse_part(text: str | None) -> Any:
    if text in (None, "auto"):
        return text
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text or "")):
        raise fl.UsageError(f"--part takes I/N, as in 0/8, or auto; not {text!r}")
    return int(match[1]), int(match[2])
