"""What ``meta`` says about the values of a field that holds classes."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Legend(NamedTuple):
    names: dict[Any, str]
    #: As in "#2b6cc4".
    colours: dict[int, str]
    #: The value that stands for no class at all.
    unlabelled: int | None

    @classmethod
    def of(cls, meta: Mapping[str, Any], field: str) -> "Legend":
        """Of a field, or of a column with an entry for each of its values."""
        # A source may mean something of its own by that name.
        legends = given if isinstance(given := meta.get("legends"), Mapping) else {}
        for name, entry in legends.items():
            if isinstance(entry, Mapping) and field in (name, *entry.get("columns", ())):
                names, colours = (_by_number(entry.get(kind, {})) for kind in ("names", "colours"))
                return cls(names, colours, entry.get("unlabelled"))
        return NO_LEGEND


NO_LEGEND = Legend({}, {}, None)


def class_names(meta: Mapping[str, Any]) -> dict[Any, str]:
    """The name of each value of ``label``."""
    return {number: name for name, number in meta.get("class_to_idx", {}).items()}


def _by_number(entries: Mapping[str, str]) -> dict[int, str]:
    return {int(value): entry for value, entry in entries.items()}
