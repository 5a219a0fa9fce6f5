"""``meta["kinds"]``: what each field is to a stage that moves pixels."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from feedline.core.errors import unknown

#: A field, and then the keys of the dicts inside it.
Path: TypeAlias = tuple[str, ...]

BOXES = ("boxes", "boxes_xywh")
KINDS = ("image", "mask", *BOXES, "keypoints", "per_box", "fixed")


def declared_kinds(meta: Mapping[str, Any]) -> dict[Path, str]:
    if not isinstance(given := meta.get("kinds"), Mapping):
        return {}  # A source may mean something of its own by that name.
    kinds = dict(entries(given))
    for path, kind in kinds.items():
        if kind not in KINDS:
            raise unknown("kind", kind, KINDS, f"field {shown(path)!r} in meta['kinds']")
    return kinds


def entries(nested: Mapping[str, Any], within: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Whatever is no dict, at any depth."""
    for name, value in nested.items():
        if isinstance(value, Mapping):
            yield from entries(value, (*within, name))
        else:
            yield (*within, name), value


def as_nested(kinds: Mapping[Path, str]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for (*within, name), kind in kinds.items():
        functools.reduce(lambda inner, key: inner.setdefault(key, {}), within, nested)[name] = kind
    return nested


def shown(path: Path) -> str:
    return ".".join(map(str, path))
