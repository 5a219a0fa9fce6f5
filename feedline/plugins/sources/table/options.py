"""How to read a table, and which objects are tables."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unicodedata import normalize

_TABLE_TYPES = {
    "datasets": ("Dataset", "DatasetDict"),
    "pandas": ("DataFrame", "Series"),
    "pyarrow": ("Table",),
}


@dataclass(frozen=True)
class TextOptions:
    """For CSV and JSON files."""

    encoding: str | None = None
    delimiter: str | None = None
    header: int | Sequence[str] | None = None
    decimal: str | None = None
    dtypes: Mapping[str, str] = field(default_factory=dict)
    totals: bool | None = None


@dataclass(frozen=True)
class Choices:
    """Which fields a table gives."""

    columns: Sequence[str] | None = None
    label: str | None = None
    classes: Sequence[Any] | None = None
    files: Mapping[str, str] = field(default_factory=dict)
    masks: Sequence[str] | None = None
    as_rgb: bool = False
    exif: bool | None = None


def is_of(value: Any, module: str, *names: str) -> bool:
    """``isinstance`` by name. A module that is not yet imported can have no instances."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def is_table(value: Any) -> bool:
    return any(is_of(value, module, *names) for module, names in _TABLE_TYPES.items())


def folded(name: str) -> str:
    return normalize("NFKC", name).strip().casefold()


def spelling_of(name: str, names: Iterable[str]) -> str | None:
    """The name itself, or the only one that differs from it in case, blanks or Unicode form."""
    alike = [each for each in names if folded(each) == folded(name)]
    return name if name in alike else alike[0] if len(alike) == 1 else None
