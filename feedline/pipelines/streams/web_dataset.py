"""Giving a ``webdataset.WebDataset`` its part. It shuffles by the clock, so ranks cannot stride."""

import copy
import functools
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from feedline.core.errors import UsageError
from feedline.storage.urls import parent_and_name

_GROUPING = ("group_by_keys", "tarfile_samples")
_OPENING = ("StreamingOpen", "FileCache", "url_opener", "tar_file_expander", *_GROUPING)
_SPLITTERS = ("single_node_only", "split_by_node", "split_by_worker")


def is_web_dataset(made: Any) -> bool:
    return isinstance(made, getattr(sys.modules.get("webdataset"), "DataPipeline", ()))


def without_places(item: Any) -> Any:
    """Where a sample was read from differs between machines, and may hold credentials."""
    if isinstance(item, dict) and "__url__" in item:
        return {
            name: value for name, value in item.items() if name not in ("__url__", "__local_path__")
        }
    return item


def folders_of(dataset: Any) -> dict[str, None]:
    urls = getattr(dataset.pipeline[0], "urls", ()) if is_web_dataset(dataset) else ()
    return dict.fromkeys(parent_and_name(os.fspath(url))[0] for url in urls)


def part_of(dataset: Any, rank: int, world_size: int) -> Any:
    """A copy that reads every world_size-th shard, or sample if there are too few shards."""
    import webdataset

    part = copy.copy(dataset)
    shards, *stages = (stage for stage in dataset.pipeline if _name(stage) not in _SPLITTERS)
    part.pipeline = [shards, *stages]
    if world_size == 1 or type(shards).__name__.startswith("ResampledShard"):
        return part
    names = [_name(stage) for stage in stages]
    grouped = next((n for n, name in enumerate(names, 1) if name in _GROUPING), 0)
    # Any other stage before the tars open may be a splitter of the user's own.
    foreign = [name for name in names[:grouped] if name not in _OPENING and "shuffle" not in name]
    if not isinstance(shards, webdataset.SimpleShardList) or not grouped or foreign:
        raise UsageError(
            "this webdataset pipeline has stages of its own before its samples, so Feedline cannot "
            "divide it between ranks. Let it divide itself, and give partitioned=True."
        )
    if len(shards.urls) >= world_size:
        part.pipeline[0] = webdataset.SimpleShardList(shards.urls[rank::world_size], shards.seed)
        return part
    opening = [stage for stage in stages[:grouped] if "shuffle" not in _name(stage)]
    every = functools.partial(_every, rank, world_size)
    part.pipeline = [webdataset.SimpleShardList(shards.urls), *opening, every, *stages[grouped:]]
    return part


def _every(rank: int, world_size: int, samples: Iterable[Any]) -> Iterator[Any]:
    return itertools.islice(samples, rank, None, world_size)


def _name(stage: Any) -> str:
    function = getattr(stage, "f", stage)
    return str(getattr(function, "__name__", type(function).__name__))
