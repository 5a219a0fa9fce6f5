"""From the words of a command line to a pipeline."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

import feedline as fl
from feedline.contract.arguments import CommandLineText
from feedline.contract.registry import registry
from feedline.core.errors import listing
from feedline.plugins.sources.shards import Shards
from feedline.shards.format.index import Index
from feedline.storage.compressed import plain_suffix
from feedline.storage.file_kinds import ARROW, DELIMITED, PARQUET, kind_of
from feedline.storage.urls import redacted

Source = Annotated[str, typer.Argument(help="A source's name, a recipe file, or shards.")]
Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="NAME=VALUE", help="The source's arguments, or STAGE.NAME=VALUE."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Report as JSON.")]


def parse_pairs(words: list[str] | None) -> dict[str, CommandLineText]:
    pairs = {}
    for word in words or ():
        name, equals, value = word.partition("=")
        if not (name and equals):
            raise fl.UsageError(f"{word!r} is not of the form name=value. Quote spaces and globs.")
        if name in pairs:
            raise fl.UsageError(f"{name}= is given twice. Keep one.")
        pairs[name] = CommandLineText(value)
    return pairs


def is_registered(source: str) -> bool:
    return source in registry().names("source")


def build(source: str, words: list[str] | None) -> Any:
    """A pipeline or a stream."""
    from feedline.pipelines.recipes import load, registered_source
    from feedline.shards.finding import NoTarsError

    arguments = parse_pairs(words)
    path = Path(os.path.expanduser(source))
    if source.lower().endswith(".toml"):
        if isinstance(made := load(path, **arguments), dict):
            raise fl.UsageError(
                f"{redacted(source)} makes the parts {listing(made)}. Add part={next(iter(made))}"
            )
        return made
    if is_registered(source) or not (path.exists() or set(source) & set("/.*{")):
        return registered_source(source, arguments)
    is_json_lines = plain_suffix(source) in (".jsonl", ".ndjson")
    if is_json_lines or kind_of(source) in (PARQUET, ARROW, DELIMITED):
        return fl.source("table", **{"path": source, **arguments})
    try:
        return fl.source("shards", **{"path": source, **arguments})
    except NoTarsError as error:
        name = "table" if "'table'" in str(error) else "image_folder"
        hint = f"To read other files, name a source, as in: {name} path={redacted(source)}"
        if source.isidentifier():
            hint += ". If you meant a source of your own, add --plugin with its file."
        raise fl.ShardError(f"{error} {hint}") from None


def opened_shards(data: Any) -> Shards | None:
    """The source of a shard set that has been opened, with no stage after it."""
    from feedline.pipelines.plan.tree import sources_among

    if isinstance(data, fl.Pipeline) and (nodes := sources_among([data._node])):
        source = nodes[0].adapter.source
        return source if isinstance(source, Shards) else None
    return None


def shard_index(data: Any) -> Index | None:
    source = opened_shards(data)
    return source.index if source else None
