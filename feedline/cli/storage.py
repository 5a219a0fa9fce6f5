"""``feedline verify``, ``feedline index`` and ``feedline cache``."""

from typing import Annotated

import typer

import feedline as fl
from feedline.cli.data import AsJson
from feedline.cli.output import complain, counted, print_json, print_table, say
from feedline.core.errors import size_text, unknown
from feedline.storage.disk_cache import KINDS, DiskCache, cache_root

Shards = Annotated[list[str], typer.Argument(help="A folder, URL, pattern, wids index or tars.")]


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
    unclosed: Annotated[
        bool, typer.Option("--unclosed", help="Take tars that lack their end marker.")
    ] = False,
) -> None:
    """Index other tools' tars, and put each index beside its tar for every reader to use."""
    from feedline.shards.finding import OwnSet, find
    from feedline.shards.foreign.files import each_tar
    from feedline.shards.foreign.indexing import Rules
    from feedline.storage.stores import Stores

    found, cache = find(shards, Stores()), DiskCache("shards")
    if isinstance(found, OwnSet):
        return say(f"{found.folder} was written by Feedline, and is indexed already.")
    faults = each_tar("Indexing", found, lambda tar: tar.publish(cache), Rules(unclosed))
    for fault in faults:
        complain(fault)
    say(f"Indexed {len(found) - len(faults):,} of {counted(len(found), 'tar')}.")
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
