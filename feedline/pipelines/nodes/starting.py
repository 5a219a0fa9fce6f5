"""From a source's factory, or the source itself, to the root of a pipeline."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from feedline.contract.argument_types import as_optional_names
from feedline.contract.arguments import bind
from feedline.contract.registry import registry
from feedline.contract.secrets import without_credentials
from feedline.contract.signatures import parameters_of
from feedline.contract.source_adapter import SourceAdapter, is_torch_dataset
from feedline.contract.values.returned import FIELDS_REMEDY
from feedline.core.digest import call_text, digest
from feedline.core.errors import UsageError
from feedline.pipelines.nodes.source import SourceNode
from feedline.pipelines.plan.lineage import Lineage
from feedline.pipelines.plan.node import LONGEST_EPOCH, Node


class Start(NamedTuple):
    node: Node
    lineage: Lineage
    #: Starts it with the identity that an earlier release gave it, if that was another.
    twin: "Callable[[], Start] | None" = None


def from_name(name: str, arguments: dict[str, Any]) -> Start:
    return from_factory(name, registry().find("source", name).factory, arguments)


def object_arguments(
    fields: str | Sequence[str] | None = None,
    seed_globals: bool | None = None,
    seed: int | None = None,
) -> None:
    """The signature that the arguments for an object are checked against."""


def from_factory(
    name: str, factory: Callable[..., Any], arguments: dict[str, Any], adopted: Any = None
) -> Start:
    ours = {"fields", "seed_globals"} | (set() if adopted is None else {"seed"})
    ours -= parameters_of(factory).keys()
    given = {option: arguments.pop(option) for option in ours & arguments.keys()}
    options = bind(f"source {name!r}", object_arguments, given).values
    bound = bind(f"source {name!r}", factory, arguments)
    values = bound.values if adopted is None else bound.values | {"data": adopted}
    made, identifying = factory(**values), without_credentials(bound.identifying)
    start = from_object(name, made, identifying, **options)
    if len(identifying) == len(bound.identifying):
        return start
    return start._replace(twin=lambda: from_object(name, made, bound.identifying, **options))


def from_given(given: Any, arguments: dict[str, Any]) -> Start:
    """An object is its own source, unless a registered source adopts it."""
    name, known = type(given).__name__, registry()
    # With fields=, its items are the parts of samples.
    adopters = [] if "fields" in arguments else known.names("source")
    for source in adopters:
        adopts = getattr(known.find("source", source).factory, "feedline_adopts", None)
        if factory := adopts and adopts(given):
            return from_factory(name, factory, arguments, given)
    if isinstance(given, Mapping):
        raise UsageError("for a dict of columns, use fl.source('arrays', data={...}).")
    return from_object(
        name, given, {}, **bind("a source object", object_arguments, arguments).values
    )


def from_object(
    name: str,
    made: Any,
    arguments: dict[str, Any],
    fields: Any = None,
    seed_globals: bool | None = None,
    seed: int | None = None,
) -> Start:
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
    fingerprint = getattr(made, "fingerprint", None)
    fingerprint = fingerprint() if callable(fingerprint) else fingerprint
    call = call_text("source", name, **arguments)
    lineage = Lineage.of_source(call, length, None if fingerprint is None else str(fingerprint))
    if seed_globals is None:
        seed_globals = is_torch_dataset(made) and "read" not in adapter.methods
    lineage, key = lineage.keyed("source", seed)
    node = SourceNode(adapter, lineage.identity, length, key if seed_globals else None)
    if evidence := adapter.traits.evidence:
        lineage = dataclasses.replace(lineage, evidence=digest(evidence))
    if details := adapter.traits.details:
        lineage = dataclasses.replace(lineage, details=(details,))
    if (earlier := adapter.traits.as_released) is None:
        return Start(node, lineage)
    options = arguments, fields, seed_globals, seed
    return Start(node, lineage, lambda: from_object(name, earlier(), *options))
