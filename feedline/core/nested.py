"""Values that are dicts, lists and tuples of other values, as detection targets are."""

import copy
import functools
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

#: A field, and then the keys of the dicts inside it.
Path: TypeAlias = tuple[str, ...]

_CONTAINERS = frozenset({dict, list, tuple, OrderedDict, defaultdict})


def _is_container_type(kind: type) -> bool:
    """Other subclasses count as leaves, since only they know how they are put together."""
    return kind in _CONTAINERS or (issubclass(kind, tuple) and hasattr(kind, "_make"))


def leaf_types(values: list[Any]) -> set[type]:
    """Level by level, which is many times as quick as a visit to each leaf."""
    found: set[type] = set()
    while values:
        kinds = set(map(type, values))
        containers = set(filter(_is_container_type, kinds))
        found |= kinds - containers
        inner = [value for value in values if type(value) in containers] if containers else []
        items = (each.values() if isinstance(each, dict) else each for each in inner)
        values = list(itertools.chain.from_iterable(items))
    return found


def leaves(value: Any) -> Iterator[Any]:
    if _is_container_type(type(value)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """New containers of the same types, around the changed leaves."""
    if not _is_container_type(type(value)):
        return change(value)
    if isinstance(value, dict):
        rebuilt = {} if type(value) is dict else copy.copy(value)
        for key, item in value.items():
            rebuilt[key] = map_leaves(change, item)
        return rebuilt
    items = [map_leaves(change, item) for item in value]
    if type(value) is list:
        return items
    return tuple(items) if type(value) is tuple else value._make(items)


def entries(nested: Mapping[str, Any], within: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Whatever is no dict, at any depth."""
    for name, value in nested.items():
        if isinstance(value, Mapping):
            yield from entries(value, (*within, name))
        else:
            yield (*within, name), value


def replaced(outer: Any, path: Path, value: Any) -> Any:
    """With new dicts along the path."""
    return {**outer, path[0]: replaced(outer[path[0]], path[1:], value)} if path else value


def as_nested(kinds: Mapping[Path, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for (*within, name), kind in kinds.items():
        functools.reduce(lambda inner, key: inner.setdefault(key, {}), within, nested)[name] = kind
    return nested


def shown(path: Path) -> str:
    return ".".join(map(str, path))
