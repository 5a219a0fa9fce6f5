"""The functions that start a pipeline."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.contract.arguments import bind
from feedline.core.batch import Array
from feedline.core.checking import checked_weights, whole_number
from feedline.core.digest import digest, literal
from feedline.core.errors import UsageError
from feedline.pipelines.nodes.combine import Concat, Mix, independent
from feedline.pipelines.nodes.lineage import Lineage
from feedline.pipelines.nodes.starting import (
    Start,
    from_factory,
    from_name,
    from_object,
    object_arguments,
)
from feedline.pipelines.ordering.schedule import forks
from feedline.pipelines.pipeline import Pipeline
from feedline.pipelines.released import joined_with_twin, with_twin


def source(what: Any, /, **arguments: Any) -> Pipeline:
    """A registered source by name, a source's class, or any object with a length and items.

    ``fields=`` names the parts of samples that are tuples. With ``seed_globals=True``, the default
    for a torch Dataset, the global generators are seeded for each position and then restored.
    """
    if isinstance(what, str):
        return _started(from_name(what, arguments))
    if isinstance(what, type):
        return _started(from_factory(what.__name__, what, arguments))
    if isinstance(what, os.PathLike):
        raise UsageError("source() takes a name or an object. For a shard set, use fl.open(path).")
    if isinstance(what, Mapping):
        raise UsageError("for a dict of columns, use fl.source('arrays', data={...}).")
    options = bind("a source object", object_arguments, arguments).values
    if isinstance(what, Pipeline):
        return what
    return _started(from_object(type(what).__name__, what, {}, **options))


def open(
    url: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    fields: str | Sequence[str] | None = None,
    verify: bool = True,
    decode: Mapping[str, Callable[[bytes], Any]] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Pipeline:
    """WebDataset shards, local or remote: a folder, a tar, a glob, a brace pattern or a wids index.

    Each member's checksum is checked as it is read, unless ``verify=False``. ``decode`` gives
    functions for extensions of foreign shards, as in ``{"pkl": pickle.loads}``.
    """
    storage = {"storage_options": storage_options, "cache_dir": cache_dir, "cache_size": cache_size}
    return source("shards", path=url, fields=fields, verify=verify, decode=decode, **storage)


def verify(
    url: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Read all of a shard set where it is stored, and return a line for each fault."""
    from feedline.shards.opening import faults_of
    from feedline.storage.disk_cache import DiskCache
    from feedline.storage.stores import Stores

    return faults_of(url, Stores(storage_options), DiskCache("shards"))


def mix(
    pipelines: Iterable[Pipeline], weights: Sequence[float] | None = None, size: int | None = None
) -> Pipeline:
    """Interleave pipelines in exact proportion, equal by default, ``size`` samples to an epoch.

    Each pipeline runs on through its own epochs, so a short one cycles.
    """
    parts = _checked_parts("mix", pipelines)
    shares = np.ones(len(parts)) if weights is None else checked_weights(weights, "weights")
    if len(shares) != len(parts):
        raise UsageError(f"mix() got {len(shares)} weights for {len(parts)} pipelines")
    return joined_with_twin(functools.partial(_mixed, shares=shares, size=size), parts)


def _mixed(parts: list[Pipeline], shares: Array, size: int | None) -> Pipeline:
    length = sum(map(len, parts)) if size is None else whole_number("size", size)
    arguments = f", weights={literal(shares.tolist())}, size={length}"
    tree = forks(shares[shares > 0])
    stamp = digest(tree, shares > 0, str(length))
    lineage = Lineage.of_parts("mix", [part._lineage for part in parts], arguments, stamp)
    lineage, key = lineage.keyed("mix", None)
    drawn = independent([part._node for part, share in zip(parts, shares, strict=True) if share])
    return Pipeline(Mix(drawn, tree, length, key), lineage)


def concat(pipelines: Iterable[Pipeline]) -> Pipeline:
    """One pipeline after another, each sample once an epoch."""
    return joined_with_twin(_concatenated, _checked_parts("concat", pipelines))


def _concatenated(parts: list[Pipeline]) -> Pipeline:
    lineage = Lineage.of_parts("concat", [part._lineage for part in parts])
    return Pipeline(Concat(independent([part._node for part in parts])), lineage)


def _started(start: Start) -> Pipeline:
    pipeline, twin = Pipeline(start.node, start.lineage), start.twin
    return pipeline if twin is None else with_twin(pipeline, lambda: _started(twin()))


def _checked_parts(name: str, pipelines: Iterable[Pipeline]) -> list[Pipeline]:
    parts = [] if isinstance(pipelines, Pipeline) else list(pipelines)
    if not parts or not all(isinstance(part, Pipeline) for part in parts):
        raise UsageError(f"{name}() takes a list of one or more pipelines, as in {name}([a, b])")
    numbers: dict[str, int] = {}
    labels: dict[int, str] = {}
    for part in parts:
        for label, number in part._node.meta.get("class_to_idx", {}).items():
            earlier = numbers.setdefault(label, number), labels.setdefault(number, label)
            if earlier != (number, label):
                warnings.warn(
                    f"{name}() joins pipelines that number their classes differently: {label!r} is "
                    f"{number} in only some of them. Renumber their labels with map() first.",
                    stacklevel=3,
                )
                return parts
    return parts
