"""How the second release, 4abc4dd, understood the calls that are understood otherwise now."""

import collections
import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.contract.bases import Upstream
from feedline.contract.fields import Field
from feedline.contract.numbering import aligned
from feedline.contract.values.pictures import PICTURE_MODES
from feedline.core.batch import Array, Batch, Indices, Keys, promoted
from feedline.core.columns import categories
from feedline.core.digest import call_text, derive_key, digest, literal
from feedline.core.errors import UsageError
from feedline.core.runs import locate_in_runs, run_starts
from feedline.kernels.ids import id_places
from feedline.kernels.origins import NAME, place_of
from feedline.kernels.random import GOLDEN, MIX_1, MIX_2, row_keys
from feedline.pipelines.nodes.combine.concat import concatenated, keys_of
from feedline.pipelines.nodes.combine.join import joined
from feedline.pipelines.nodes.combine.mix import mixed
from feedline.pipelines.nodes.combine.renumbering import Renumbered
from feedline.pipelines.nodes.draw.balance import balance
from feedline.pipelines.nodes.draw.shuffle import Drawing
from feedline.pipelines.nodes.draw.weighted import sample
from feedline.pipelines.nodes.select.listed import reorder, subset
from feedline.pipelines.nodes.select.split import SplitPart, split, strata_of
from feedline.pipelines.nodes.select.subset import Runs, Subset
from feedline.pipelines.nodes.sequence.pack import Pack, pack
from feedline.pipelines.nodes.source import SourceNode, from_object
from feedline.pipelines.ordering.partition import commonest
from feedline.pipelines.plan.calls import Built, Call
from feedline.pipelines.plan.node import Node, every_position, walk
from feedline.pipelines.plan.scanning import field_names
from feedline.pipelines.plan.tree import (
    has_whole_blocks,
    key_of,
    rekeyed,
    sources_among,
    stages_among,
)
from feedline.pipelines.staging import Staging
from feedline.plugins.sources.base import BuiltinSource, GeneratedSource
from feedline.plugins.sources.landcover.source import LandCover
from feedline.plugins.sources.shards import Shards
from feedline.plugins.sources.table.source import Table
from feedline.plugins.stages.colour import ColourStage
from feedline.plugins.stages.figures import Figures
from feedline.plugins.stages.normalize import Normalize
from feedline.shards.foreign.headers import TarListing
from feedline.shards.foreign.indexing import Rules

_Builder = Callable[..., Any]
_GOLDEN_FRACTION = 0.6180339887498949


class _AsItWas:
    #: A test split's -1 was a class like any other.
    placeholders = ()

    def _follow_training(self, trained: Sequence[Any]) -> None:
        """It never looked at the training data beside its files."""

    def _in_order(self, bands: list[Any]) -> list[Any]:
        return bands


def _follows_training(source: Any) -> bool:
    return isinstance(source, BuiltinSource) and bool(source.trained)


def _nan_as_zero(source: Any) -> dict[str, Any]:
    """The arguments that make a label of NaN class 0 again."""
    labellings = source.labellings if isinstance(source, LandCover) else {}
    names = {"mask": "nodata", "coarse": "coarse_nodata"}
    return {names[field]: 0 for field, each in labellings.items() if each.stands_for_nan}


def _has_placeholders(source: Any) -> bool:
    return isinstance(source, Table) and source.has_placeholders


class SecondRules(Rules):
    """It passed over links, took a README.md for a sample, and knew all tars by their content."""

    goes_by_counts = False

    def of_samples(self, tar: Array, members: TarListing, shown: str) -> TarListing:
        return members


def indexed_by(source: Shards, rules: Rules) -> Shards:
    """A copy that reads other tools' tars by these rules."""
    other = copy.copy(source)
    if source.is_foreign:
        other._start(source._opening(rules))
    return other


def as_it_was(source: Any, values: dict[str, Any]) -> Any:
    is_reordered, zeros = (
        isinstance(source, LandCover) and source.is_reordered,
        _nan_as_zero(source),
    )
    if zeros or is_reordered or _follows_training(source) or _has_placeholders(source):
        kind = type(type(source).__name__, (_AsItWas, type(source)), {"__module__": __name__})
        return kind(**values | zeros)
    if isinstance(source, Shards):
        return indexed_by(source, SecondRules(PICTURE_MODES))
    if isinstance(source, GeneratedSource) and source.fingerprint:  # Its default seed was 0.
        source = copy.copy(source)
        GeneratedSource.__init__(source, len(source), 0)
    return source


def _source(today: _Builder, made: Any, values: dict[str, Any], **arguments: Any) -> Any:
    return today(made=as_it_was(made, values), values=values, **arguments)


class _Unchecked(Figures):
    """No data was scaled like any other value."""

    def clear_gaps(self, scaled: Array, values: Array, name: str) -> None:
        pass


class _Normalize(Normalize):
    """Each part of a split measured its own samples, as the stages before left them."""

    figures_type = _Unchecked

    def _measured(self, upstream: Upstream, figures: Figures) -> Iterator[Batch]:
        return upstream.batches(self._max_samples)


def _apply(today: _Builder, base: Built[Any], factory: Any, **arguments: Any) -> Built[Any]:
    built: Built[Any] = today(
        base, factory=_Normalize if factory is Normalize else factory, **arguments
    )
    if isinstance(stage := _stages_of(built)[0], ColourStage):
        stage.record = Field()  # It changed no data too.
    return built


def _stages_of(built: Built[Any]) -> list[Any]:
    """The last comes first."""
    if isinstance(built.node, Node):
        return [each.stage for each in stages_among(walk(built.node))]
    return [each.stage.stage for each in reversed(built.node.operators) if each.stage]


def _balance(today: _Builder, base: Built[Node], by: Any, **arguments: Any) -> Built[Node]:
    """Fitted weights had no floor, and among a patch's ``classes`` no data counted as one."""
    legends = {name: r.legend for name, r in base.facts.records.items() if r.legend}
    has_classes = any(str(name).endswith("classes") for name in np.atleast_1d(by))
    plain = {n: {"legend": each | {"unlabelled": None}} for n, each in legends.items()}
    given = replace(base, facts=base.facts.stating(plain if has_classes else {}))
    built: Built[Node] = _drawn(today, given, by=by, **arguments, floor=0)
    return replace(built, facts=built.facts.stating({n: {"legend": e} for n, e in legends.items()}))


def _pack(today: _Builder, base: Built[Node], field: Any, pad: Any, **arguments: Any) -> Any:
    """It packed only the fields that were named, and padded them all alike."""
    built, names = today(base, field=field, pad=pad, **arguments), np.atleast_1d(field).tolist()
    fills = {n: pad.get(n, 0) if isinstance(pad, Mapping) else pad or 0 for n in names}
    if isinstance(node := built.node, Pack):
        return replace(built, node=replace(node, fills=fills))
    return replace(built, node=node.with_parents((replace(node.parent, fills=fills),)))


def _combined(today: _Builder, *parts: Built[Node], **arguments: Any) -> Any:
    """Each part kept its own numbers for its classes."""
    facts = [part.facts for part in parts]
    moved = {name for each in aligned(facts) for name in each.moves}
    kinds = "class_to_idx", "class_names", "legend"
    unnamed = [replace(p, facts=p.facts.forgetting(*kinds, of=moved.__contains__)) for p in parts]
    return today(*unnamed, **arguments, apart=_apart)


def _apart(parts: list[Node]) -> tuple[Node, ...]:
    """A new key could be one that a concat or mix within the same part had made."""
    seen: set[int] = set()
    for number in range(len(parts)):
        while seen & (keys := keys_of(parts[number])):
            parts[number] = rekeyed(parts[number], f"part {number}", lambda n: key_of(n) in seen)
        seen.update(keys)
    return tuple(parts)


def _has_nested_copies(built: Built[Any]) -> bool:
    def depth(call: Call) -> int:
        return (call.build in (concatenated, mixed)) + max(map(depth, call.inputs), default=0)

    uses = collections.Counter(each.adapter for each in sources_among(walk(built.node)))
    return max(uses.values()) > 2 and depth(built.last_call) > 1


def _drawn(today: _Builder, base: Built[Node], **arguments: Any) -> Built[Node]:
    """Its repeats shared their spare epochs with those of a subset() before it."""
    built: Built[Node] = today(base, **arguments)
    if not (isinstance(node := built.node, Drawing) and node.is_over_repeats):
        return built
    kind = type(
        type(node).__name__, (type(node),), {"is_over_repeats": False, "__module__": __name__}
    )
    return replace(built, node=kind(**node.__getstate__()))


def _joined(today: _Builder, first: Built[Node], *others: Built[Node], **arguments: Any) -> Any:
    """Labels that replaced the first part's kept their own numbers."""
    lacking = {*first.facts.records} - {*field_names(first.node)}
    named = {n for n in lacking if any(each.facts.records[n].classes for each in others)}
    facts = first.facts.forgetting("class_to_idx", "class_names", of=named.__contains__)
    return today(replace(first, facts=facts), *others, **arguments)


def gave_other_values(built: Built[Any]) -> bool:
    """Whether a run of it may have had other samples, even in the same order."""
    nodes = [*walk(built.node)] if isinstance(built.node, Node) else []
    sources = [each.adapter.source for each in sources_among(nodes)]
    stages, is_part = _stages_of(built), any(each.traits.is_part for each in nodes)
    figures = [each for stage in stages if isinstance(stage, Normalize) for each in stage.figures]
    renumbered = [each.field for each in nodes if isinstance(each, Renumbered)]
    return (
        any(_nan_as_zero(s) or _follows_training(s) or _has_placeholders(s) for s in sources)
        or any(each.has_no_data or (is_part and not each.are_given) for each in figures)
        or any(isinstance(each, ColourStage) and each.record.image_nodata for each in stages)
        or any(isinstance(each, Pack) and len(each.fills) > 1 for each in nodes)
        or any(isinstance(each, Drawing) and each.is_over_repeats for each in nodes)
        or (bool(nodes) and _has_nested_copies(built))
        or any(not built.facts.records[name].lookup for name in renumbered)
    )


def figures_by_todays(today: Built[Any], released: Built[Any]) -> list[tuple[Any, Any]]:
    """The figures that were measured for a pipeline, and those that its run was begun with."""
    measured = (
        [f.arguments for s in _stages_of(each) if isinstance(s, Normalize) for f in s.figures]
        for each in (today, released)
    )
    return [pair for pair in zip(*measured, strict=True) if pair[0] != pair[1]]


def origins(node: Node, positions: Indices, are_true: bool = False) -> Keys:
    """They followed from each source's identity. Those that were stored are the true ones."""
    if sources := sources_among([node]):
        return _of_source(sources[0], positions % node.size)
    found = np.empty(len(positions), np.uint64)
    for route in reversed((node.true_route if are_true else node.route)(positions)):
        found[route.rows] = origins(route.parent, route.positions, are_true)
    return found


def _of_source(node: SourceNode, indices: Indices) -> Keys:
    source, traits = node.adapter.source, node.adapter.traits
    if isinstance(source, LandCover):
        return _of_patches(source, indices)
    if isinstance(source, Shards) and source.is_foreign:
        return _of_foreign_tars(source, indices)
    if isinstance(source, Shards):
        return _of_set(source, indices)
    if traits.origins and not isinstance(source, BuiltinSource):
        return node.origins(indices)[:, NAME]
    key = derive_key(node.identity, "origin")
    if traits.split_group is None:
        return row_keys(key, indices)
    groups = promoted(node.column(traits.split_group, indices))
    if isinstance(groups, np.ndarray) and groups.dtype.kind in "iu" and groups.ndim == 1:
        return row_keys(key, groups)
    return np.array([derive_key(key, literal(each)) for each in groups], np.uint64)


def _of_set(shards: Shards, indices: Indices) -> Keys:
    """For a set that has since been written anew, a guess that the state's stamp confirms."""
    names, lots = shards.origins.at(indices)
    if shards.index.source is None:
        return names
    key = derive_key(shards.index.source, "origin")
    if place_of(lots.max()):
        return row_keys(key, _unscrambled(_unscrambled(names)) - GOLDEN)
    has_files = re.match(r"source\('(image_folder|table)'", shards.index.pipeline)
    return row_keys(key, indices) if has_files else names


def _unscrambled(values: Keys) -> Keys:
    """The inverse of ``kernels.random.scramble``."""
    for shift, factor in ((31, MIX_2), (27, MIX_1), (30, 1)):
        values = values ^ values >> np.uint64(shift) ^ values >> np.uint64(2 * shift)
        values = values * np.uint64(pow(int(factor), -1, 2**64))
    return values


def _of_patches(source: LandCover, indices: Indices) -> Keys:
    """A tile's content, or with ``block`` its transform and the square's corner."""
    patches = source.patches
    squares, own = patches.squares, patches.squares_of(indices)
    keys = [
        derive_key(str(tile.grid.transform))
        if patches.grid.block and tile.grid.transform
        else int(tile.scene.content, 16)
        for tile in patches.tiles
    ]
    found = np.array(keys, np.uint64)[squares.tiles[own]]
    corners = squares.tops[own] * 2**32 + squares.lefts[own]
    return found ^ row_keys(0, corners) if patches.grid.block else found


def _of_foreign_tars(source: Shards, indices: Indices) -> Keys:
    numbers, rows = locate_in_runs(source.index.starts, indices)
    found = np.empty(len(indices), np.uint64)
    order = np.argsort(numbers)
    for own in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
        entry = source.index.shards[numbers[own[0]]]
        text = (
            f"ShardEntry(url={entry.url!r}, nsamples={entry.nsamples}, filesize={entry.filesize}, "
            f"crc32c={entry.crc32c}, sidecar_crc32c=0, columns={{}})"
        )
        found[own] = row_keys(derive_key(digest(text)), rows[own])
    return found


def _split(
    today: _Builder,
    base: Built[Node],
    fractions: Mapping[str, float],
    seed: int | None,
    stratify: str | None,
    group: str | bool | None,
    key: str | None,
    contiguous: bool,
    gap: int,
) -> dict[str, Built[Node]]:
    """It inherited a seed, drew by the pipeline's identity, and laid the parts out by name."""
    if contiguous:
        raise UsageError("it had no contiguous=")
    node, (lineage, draws) = base.node, base.lineage.keyed("split", seed)
    draws = derive_key(lineage.seed, "split") if has_whole_blocks(node) else draws
    used_seed = 0 if key is not None and seed is None else lineage.seed
    names = sorted(fractions, key=str)
    shares = np.array([fractions[name] for name in names], float)
    is_by_blocks = (group, stratify, key) == (None,) * 3 and has_whole_blocks(node)
    runs = node.blocks[node.blocks > 0] if is_by_blocks else None
    firsts = every_position(node) if runs is None else run_starts(runs)[:-1]
    if key is not None:
        places = id_places(promoted(node.column(key)), key, used_seed) / 2.0**64
        parts = np.searchsorted(np.cumsum(shares)[:-1], places, side="right")
    else:
        if isinstance(group, str):
            groups = categories(promoted(node.column(group)), group)[1]
        else:
            groups = firsts if group is False else origins(node, firsts)
        strata = None if stratify is None else strata_of(node, stratify).astype(np.int64)
        parts = _partition(groups, strata, shares / shares.sum(), draws, runs)
    if len(np.unique(parts)) < len(names):
        raise UsageError("it refused to leave a part empty")
    call = call_text("split", fractions, seed=used_seed, stratify=stratify, group=group, key=key)
    made = {}
    for name in fractions:
        own = parts == names.index(name)
        kept = Subset.of(node, own) if runs is None else Runs(node, firsts[own], runs[own])
        made[name] = base.then(SplitPart(kept), lineage.part(f"{call}[{name!r}]", kept.stamp))
    return made


def _partition(
    groups: Array, strata: Array | None, shares: Array, key: int, counts: Array | None
) -> Array:
    """Each stratum's groups, shuffled, were spread over [0, 1), and all were cut in that order."""
    ids, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    sizes = sizes if counts is None else np.bincount(group_of, counts)
    order = np.argsort(row_keys(key, ids))
    if strata is not None:
        stratum_of = np.empty(len(ids), np.int64)
        stratum_of[group_of] = commonest(strata, groups)
        order = order[np.argsort(stratum_of[order], kind="stable")]
        stratum, size = stratum_of[order], sizes[order]
        totals = np.bincount(stratum, size)
        before = np.cumsum(size) - size - (np.cumsum(totals) - totals)[stratum]
        offset = (stratum * _GOLDEN_FRACTION + key / 2**64) % 1
        order = order[np.argsort((before + offset * size) / totals[stratum], kind="stable")]

    middles = np.cumsum(sizes[order]) - sizes[order] / 2
    cuts = np.searchsorted(middles, np.cumsum(shares)[:-1] * sizes.sum()).tolist()
    for part in range(len(cuts)):
        lowest = cuts[part - 1] + 1 if part else 1
        cuts[part] = min(max(cuts[part], lowest), len(ids) - len(cuts) + part)
    part_of = np.empty(len(ids), np.int32)
    part_of[order] = np.searchsorted(cuts, np.arange(len(ids)), side="right")
    return part_of[group_of]


CHANGES: dict[Callable[..., Any], Callable[..., Any]] = {
    from_object: _source,
    split: _split,
    balance: _balance,
    sample: _drawn,
    subset: _drawn,
    reorder: _drawn,
    pack: _pack,
    concatenated: _combined,
    mixed: _combined,
    joined: _joined,
    vars(Staging)["_apply"].__func__: _apply,
}
