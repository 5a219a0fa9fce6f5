"""What each of some fields is padded with, when they are padded or packed together."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.contract.fields import Records

#: What torch's cross entropy ignores.
IGNORED = -100
_COMPANIONS = ("_mask", "token_type_ids", "position_ids")


def are_labels(name: str, records: Records) -> bool:
    is_named = name.endswith("_labels") or name in records.playing("label", "labels")
    return is_named or bool(records[name].classes)


def are_tokens(name: str, records: Records) -> bool:
    """False for a field that only says something about each token of another."""
    return not (are_labels(name, records) or name.endswith(_COMPANIONS))


def fills_for(
    names: Sequence[str], records: Records, given: float | Mapping[str, float] | None
) -> dict[str, float]:
    """One number is a padding token, and so no value for labels or masks beside the tokens."""

    def usual(name: str) -> float:
        nodata = records[name].label_nodata
        return (IGNORED if are_labels(name, records) else 0) if nodata is None else nodata

    if given is None or isinstance(given, Mapping):
        return {name: (given or {}).get(name, usual(name)) for name in names}
    meant = [name for name in names if are_tokens(name, records) and not usual(name)] or names
    # No class is negative.
    meant = [*meant, *(name for name in names if given < 0 and are_labels(name, records))]
    return {name: given if name in meant else usual(name) for name in names}


def padded_as(dtype: np.dtype[Any], fill: float) -> tuple[np.dtype[Any], float]:
    """Labels that were stored in few bits are widened to hold ``IGNORED``. Flags need none."""
    if fill == IGNORED and dtype.kind in "ub":
        return (np.dtype(np.int64), fill) if dtype.kind == "u" else (dtype, 0)
    return dtype, fill
