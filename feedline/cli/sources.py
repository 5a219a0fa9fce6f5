"""From the words of a command line to a pipeline."""

from pathlib import Path

import feedline as fl
from feedline.plugins.arguments import Typed
from feedline.plugins.registry import registry
from feedline.shards.index import INDEX_NAME


def parse_pairs(words: list[str]) -> dict[str, Typed]:
    pairs = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not (name and equals):
            raise fl.UsageError(f"{word!r} is not of the form name=value. Quote any spaces.")
        if name in pairs:
            raise fl.UsageError(f"{name}= is given twice. Keep one.")
        pairs[name] = Typed(value)
    return pairs


def build_pipeline(source: str, words: list[str]) -> "fl.Pipeline":
    """``source`` is a registered name, or else the folder of a shard set."""
    arguments = parse_pairs(words)
    folder = Path(source).expanduser()
    if source in (entry.name for entry in registry().entries("source")) or not (
        folder.is_dir() or "/" in source
    ):
        return fl.source(source, **arguments)
    if folder.is_dir() and not (folder / INDEX_NAME).exists() and not any(folder.glob("*.idx")):
        raise fl.UsageError(
            f"{source} is not a shard set. To read its files, name a source and give the folder "
            f"as an argument, as in: image_folder DEST path={source}"
        )
    return fl.source("shards", **{"path": folder, **arguments})
