"""``feedline write``, ``feedline verify``, ``feedline index`` and ``feedline cache``."""

import pickle
import re
import time
from typing import Annotated, Any

import typer

import feedline as fl
from feedline.cli.data import Arguments, AsJson, Source, build, parse_pairs, shard_index
from feedline.cli.output import complain, counted, print_json, print_table, say
from feedline.contract.values.pictures import PICTURE_MODES
from feedline.core.errors import size_text, unknown
from feedline.storage.cache.disk_cache import KINDS, DiskCache, cache_root
from feedline.storage.urls import redacted

Shards = Annotated[list[str], typer.Argument(help="A folder, URL, pattern, wids index or tars.")]
Part = Annotated[
    str | None,
    typer.Option(metavar="I/N", help="Do part I, from 0, of N; or 'auto' under torchrun or Slurm."),
]
Executor = Annotated[str | None, typer.Option(metavar="ray", help="Hand the parts to Ray.")]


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
    part: Part = None,
    executor: Executor = None,
    on_error: Annotated[
        str | None, typer.Option(metavar="skip", help="Leave out samples that cannot be read.")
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
    options = {"workers": workers, "part": _parse_part(part), "executor": executor}
    options = {name: value for name, value in options.items() if value is not None}
    if options and not isinstance(data, fl.Pipeline):
        raise fl.UsageError(f"a stream is written in one piece, without --{next(iter(options))}")
    if append and not isinstance(data, fl.Pipeline):
        raise fl.UsageError("a stream cannot be appended. Write it to a set, and append that set.")
    if on_error and not isinstance(data, fl.Pipeline):
        raise fl.UsageError("a stream cannot skip. Drop its bad samples with filter().")
    options |= ({"append": True} if append else {}) | ({"on_error": on_error} if on_error else {})
    written = data.write(dest, samples_per_shard, codecs=codecs, overwrite=overwrite, **options)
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


def verify(shards: Shards, as_json: AsJson = False) -> None:
    """Read all of a shard set and list every fault. Exits with 1 if there is one."""
    faults = fl.verify(shards)
    if as_json:
        print_json({"passed": not faults, "faults": faults})
    else:
        for line in [*faults, f"Found {counted(len(faults), 'fault')}."]:
            say(line)
    raise typer.Exit(bool(faults))


def index(
    shards: Shards,
    to: Annotated[
        str | None, typer.Option(help="A folder or URL for the indexes, if not beside the tars.")
    ] = None,
    part: Part = None,
    executor: Executor = None,
    unclosed: Annotated[
        bool, typer.Option("--unclosed", help="Take tars that lack their end marker.")
    ] = False,
) -> None:
    """Index other tools' tars once, so that every reader opens them in a few requests."""
    from feedline.pipelines.writing.job import checked_part
    from feedline.pipelines.writing.on_ray import MOST_TASKS, run_on_ray
    from feedline.shards.finding import OwnSet, find, folder_at
    from feedline.shards.foreign.indexing import Rules
    from feedline.shards.foreign.publishing import Indexing
    from feedline.storage.remote.stores import Stores

    if executor not in (None, "ray"):
        raise unknown("executor", executor, ["ray"], "--executor")
    if executor and part:
        raise fl.UsageError("give --part or --executor, not both")
    (number, parts), stores = checked_part(_parse_part(part)), Stores()
    if isinstance(found := find(shards, stores), OwnSet):
        return say(f"{found.folder} was written by Feedline, and is indexed already.")
    job = Indexing(found, Rules(PICTURE_MODES, unclosed), folder_at(to, stores) if to else None)
    job.check()
    if executor:
        tasks = min(len(found), MOST_TASKS)
        done = run_on_ray("indexing", Indexing.index_part, pickle.dumps(job), tasks, {})
    else:
        done = [job.index_part(number, parts)]
    summaries = {n: summary for each in done for n, summary in each.summaries.items()}
    faults = [fault for each in done for fault in each.faults]
    for fault in faults:
        complain(fault)
    say(f"Indexed {len(summaries):,} of {counted(len(summaries) + len(faults), 'tar')}.")
    if parts == 1:
        job.publish(summaries)
    elif not job.publish_part(number, parts, summaries):
        say("The last part to finish writes the manifest.")
    raise typer.Exit(bool(faults))


def cache(
    kinds: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(KINDS)}.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove all that is not in use.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show or clear what Feedline keeps on disk."""
    if others := set(kinds or ()) - set(KINDS):
        raise unknown("kind", min(others), KINDS)
    report = {}
    for kind in kinds or KINDS:
        each = DiskCache(kind)
        if clear and each.entries():
            each.shrink(0)
        sizes = [status.st_size for _, status in each.entries()]
        report[kind] = {"entries": len(sizes), "bytes": sum(sizes), "limit": each.capacity}
    if as_json:
        return print_json({"folder": cache_root(), "kinds": report})
    say(f"In {cache_root()}:")
    rows = [
        [k, f"{r['entries']:,}", size_text(r["bytes"]), size_text(r["limit"])]
        for k, r in report.items()
    ]
    print_table(rows, "Kind", ">Entries", ">Size", ">Limit")
