"""Values that are dicts, lists and tuples of other values, as detection targets are."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

_CONTAINERS = frozenset({dict, list, tuple, OrderedDict, defaultdict})


def is_container(value: Any) -> bool:
    """Other subclasses count as leaves, since only they know how they are put together."""
    return type(value) in _CONTAINERS or (isinstance(value, tuple) and hasattr(value, "_make"))


def leaves(value: Any) -> Iterator[Any]:
    if is_container(value):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """New containers of the same types, around the changed leaves."""
    if not is_container(value):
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
