"""Shard sets and published indexes of earlier releases. They open as they are, but a ``write``
has to recognise its own set, and ``verify`` an index that was made by other rules."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.contract.codec_adapter import Codecs
from feedline.contract.encoded import restored
from feedline.contract.secrets import masked
from feedline.contract.values.copies import as_array
from feedline.contract.values.pictures import PICTURE_CODECS, PICTURE_MODES
from feedline.core.batch import Sample, same_values, samples_of
from feedline.core.errors import RowError, ShardError, UsageError
from feedline.migrations.first_release import FirstRules, order_as_stored
from feedline.migrations.releases import as_released, warn_of_earlier_order
from feedline.pipelines.nodes.source import from_name
from feedline.pipelines.plan.calls import Built, Lineage
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.reading import read_in_chunks
from feedline.shards.finding import faults_of
from feedline.shards.format.index import Index
from feedline.shards.writing.destination import Destination
from feedline.shards.writing.planning import plan_name
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.folder import Folder
from feedline.storage.remote.stores import Stores

EARLIER_RULES = [FirstRules(PICTURE_MODES)]
_COMPARED_OF_A_SHARD = 16


def earlier_plan_names(lineage: Lineage, settings: list[Any], base: Index | None) -> list[str]:
    """4abc4dd listed the fields in ``gz`` or ``png`` again, whose bytes it had changed."""
    pipelines = [lineage.name]
    if not lineage.evidence:  # ae291b4 knew of none, so a set of its own may have other data.
        pipelines.append((lineage.text, *order_as_stored(lineage)))
    parts = {name: {c.partition("(")[0] for c in e.split(".")} for name, e in settings[2].items()}
    again = [name for name, codecs in parts.items() if codecs & {"gz", "png"}]
    return [plan_name(each, [*settings, *more], base) for each in pipelines for more in ([], again)]


def was_written(
    built: Built[Any], folder: Folder, samples_per_shard: int | None, codecs: Mapping[str, str]
) -> bool:
    """Whether a finished set began with this write, though in other bytes or another order."""
    place = Destination(folder)
    # A set that has grown names only its latest writer.
    if not ((index := place.index()) and (index.written_by == "feedline 0.1.0" or index.earlier)):
        return False
    first = index.at(1)
    if samples_per_shard and min(samples_per_shard, first.starts[-1]) != first.starts[1]:
        return False
    for earlier in (each for each in as_released(built) if _has_plan_of(each, first, codecs)):
        if faults := faults_of(folder.url, Stores(folder.storage_options), DiskCache("shards"), []):
            raise ShardError(
                f"{faults[0]} An earlier release wrote this set, in bytes that this one does not "
                "make. Restore it from a copy, or write it anew with overwrite=True."
            )
        if not _has_samples_of(earlier, first, folder, codecs):
            continue
        if earlier.lineage.order != built.lineage.order:
            warn_of_earlier_order("This set was written", earlier.lineage, built.lineage)
        if masked(index.pipeline) != index.pipeline:
            place.publish_index(replace(index, pipeline=masked(index.pipeline)))
        return True
    return False


def _has_plan_of(built: Built[Any], index: Index, chosen: Mapping[str, str]) -> bool:
    if not isinstance(built.node, Node):  # A stream's plan adds nothing to a look at every sample.
        are_kept = (c.split("(")[0] in index.schema[n].codecs for n, c in chosen.items())
        is_alike = masked(index.pipeline) == built.lineage.shown_text and not index.earlier
        return is_alike and chosen.keys() <= index.schema.keys() and all(are_kept)
    options = [_spellings(built, index, name, chosen) for name in index.schema]
    for spellings in itertools.product(*options):
        codecs = dict(zip(index.schema, spellings, strict=True))
        settings = [built.node.size, index.shards[0].nsamples, codecs]
        if index.plan in earlier_plan_names(built.lineage, settings, None):
            return chosen.keys() <= codecs.keys()
    return False


def _spellings(built: Built[Any], index: Index, name: str, chosen: Mapping[str, str]) -> set[str]:
    """How a field's codec may stand in its plan. Picture files went in beside any."""
    if name in chosen:
        return {Codecs()(chosen[name]).spelling}
    stored, preferred = set(index.schema[name].codecs), built.facts.records[name].codec
    return stored | ({"npy"} if stored & PICTURE_CODECS else set()) | {preferred or min(stored)}


def _has_samples_of(
    built: Built[Any], index: Index, folder: Folder, chosen: Mapping[str, str]
) -> bool:
    opening = {"path": folder.url, "storage_options": folder.storage_options, "version": 1}
    stored = from_name("shards", opening).node
    if isinstance(built.node, Node):
        spread = np.linspace(index.starts[:-1], index.starts[1:] - 1, _COMPARED_OF_A_SHARD)
        positions: Any = np.unique(spread.astype(np.int64))
        ours: Iterable[Sample] = _samples(built.node, positions)
    else:
        positions = range(stored.size)
        ours = (sample for rows in built.node.chunks(1) for _, sample in rows)
    for new, old in itertools.zip_longest(ours, _samples(stored, positions)):
        if new is None or old is None or new.keys() - {"__key__"} != old.keys():
            return False
        if not all(_came_back_as(new[n], old[n], index, n, chosen.get(n)) for n in old):
            return False
    return True


def _samples(node: Node, positions: Any) -> Iterator[Sample]:
    return (sample for batch in read_in_chunks(node, positions) for sample in samples_of(batch))


def _came_back_as(value: Any, back: Any, index: Index, name: str, spelling: str | None) -> bool:
    """As it was or, since ae291b4 did not check that, as its codec leaves it."""
    if same_values(as_array(value), back):
        return True
    field = index.schema[name]
    with contextlib.suppress(RowError, UsageError, ValueError):
        codec = Codecs()(spelling or field.codecs[0])
        (changed,) = codec.decode(codec.encode([value]))
        return same_values(restored(changed, field.mode, field.dtype, field.shape), back)
    return False
