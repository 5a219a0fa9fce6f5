"""Values that are dicts, lists and tuples of other values, as detection targets are."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

CONTAINERS = (dict, list, tuple)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """New containers of the same types, around the changed leaves."""
    if not isinstance(value, CONTAINERS):
        return change(value)
    if isinstance(value, dict):
        rebuilt = {} if type(value) is dict else copy.copy(value)
        for key, item in value.items():
            rebuilt[key] = map_leaves(change, item)
        return rebuilt
    items = [map_leaves(change, item) for item in value]
    if type(value) is list:
        return items
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
