"""The root of every pipeline, and making it from a source or its factory."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from feedline.contract.argument_types import as_optional_names
from feedline.contract.arguments import bind
from feedline.contract.bases import offered
from feedline.contract.calling import located, run_user_code
from feedline.contract.datasets import beneath_subsets, is_torch_dataset, targets_as, tensors_of
from feedline.contract.encoded import decoded
from feedline.contract.registry import registry
from feedline.contract.request import PLAIN, Request
from feedline.contract.secrets import as_private, is_built_in, without_credentials
from feedline.contract.signatures import parameters_of
from feedline.contract.source_adapter import SourceAdapter
from feedline.contract.traits import RunTraits
from feedline.contract.values.digests import settings_of, tables_of
from feedline.contract.values.global_seeds import Draws, Seed, until_settled
from feedline.contract.values.returned import FIELDS_REMEDY
from feedline.core.batch import ORIGIN, Batch, Column, Indices, promoted, take
from feedline.core.digest import call_text, digest, literal
from feedline.core.errors import PluginError, UsageError
from feedline.core.runtime.locks import cached_property
from feedline.kernels.ids import id_names
from feedline.kernels.intrinsics import quotient
from feedline.kernels.jit import brief_kernel
from feedline.kernels.origins import Families, Origins, family_of, named, numbered
from feedline.kernels.random import row_keys
from feedline.pipelines.plan.calls import Built, Lineage, called
from feedline.pipelines.plan.node import LONGEST_EPOCH, Node, NodeTraits, Route, check_table_fits
from feedline.pipelines.plan.scanning import read_field, scanned, scanned_lengths

# Asking a source for a whole column is cheap up to about this length, however few rows we need.
_CHEAP_COLUMN = 2**24


@dataclass(frozen=True, eq=False)
class SourceNode(Node):
    adapter: SourceAdapter
    identity: str
    length: int
    #: For the user's own code, which may draw from the global generators.
    key: int | None
    draws: Draws | None
    #: For an object that says nothing of its content: a digest of each table that it came with.
    tables: Mapping[str, str]
    #: Tells its rows from those of unrelated sources.
    family: int

    @property
    def name(self) -> str:
        return self.adapter.name

    @property
    def size(self) -> int:
        return self.length

    @property
    def parents(self) -> tuple[Node, ...]:
        return ()

    def with_parents(self, parents: tuple[Node, ...]) -> Self:
        return self

    def route(self, positions: Indices) -> list[Route]:
        return []

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        adapter = self.adapter

        def read_source(rows: Indices) -> Batch:
            indices = _within_epoch(rows, self.length)

            def read_with(seed: Seed | None) -> Batch:
                if seed is None or self.key is None:
                    return adapter.read(indices, request)
                return adapter.read_seeded(indices, request, row_keys(self.key, rows), seed)

            call = functools.partial(adapter.read, indices, request)
            if self.draws:
                call = functools.partial(until_settled, self.draws.by_sample, read_with)
            batch = run_user_code(adapter.source, self.traits.code.thread_safe, request, call)
            return request.fitted(batch, adapter.codecs)

        try:
            batch = read_source(positions)
        except Exception as error:
            stage = f"source {self.name!r}"
            failure = located(error, stage, positions, self.name_sample, read_source)
            raise failure from failure.__cause__
        if request.origins:
            batch[ORIGIN] = self.origins(positions % self.length, batch)
        return batch

    def column(self, name: str, positions: Indices | None = None) -> Column:
        wants_most = positions is None or 2 * len(positions) >= self.length
        column = self.adapter.columns.get(name)
        is_extra = name in (self.adapter.traits.columns or ())
        if column is None and (wants_most or is_extra or self.length <= _CHEAP_COLUMN):
            column = self._given_column(name)
        if column is None and wants_most:
            column = self._targets(name)
            column = self.adapter.columns[name] = scanned(self, name) if column is None else column
        if column is None:
            return scanned(self, name, positions)
        return column if positions is None else take(column, positions % self.length)

    def lengths(self, name: str, positions: Indices | None = None) -> Indices:
        known = self.adapter.lengths
        if name not in known:
            known[name] = self._given_lengths(name)
        wants_most = positions is None or 2 * len(positions) >= self.length
        if (lengths := known[name]) is None and wants_most:
            lengths = known[name] = scanned_lengths(self, name)
        if lengths is None:
            return scanned_lengths(self, name, positions)
        return lengths if positions is None else lengths[positions % self.length]

    def _targets(self, name: str) -> Column | None:
        """Many Datasets list their labels, so that no picture need be decoded for them."""
        if "read" in self.adapter.methods:
            return None
        return targets_as(self.adapter.source, lambda at: read_field(self, name, at)[0].get(name))

    def _given_lengths(self, name: str) -> Indices | None:
        given = self._in_turn(functools.partial(self.adapter.field_lengths, name))
        if given is None:
            given = self._given_column(f"{name}_length")
        if given is None:
            return None
        lengths = np.asarray(given)
        if lengths.shape != (self.length,) or lengths.dtype.kind not in "iu" or lengths.min() < 0:
            raise PluginError(
                f"source {self.name!r} gives the lengths of {name!r}, as the column "
                f"'{name}_length' or through feedline_lengths, but not as one count a sample"
            )
        return lengths.astype(np.int64, copy=False)

    def _given_column(self, name: str) -> Column | None:
        check_table_fits(self.length, self.adapter.traits.size_remedy)
        column = self._in_turn(functools.partial(self.adapter.column, name))
        if column is not None and len(column) != self.length:
            raise PluginError(
                f"source {self.name!r} has {self.length:,} samples, but its column({name!r}) has "
                f"{len(column):,} rows"
            )
        return column

    def _in_turn(self, call: Callable[[], Any]) -> Any:
        return run_user_code(self.adapter.source, self.adapter.traits.thread_safe, PLAIN, call)

    @property
    def families(self) -> Families:
        traits = self.adapter.traits
        if traits.origins or traits.split_group:
            return traits.families or {}
        return {self.family: 1}

    def origins(self, indices: Indices, batch: Batch | None = None) -> Origins:
        """``batch``, if it holds these samples, spares reading their group again."""
        adapter, group = self.adapter, self.adapter.traits.split_group
        if adapter.traits.origins:
            return self._in_turn(functools.partial(adapter.origins, indices))
        if group is None:
            return numbered(indices, self.family)
        groups = batch[group] if batch and group in batch else self.column(group, indices)
        groups = promoted(decoded(groups, adapter.codecs))
        if not (isinstance(groups, np.ndarray) and groups.dtype.kind in "iu" and groups.ndim == 1):
            groups = [each if isinstance(each, str) else literal(each) for each in groups]
        return named(id_names(groups, group))

    def name_sample(self, position: int) -> str:
        index = position % self.length
        if "name_sample" in self.adapter.methods:
            return str(self.adapter.source.name_sample(index))
        return f"sample {index} of {self.name}"

    @cached_property
    def blocks(self) -> Indices:
        given = self.adapter.stated("blocks")
        blocks = np.array([self.length] if given is None else given, np.int64)
        if blocks.ndim != 1 or (blocks < 0).any() or blocks.sum() != self.length:
            raise PluginError(
                f"the blocks of source {self.name!r} must be sizes that add up to {self.length:,}"
            )
        return blocks

    @cached_property
    def traits(self) -> NodeTraits:
        own, draws = self.adapter.traits, (self.draws,) if self.draws else ()
        code = RunTraits(own.thread_safe, objects=(self.adapter.source,), draws=draws)
        return NodeTraits(code=code, augments=True, whole_blocks=own.blocks_are_originals)

    def varies(self, name: str | None) -> bool:
        return self.traits.code.may_draw or hasattr(self.adapter.source, "targets")


@brief_kernel
def _within_epoch(positions: Indices, size: int) -> Indices:
    """``positions % size``, without giving up the GIL."""
    indices = np.empty(len(positions), np.int64)
    for row in range(len(positions)):
        indices[row] = positions[row] - quotient(positions[row], size) * size
    return indices


def from_name(name: str, arguments: dict[str, Any]) -> Built[Node]:
    return from_factory(name, registry().find("source", name).factory, arguments)


def object_arguments(
    fields: str | Sequence[str] | None = None,
    seed_globals: bool | None = None,
    seed: int | None = None,
) -> None:
    """The signature that the arguments for an object are checked against."""


def from_factory(
    name: str, factory: Callable[..., Any], arguments: dict[str, Any], adopted: Any = None
) -> Built[Node]:
    ours = {"fields", "seed_globals"} | (set() if adopted is None else {"seed"})
    ours -= parameters_of(factory).keys()
    given = {option: arguments.pop(option) for option in ours & arguments.keys()}
    options = bind(f"source {name!r}", object_arguments, given).values
    bound = bind(f"source {name!r}", factory, arguments)
    values = bound.values if adopted is None else bound.values | {"data": adopted}
    made = factory(**values)
    given = {"arguments": bound.identifying, "values": values}
    return called(from_object, name=name, made=made, **given, **options)


def from_given(given: Any, arguments: dict[str, Any]) -> Built[Node]:
    """An object is its own source, unless a registered source adopts it."""
    name, known = type(given).__name__, registry()
    # With fields=, its items are the parts of samples.
    adopters = [] if "fields" in arguments else known.names("source")
    for source in adopters:
        adopts = offered(known.find("source", source).factory, "feedline_adopts")
        if factory := adopts and adopts(given):
            return from_factory(name, factory, arguments, given)
    if isinstance(given, Mapping):
        raise UsageError("for a dict of columns, use fl.source('arrays', data={...}).")
    options = bind("a source object", object_arguments, arguments).values
    return called(from_object, name=name, made=given, arguments={}, values={}, **options)


def from_object(
    name: str, made: Any, arguments: dict[str, Any], values: dict[str, Any], **options: Any
) -> Built[Node]:
    """It was made from ``values``, of which ``arguments`` say what the data is."""
    given = without_credentials(arguments)
    text = call_text("source", name, **(given if is_built_in(type(made)) else as_private(given)))
    return source_called(text, name, made, **options)


def _draws_of(adapter: SourceAdapter, seed_globals: bool | None) -> Draws | None:
    """A Dataset's transforms may draw through any library, so it is taken to."""
    source = adapter.source
    if seed_globals is False or type(source) in (list, tuple):
        return None
    is_dataset = is_torch_dataset(source) and "read" not in adapter.methods
    if is_dataset and tensors_of(beneath_subsets(source, ())[0]):
        return None
    # One of ours may stand for an object of the user's.
    if not (seed_globals or "read" not in adapter.methods) and is_built_in(type(source)):
        return None
    return Draws(
        source, bool(seed_globals), is_likely=is_dataset and not adapter.traits.thread_safe
    )


def source_called(
    text: str,
    name: str,
    made: Any,
    fields: Any = None,
    seed_globals: bool | None = None,
    seed: int | None = None,
) -> Built[Node]:
    adapter = SourceAdapter(made, name, as_optional_names(fields))
    has_samples = "__getitem__" in adapter.methods or "read" in adapter.methods
    if not (has_samples and "__len__" in adapter.methods):
        is_iterable = "__iter__" in adapter.methods
        remedy = " For what can only be iterated, use fl.stream()." if is_iterable else ""
        raise UsageError(f"a source needs __len__ and __getitem__, and {name!r} lacks one.{remedy}")
    if fields is not None and "read" in adapter.methods:
        raise UsageError(f"source {name!r} names its fields itself. {FIELDS_REMEDY}")
    try:
        length = len(made)
    except OverflowError:
        length = LONGEST_EPOCH + 1
    if length == 0:
        raise UsageError(f"source {name!r} is empty: it has no samples. Check its arguments.")
    if length > LONGEST_EPOCH:
        raise UsageError(f"source {name!r} has more than {LONGEST_EPOCH:,} samples, the limit")
    fingerprint = adapter.stated("fingerprint")
    lineage = Lineage.of_source(text, length, None if fingerprint is None else str(fingerprint))
    lineage, key = lineage.keyed("source", seed)
    evidence, traits = adapter.traits.evidence, adapter.traits
    tables = {} if fingerprint is not None or traits.inputs else tables_of(made)
    content = [] if fingerprint is not None else [evidence or "", *tables.values()]
    if not (fingerprint is not None or traits.inputs or any(content)):
        content = [settings_of(made)]
    family = family_of(digest(lineage.identity, *content))
    draws = _draws_of(adapter, seed_globals)
    node = SourceNode(
        adapter, lineage.identity, length, key if draws else None, draws, tables, family
    )
    if evidence:
        lineage = dataclasses.replace(lineage, evidence=digest(evidence))
    if details := adapter.traits.details:
        lineage = dataclasses.replace(lineage, details=(details,))
    return Built(node, lineage, adapter.facts())
