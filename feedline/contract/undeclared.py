"""Judging whether a field that a stage would leave where it is belongs to the picture.

Shapes and values decide. A name counts only where those cannot tell, as for a single box.
"""

import collections
import contextlib
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline.contract.encoded import Encoded
from feedline.contract.fields import boxes_beside
from feedline.contract.values.copies import as_array
from feedline.core.batch import Array, Sample
from feedline.core.errors import ChainError, FeedlineError
from feedline.core.nested import Path, as_nested, entries, shown


def _ending(words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|[\W_]|bounding)({words})(_?[cxywh]{{2,6}}|_?[23]d)?$", re.IGNORECASE)


#: These may as well lie in space, or on the globe.
_ANY_POINTS = "points?|pts|joints|coords|coordinates"
_NAMES = {
    "boxes": _ending("b?box(es)?|rois?|rects?"),
    "keypoints": _ending(f"key_?points?|kpts?|landmarks?|{_ANY_POINTS}"),
}
_OUTLINE = re.compile("segmentation|polygon|contour", re.IGNORECASE)
_CORNER = re.compile(r"(^|_)([xy]_?(min|max)|(min|max)_?[xy])$", re.IGNORECASE)
#: What is called so has numbers that lie in the picture, or its proportions, only by chance.
_NO_PLACES = re.compile(
    r"embed|features$|attr|sizes?$|shapes?$|offset|spans?$|segments$|(^|_)ids?$|token|attention"
    r"|(^|_)mel|spectr|audio|adjacen|series",
    re.IGNORECASE,
)
_PICTURE = re.compile("im(a?ge?)|rgb|date|frame|view", re.IGNORECASE)
#: These often have as many entries as there are boxes, by chance.
_SHORT_VECTOR = re.compile("size|shape|scale|^label$|(^|_)id$", re.IGNORECASE)
#: For what has to be converted before it can move.
_STUCK = "fixed"
_ENOUGH = 8
_MOST_SAMPLES = 4096
#: Smaller squares are matrices, such as a camera's.
_LEAST_MAP_SIDE = 7
_MARGIN = 0.1
#: How many times smaller, or larger, than its picture a square map may be.
_STRIDES = (2, 3, 4, 6, 8, 14, 16, 32)


class _Verdict(NamedTuple):
    #: None if it has nothing to do with the picture.
    kind: str | None
    #: ``_ENOUGH`` if this value alone shows it, and 0 for one that tells nothing, as an empty one.
    weight: int = _ENOUGH


_APART, _UNTOLD = _Verdict(None), _Verdict(None, 0)


class Undeclared:
    """Looks at samples until each field has shown that it may stay."""

    def __init__(self, field: str, declared: Mapping[Path, str], moved: Collection[str]) -> None:
        self._field, self._declared, self._moved = field, declared, {field, *moved}
        self._apart: set[Path] = set()
        self._kinds: dict[Path, str] = {}
        self._not_per_box: set[Path] = set()
        self._weights: collections.Counter[Path] = collections.Counter()
        self._box_counts: dict[Path, set[int]] = collections.defaultdict(set)
        self._seen = 0

    def refuse_any_in(self, samples: list[Sample]) -> bool:
        """Whether further samples are needed to tell."""
        rows = [dict(entries(sample)) for sample in samples]
        paths = [path for path in {p: 0 for row in rows for p in row} if self._is_undeclared(path)]
        sizes = _Sizes([sample.get(self._field) for sample in samples])
        found = {}
        for path in (path for path in paths if path not in self._apart):
            verdicts = [_judged(str(path[-1]), r.get(path), sizes, n) for n, r in enumerate(rows)]
            self._weights[path] += sum(each.weight for each in verdicts)
            for kind in filter(None, (each.kind for each in verdicts)):
                # Boxes of x, y, width and height may pass for corners, but not the other way.
                self._kinds[path] = kind if self._kinds.get(path) != "boxes_xywh" else "boxes_xywh"
            if _APART in verdicts:
                self._apart.add(path)
            elif self._weights[path] >= _ENOUGH:
                found[path] = self._kinds[path]
        likely, is_open = {**self._declared, **found}, False
        for path in (path for path in paths if path not in {*found, *self._not_per_box}):
            if boxes := boxes_beside(likely, path):
                found |= {path: "per_box"} if self._is_per_box(path, boxes, rows) else {}
                is_open |= path not in self._not_per_box
        if found:
            raise self._refusal(found)
        self._seen += len(samples)
        return self._seen < _MOST_SAMPLES and (is_open or not self._apart.issuperset(paths))

    def _is_undeclared(self, path: Path) -> bool:
        is_declared = any(path[: len(own)] == own for own in self._declared)
        return not is_declared and shown(path) not in self._moved

    def _is_per_box(self, path: Path, boxes: Path, rows: list[dict[Path, Any]]) -> bool:
        pairs = [(_count(row.get(path)), _count(row.get(boxes))) for row in rows]
        pairs = [
            pair for pair, row in zip(pairs, rows, strict=True) if np.ndim(row.get(boxes, 0)) > 1
        ]
        if any(own != count for own, count in pairs):
            self._not_per_box.add(path)
            return False
        self._box_counts[path] |= {count for _, count in pairs if count}
        return len(self._box_counts[path]) > bool(_SHORT_VECTOR.search(str(path[-1])))

    def _refusal(self, found: dict[Path, str]) -> ChainError:
        message = (
            f"it changes {self._field!r}, and would leave {_names(found)} behind. Before this "
            "stage, say what each is: 'fixed' if it has nothing to do with the picture"
        )
        if "boxes" in found.values():
            message += ", 'boxes' for x1, y1, x2, y2, or 'boxes_xywh' for x, y, width, height"
        kinds = as_nested({**self._declared, **found})
        message += f". Check this guess: with_meta(kinds={kinds})."
        if stuck := [path for path, kind in found.items() if kind == _STUCK]:
            message += (
                f" To move {_names(stuck)}, use map() first: gather boxes and keypoints into "
                "arrays of pixels, draw polygons as masks, and give maps the picture's size, with "
                "their channels first."
            )
        return ChainError(message)


class _Sizes:
    """The height and width of each picture. A file is decoded only if some field needs that."""

    def __init__(self, pictures: list[Any]) -> None:
        self._pictures = pictures

    def __getitem__(self, row: int) -> tuple[int, ...]:
        picture = self._pictures[row] = _numbers(self._pictures[row])
        return () if picture is None or picture.ndim < 2 else picture.shape[-2:]


def _numbers(value: Any) -> Array | None:
    with contextlib.suppress(FeedlineError, TypeError, ValueError, RuntimeError):
        array = np.asarray(as_array(value.decode() if isinstance(value, Encoded) else value))
        return array if array.dtype.kind in "biuf" else None
    return None


def _judged(name: str, value: Any, sizes: _Sizes, row: int) -> _Verdict:
    if isinstance(value, Encoded):
        with contextlib.suppress(FeedlineError):
            value = value.decode()
    if isinstance(value, Mapping):
        value = [value]
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        inner = (_judged(str(path[-1]), each, sizes, row) for path, each in entries(value[0]))
        return _Verdict(_STUCK) if any(e.kind and e.weight >= _ENOUGH for e in inner) else _APART
    named = next((kind for kind, ending in _NAMES.items() if ending.search(name)), None)
    if (array := _numbers(value)) is None:
        has_lists = isinstance(value, list | tuple) and not isinstance(value[0], str)
        is_outline = has_lists and (named or _OUTLINE.search(name))
        return _UNTOLD if value is None else _Verdict(_STUCK) if is_outline else _APART
    if not array.ndim:
        return _Verdict(_STUCK) if _CORNER.search(name) else _APART
    if not array.size:
        return _Verdict(named) if named else _UNTOLD
    if named and (array.ndim == 1 or array.shape[-1] < _LEAST_MAP_SIDE):
        return _by_name(name, named, array)
    if array.ndim == 1 and len(array) != 4:
        return _Verdict(_STUCK) if _OUTLINE.search(name) else _APART
    if not (size := sizes[row]):
        return _UNTOLD
    if _NO_PLACES.search(name) and (array.shape[-2:] != size or array.shape == (size[0],) * 2):
        return _APART
    if kind := _kind_of_map(name, array.shape, size):
        return _Verdict(kind)
    return _Verdict(_STUCK) if _OUTLINE.search(name) else _as_coordinates(array, size)


def _by_name(name: str, kind: str, array: Array) -> _Verdict:
    if _ending(_ANY_POINTS).search(name) and "key" not in name.lower():
        # A point that is out of sight is often -1.
        is_in_space = ((array < 0) & (array != -1)).mean() > _MARGIN
        if is_in_space or (array.shape == (2,) and "coord" in name.lower()):
            return _APART
    if array.ndim == 1 and len(array) > (6 if kind == "boxes" else 3):
        return _Verdict(_STUCK)
    if kind == "boxes" and array.shape[-1] >= 4:
        if _follows_its_class(array) or (array[..., :4] <= 1).all():
            return _Verdict(_STUCK)
        if "xywh" in name.lower() or (array[..., 2:4] < array[..., :2]).any():
            return _Verdict("boxes_xywh")
    return _Verdict(kind)


def _follows_its_class(rows: Array) -> bool:
    are_corners = (rows[..., -2:] > rows[..., -4:-2]).all() if rows.shape[-1] == 5 else False
    return bool(are_corners and not (rows[..., 0] % 1).any())


def _kind_of_map(name: str, shape: tuple[int, ...], size: tuple[int, ...]) -> str | None:
    if shape[-2:] == size:
        return "image" if _PICTURE.search(name) and "mask" not in name else "mask"
    # Channels may come last.
    candidates = shape[-2:], shape[-3:-1] if shape[-1] <= 4 else ()
    return _STUCK if any(_is_to_scale(sides, size) for sides in candidates) else None


def _is_to_scale(sides: tuple[int, ...], size: tuple[int, ...]) -> bool:
    if len(sides) != 2 or min(sides) < _LEAST_MAP_SIDE:
        return False
    if abs(sides[0] * size[1] - sides[1] * size[0]) >= max(size):
        return False
    # All squares have the same proportions.
    small, large = sorted((sides[0], size[0]))
    return size[0] != size[1] or any(abs(large / each - small) < 1 for each in (1, *_STRIDES))


def _as_coordinates(array: Array, size: tuple[int, ...]) -> _Verdict:
    if array.ndim > 3 or not 2 <= array.shape[-1] <= 6 or array.dtype == bool:
        return _APART
    rows = array.reshape(-1, array.shape[-1]).astype(np.float64)
    rows = rows[(rows[:, :4] > 0).any(axis=1)]  # The others are padding, or out of sight.
    if not len(rows):
        return _UNTOLD
    sides = np.array(size[::-1], np.float64)
    in_pixels = np.nanmax(rows[:, :4]) >= max(min(size) / 16, 3)
    if rows.shape[1] < 4:
        is_inside = ((rows[:, :2] >= -1) & (rows[:, :2] <= sides)).all(axis=1)
        are_points = is_inside.mean() > 0.5 and ((rows[:, 2:] >= 0) & (rows[:, 2:] <= 2)).all()
        return _Verdict("keypoints") if in_pixels and are_points else _APART
    if in_pixels and _follows_its_class(rows):
        return _Verdict(_STUCK)
    if in_pixels and (kind := _form_of_boxes(rows[:, :4], sides)):
        # Four whole numbers may as well be tokens or attributes.
        return _Verdict(kind, _ENOUGH if array.ndim > 1 or array.dtype.kind == "f" else 1)
    # YOLO's boxes are fractions, and follow their class.
    last = rows[:, -4:]
    is_shares = np.allclose(last.sum(axis=1), 1, atol=1e-3) or not (last % 1).any()
    corners = np.hstack([last[:, :2] - last[:, 2:] / 2, last[:, :2] + last[:, 2:] / 2])
    forms = (_form_of_boxes(each, np.ones(2)) for each in (last, corners))
    is_fractions = array.ndim == 2 and last.min() >= 0 and not is_shares and "boxes" in forms
    return _Verdict(_STUCK, 2 * len(rows)) if is_fractions else _APART


def _form_of_boxes(rows: Array, sides: Array) -> str | None:
    lows = rows[:, :2]
    for kind, highs in (("boxes", rows[:, 2:]), ("boxes_xywh", lows + rows[:, 2:])):
        is_inside = (lows >= -_MARGIN * sides) & (highs <= (1 + _MARGIN) * sides)
        if (highs > lows).all() and is_inside.all(axis=1).mean() > 0.75:
            return kind
    return None


def _names(paths: Collection[Path]) -> str:
    return ", ".join(repr(shown(path)) for path in paths)


def _count(value: Any) -> int:
    has_entries = isinstance(value, list | tuple) or (hasattr(value, "ndim") and np.ndim(value))
    return len(value) if has_entries else -1
