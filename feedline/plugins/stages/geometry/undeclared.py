"""Noticing fields that probably should move with the image, and will not."""

import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from feedline.contract.encoded import Encoded
from feedline.contract.pictures import is_pil
from feedline.core.batch import Sample
from feedline.core.kinds import Path, as_nested, entries, shown
from feedline.plugins.stages.geometry.declared import Declared

_NAMES = {
    "boxes": re.compile(r"(^|[\W_]|bounding)b?box(es)?$", re.IGNORECASE),
    "keypoints": re.compile(r"(^|[\W_])(key_?points?|kpts?|landmarks?|joints)$", re.IGNORECASE),
}


def warn_of_undeclared(
    samples: list[Sample], size: tuple[int, ...], declared: Declared, known: Collection[str]
) -> None:
    """``size`` is that of the first sample's image. The ``known`` fields need no kind."""
    rows = [dict(entries(sample)) for sample in samples]
    found: dict[Path, str] = {}
    undeclared = [
        path
        for path in rows[0]
        if not (shown(path) in known or any(path[: len(own)] == own for own in declared.kinds))
    ]
    if stuck := [path for path in undeclared if any(_is_stuck(path, r.get(path)) for r in rows)]:
        undeclared = [path for path in undeclared if path not in stuck]
        warnings.warn(
            f"Geometric stages change the image but cannot move {_names(stuck)}. With map(), "
            "gather boxes and keypoints into arrays and draw polygons as masks, and declare those "
            "in meta['kinds']. Or declare this as 'fixed'.",
            stacklevel=2,
        )
    for path in undeclared:
        if kind := _likely_kind(str(path[-1]), rows[0][path], size):
            found[path] = kind
    likely = Declared({**declared.kinds, **found})
    for path in (path for path in undeclared if path not in found):
        boxes = likely.boxes_beside(path)
        if boxes and all(_count(row.get(path)) == _count(row.get(boxes)) >= 0 for row in rows):
            found[path] = "per_box"
    if found:
        warnings.warn(
            f"Geometric stages change the image but not {_names(found)}, "
            "of undeclared kind. Before those stages, say what each is, or that it is 'fixed', as "
            f"in with_meta(kinds={as_nested({**declared.kinds, **found})}).",
            stacklevel=2,
        )


def shape_of(value: Any) -> tuple[int, ...]:
    """As far as it is known without decoding."""
    return (
        (value.height, value.width) if is_pil(value) else tuple(getattr(value, "shape", ()) or ())
    )


def _names(paths: Collection[Path]) -> str:
    return ", ".join(repr(shown(path)) for path in paths)


def _is_stuck(path: Path, value: Any) -> bool:
    """Polygons, or a list with a dict for each object."""
    if not (isinstance(value, list | tuple) and value):
        return False
    if isinstance(value[0], Mapping):
        return any(named.search(str(key)) for key in value[0] for named in _NAMES.values())
    return bool(re.search("segmentation|polygon", str(path[-1]), re.IGNORECASE))


def _likely_kind(name: str, value: Any, size: tuple[int, ...]) -> str | None:
    shape = shape_of(value)
    if size and shape[-2:] == size:
        is_picture = re.search("im(a?ge?)|rgb|date|frame", name) and "mask" not in name
        return "image" if is_picture else "mask"
    has_numbers = isinstance(value, list | tuple | Encoded) or shape
    return next(
        (kind for kind, named in _NAMES.items() if has_numbers and named.search(name)), None
    )


def _count(value: Any) -> int:
    has_entries = isinstance(value, list | tuple) or (hasattr(value, "ndim") and np.ndim(value))
    return len(value) if has_entries else -1
