"""Shard sets and published indexes of earlier releases. They open as they are, but a ``write``
has to recognise its own set, and ``verify`` an index that was made by other rules."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.contract.codec_adapter import Codecs
from feedline.contract.encoded import restored
from feedline.contract.secrets import as_given, masked
from feedline.contract.values.copies import as_array
from feedline.contract.values.pictures import PICTURE_CODECS, PICTURE_MODES
from feedline.core.batch import ORIGIN, Array, Batch, Indices, Sample, same_values, samples_of
from feedline.core.errors import RowError, ShardError, UsageError
from feedline.core.terminal import progress
from feedline.kernels.origins import LOT_COLUMN
from feedline.kernels.random import row_keys
from feedline.migrations import second_release
from feedline.migrations.first_release import FirstRules, order_as_stored
from feedline.migrations.releases import as_released
from feedline.migrations.second_release import SecondRules
from feedline.pipelines.nodes.source import from_name
from feedline.pipelines.plan.calls import Built, Lineage
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.reading import read_in_chunks
from feedline.pipelines.plan.tree import code_of
from feedline.shards.finding import faults_of
from feedline.shards.format.index import Index
from feedline.shards.writing.destination import Destination, OtherSetError
from feedline.shards.writing.growing import refused_append
from feedline.shards.writing.notes import Grounds, unless_done
from feedline.shards.writing.planning import plan_name
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.folder import Folder
from feedline.storage.remote.stores import Stores

EARLIER_RULES = [SecondRules(PICTURE_MODES), FirstRules(PICTURE_MODES)]
_LAST_BITS = 2e-6


def earlier_plan_names(lineage: Lineage, settings: list[Any], base: Index | None) -> list[str]:
    """4abc4dd listed the fields in ``gz`` or ``png`` again, whose bytes it had changed."""
    pipelines = [lineage.name]
    if not lineage.evidence:  # ae291b4 knew of none, so a set of its own may have other data.
        pipelines.append((as_given(lineage.text), *order_as_stored(lineage)))
    parts = {name: {c.partition("(")[0] for c in e.split(".")} for name, e in settings[2].items()}
    again = [name for name, codecs in parts.items() if codecs & {"gz", "png"}]
    return [plan_name(each, [*settings, *more], base) for each in pipelines for more in ([], again)]


def refuse_part_of_new_split(index: Index, lineage: Lineage) -> None:
    """A split by a key alone is as it was."""
    splits = re.findall(r"\.split\(\{.*?\)\[", lineage.text)
    if ".split(" in index.pipeline and not all(", key=" in each for each in splits):
        raise refused_append(
            "it is a part of a split by an earlier release, which divided the samples otherwise, "
            "so these may be in its other parts",
            "Write all the parts anew, and train anew. If none of these samples was in that split, "
            "write them to a set of their own, and append fl.open() of that.",
        )


def earlier_origin_columns(built: Built[Any]) -> Callable[[Batch, Indices], dict[str, Array]]:
    """For repairing a shard of a finished set, whose origins must go on agreeing."""
    return functools.partial(_origin_columns, built.node)


def _origin_columns(node: Any, batch: Batch, positions: Indices) -> dict[str, Array]:
    if isinstance(node, Node):
        return {ORIGIN: second_release.origins(node, positions, are_true=True)}
    return {ORIGIN: row_keys(node.source.key, np.asarray(batch[ORIGIN]))}


def was_written(
    built: Built[Any],
    folder: Folder,
    samples_per_shard: int | None,
    codecs: Mapping[str, str],
    grounds: Grounds,
) -> bool:
    """Whether a finished set began with this write, though in other bytes or another order."""
    place = Destination(folder)
    if not (index := place.index()) or LOT_COLUMN in index.shards[0].columns:
        return False
    first = index.at(1)
    if samples_per_shard and min(samples_per_shard, first.starts[-1]) != first.starts[1]:
        return False
    for replay in (each for each in as_released(built) if _has_plan_of(each.built, first, codecs)):
        if faults := faults_of(folder.url, Stores(folder.storage_options), DiskCache("shards"), []):
            raise ShardError(
                f"{faults[0]} An earlier release wrote this set, in bytes that this one does not "
                "make. Restore it from a copy, or write it anew with overwrite=True."
            )
        compare = functools.partial(_compare_samples, replay.built, first, folder, codecs)
        try:
            unless_done(grounds, f"{replay.built.lineage.name} {first.checksum}", compare)
        except OtherSetError:
            continue
        replay.adopt("This set was written")
        text, lineage = masked(index.pipeline), replay.built.lineage
        if (text := lineage.stored_text if text == lineage.shown_text else text) != index.pipeline:
            place.publish_index(replace(index, pipeline=text))
        return True
    return False


def _has_plan_of(built: Built[Any], index: Index, chosen: Mapping[str, str]) -> bool:
    if not isinstance(built.node, Node):  # A stream's plan adds nothing to a look at every sample.
        are_kept = (c.split("(")[0] in index.schema[n].codecs for n, c in chosen.items())
        texts = built.lineage.shown_text, built.lineage.stored_text
        is_alike = masked(index.pipeline) in texts and not index.earlier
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


def _compare_samples(
    built: Built[Any], index: Index, folder: Folder, chosen: Mapping[str, str]
) -> None:
    opening = {"path": folder.url, "storage_options": folder.storage_options, "version": 1}
    stored = from_name("shards", opening).node
    if isinstance(built.node, Node):
        ours: Iterable[Sample] = _samples(built.node)
    else:
        ours = (sample for rows in built.node.chunks(1) for _, sample in rows)
    is_exact = not isinstance(built.node, Node) or code_of(built.node).row_wise
    with progress("Comparing shards", stored.size) as advance:
        for new, old in itertools.zip_longest(ours, _samples(stored)):
            if new is None or old is None or new.keys() - {"__key__"} != old.keys():
                raise OtherSetError
            for name, back in old.items():
                is_same = _came_back_as(new[name], back, index, name, chosen.get(name))
                if not (is_same or (not is_exact and _differs_in_last_bits(new[name], back))):
                    raise OtherSetError
            advance(1)


def _differs_in_last_bits(value: Any, back: Any) -> bool:
    """As a model's output does when its batches are cut elsewhere."""
    new, old = np.asarray(value), np.asarray(back)
    is_alike = new.dtype.kind == "f" and (new.dtype, new.shape) == (old.dtype, old.shape)
    return is_alike and np.allclose(new, old, 0, _LAST_BITS * np.abs(new).max(initial=0))


def _samples(node: Node) -> Iterator[Sample]:
    batches = read_in_chunks(node, range(node.size))
    return (sample for batch in batches for sample in samples_of(batch))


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
