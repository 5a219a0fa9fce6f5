"""What the built-in sources share."""

from collections.abc import Collection, Iterable
from typing import TypeAlias

#: The fields that a read wants, some of which the source may lack; None for all.
Wanted: TypeAlias = Collection[str] | None


class BuiltinSource:
    """A source that is written in terms of ``read``, whose batches are newly made."""

    thread_safe = True
    returns_copies = True


def is_wanted(name: str, fields: Wanted) -> bool:
    return fields is None or name in fields


def those_wanted(names: Iterable[str], fields: Wanted) -> list[str]:
    return [name for name in names if is_wanted(name, fields)]
