"""The fields that ``meta["kinds"]`` declares, around a pass that moves pixels.

A pass knows only fields of pixels, at the top of a batch. So nested ones are lifted out for it and
put back, and coordinates follow the affine map that each stage gives for each row.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from feedline.contract.fields import BOXES, Records, boxes_beside
from feedline.contract.values.copies import as_array
from feedline.contract.values.masks import is_named_as_class_map
from feedline.contract.values.transforms import exchange_sides
from feedline.core.batch import Array, Batch, Column, row_by_row, stack
from feedline.core.errors import ChainError, UsageError, unknown
from feedline.core.nested import Path, as_nested, replaced, shown

#: Columns of N×steps×2×3 and N×steps×2: the map of each step, and the size that it gives.
MAPS, SIZES = "__maps__", "__sizes__"
#: For one sample: the 2×3 map of each step, and the height and width that it gives.
_Steps: TypeAlias = list[tuple[Array, list[int]]]
_Pairs: TypeAlias = list[list[int]]

_FORMATS = {"XYXY": "boxes", "XYWH": "boxes_xywh"}


@dataclass(frozen=True)
class Declared:
    kinds: Mapping[Path, str] = field(default_factory=dict)
    #: None if meta does not say which keypoints a mirror exchanges.
    pairs: _Pairs | None = None
    #: The fields of which their records show that they hold classes, and no objects.
    class_maps: frozenset[str] = frozenset()
    #: Whether an earlier stage has moved them, and so seen them as their source gave them.
    are_moved: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, records: Records) -> "Declared":
        pairs = records.main("keypoint_pairs")
        pairs = None if pairs is None else _checked_pairs(pairs)
        known = (n for n, r in records.items() if r.is_class_map or r.classes or r.label_nodata)
        declared = cls(
            records.kinds(), pairs, frozenset(known), any(r.is_moved for r in records.values())
        )
        for path in declared.paths("per_box"):
            if declared.boxes_beside(path) is None:
                raise UsageError(
                    f"field {shown(path)!r} is declared as per_box, but no boxes are declared "
                    "beside it, in the same dict."
                )
        return declared

    def paths(self, *kinds: str) -> list[Path]:
        return [path for path, kind in self.kinds.items() if kind in kinds]

    @property
    def moving(self) -> list[Path]:
        return [path for path, kind in self.kinds.items() if kind != "fixed"]

    @property
    def has_coordinates(self) -> bool:
        return bool(self.paths(*BOXES, "keypoints"))

    def boxes_beside(self, path: Path) -> Path | None:
        return boxes_beside(self.kinds, path)

    def holds_objects(self, name: str) -> bool:
        """Whether a field of masks, where it has three axes, has a plane for each object."""
        paths = (path for path in self.paths("mask") if shown(path) == name)
        return name.endswith("masks") or any(map(self.boxes_beside, paths))

    def lifted(self, batch: Batch, sizes: Array) -> tuple[Batch, dict[Path, list[bool]]]:
        """The batch with a top-level column for each nested field. ``sizes`` are the images'.

        Beside boxes, a class map of 1×H×W becomes H×W. The second result says which rows did.
        """
        flat = dict(batch)
        for path in self.moving:
            if path[0] not in batch:
                raise UsageError(
                    f"meta['kinds'] declares an {unknown('field', path[0], batch)} Fields inside "
                    f"a dict are declared as {as_nested({('target', 'boxes'): 'boxes'})}."
                )
            if len(path) > 1:
                flat[shown(path)] = stack(
                    row_by_row(_getter(path, self.kinds[path]), batch[path[0]])
                )
            if self.kinds[path] == "mask":
                flat[shown(path)] = _with_empty_stacks(flat[shown(path)], sizes)
        flattened = {}
        for path in self.paths("mask"):
            if boxes := self.boxes_beside(path):
                masks = flat[shown(path)]
                pairs = zip(masks, flat[shown(boxes)], strict=True)
                if any(are_maps := [self._is_class_map(path, *pair) for pair in pairs]):
                    rows = zip(masks, are_maps, strict=True)
                    flat[shown(path)] = stack([as_array(m)[0] if one else m for m, one in rows])
                    flattened[path] = are_maps
        return flat, flattened

    def _is_class_map(self, path: Path, mask: Any, boxes: Any) -> bool:
        if np.ndim(mask := as_array(mask)) != 3 or len(mask) != 1:
            return False
        is_known = shown(path) in self.class_maps or is_named_as_class_map(str(path[-1]))
        has_one_box = boxes is not None and (len(boxes) == 1 or np.shape(boxes) == (4,))
        return is_known or not has_one_box or not np.isin(mask, (0, 1, 255)).all()

    def put_back(self, flat: Batch, flattened: dict[Path, list[bool]]) -> Batch:
        batch = dict(flat)
        for path, are_maps in flattened.items():
            masks = zip(batch[shown(path)], are_maps, strict=True)
            batch[shown(path)] = stack([np.expand_dims(m, -3) if one else m for m, one in masks])
        for path in (path for path in self.moving if len(path) > 1):
            rows = zip(batch[path[0]], batch.pop(shown(path)), strict=True)
            batch[path[0]] = [replaced(outer, path[1:], value) for outer, value in rows]
        return batch

    def reach(self, batch: Batch, row: int) -> Array:
        """The highest x and y among a sample's coordinates."""
        corners = [np.zeros((1, 2))]
        for path in self.paths(*BOXES, "keypoints"):
            kind = self.kinds[path]
            if path[0] in batch and (value := _getter(path, kind)(batch[path[0]][row])) is not None:
                values = as_coordinates(value, shown(path), kind)
                found = values[..., :2] if kind == "keypoints" else values[..., 2:4]
                corners.append((found + values[..., :2] * (kind == "boxes_xywh")).reshape(-1, 2))
        return np.asarray(np.nanmax(np.vstack(corners), axis=0))

    def with_moved_coordinates(self, flat: Batch, maps: Array, sizes: Array) -> Batch:
        """For a batch whose pixels have been moved. Objects whose boxes are emptied are dropped."""
        paths = [path for path in self.moving if self.kinds[path] != "image"]

        def move(row: int) -> dict[Path, Any]:
            values = {path: flat[shown(path)][row] for path in paths}
            return self._moved(values, maps[row], sizes[row].tolist())

        rows = row_by_row(move, range(len(maps)))
        return flat | {shown(path): stack([row[path] for row in rows]) for path in paths}

    def _moved(self, values: dict[Path, Any], maps: Array, sizes: list[Any]) -> dict[Path, Any]:
        """One sample's values after all steps, without the objects that have left the picture."""
        steps = list(zip(maps, sizes, strict=True))
        emptied: dict[Path, Array] = {}
        for path in self.paths(*BOXES, "keypoints"):
            if values[path] is None:
                continue
            kind, name = self.kinds[path], shown(path)
            values[path] = as_coordinates(values[path], name, kind)
            if kind == "keypoints":
                _refuse_fractions(values[path][..., :2], name, self.are_moved)
                for by, size in steps:
                    _move_keypoints(values[path], by, size, self.pairs)
            else:
                _refuse_fractions(values[path][..., :4], name, self.are_moved)
                emptied[path] = _move_boxes(values[path], name, kind == "boxes_xywh", steps)
        return self._without_emptied(values, emptied)

    def _without_emptied(
        self, values: dict[Path, Any], emptied: dict[Path, Array]
    ) -> dict[Path, Any]:
        """``emptied`` says, for each field of boxes, which of them no longer have an area."""
        for path, value in values.items():
            boxes = self.boxes_beside(path)
            # A lone box of 4 numbers is no list of objects, so it stays.
            if boxes in emptied and np.ndim(emptied[boxes]) and self._is_per_object(path, value):
                values[path] = _kept(value, ~emptied[boxes], path, boxes)
        return values

    def _is_per_object(self, path: Path, value: Any) -> bool:
        """Masks and keypoints have an entry for each object only if they have three axes."""
        is_stack = self.kinds[path] not in ("mask", "keypoints") or np.ndim(value) == 3
        return value is not None and is_stack


def _getter(path: Path, kind: str) -> Callable[[Any], Any]:
    def get(value: Any) -> Any:
        for key in path[1:]:
            if not isinstance(value, Mapping) or key not in value:
                raise UsageError(
                    f"meta['kinds'] declares {shown(path)!r}, which this sample lacks. Give a "
                    "sample without objects an empty array there."
                )
            value = value[key]
        # Only torchvision's boxes have a format.
        form = getattr(getattr(value, "format", None), "name", None)
        if form and _FORMATS.get(form) != kind:
            raise UsageError(
                f"{shown(path)!r} is declared as {kind}, but holds boxes in the format {form}. "
                "Declare XYXY as 'boxes' and XYWH as 'boxes_xywh', and convert any other."
            )
        return as_array(value)

    return get


def _with_empty_stacks(masks: Column, sizes: Array) -> Column:
    """An empty list of masks has no height and width of its own."""
    if isinstance(masks, np.ndarray) and masks.size:
        return masks
    rows = zip(masks, sizes.tolist(), strict=True)
    return stack([np.zeros((0, *size), "u1") if np.shape(m) == (0,) else m for m, size in rows])


def _kept(value: Any, kept: Array, path: Path, boxes: Path) -> Any:
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    if not (is_sequence or np.ndim(value)) or len(value) != len(kept):
        raise UsageError(
            f"field {shown(path)!r} must have an entry for each of the {len(kept)} boxes in "
            f"{shown(boxes)!r}, to be dropped with it. If it does not go with those, put the two "
            "into different dicts, or give a map of classes as H×W."
        )
    if kept.all():
        return value
    return (
        [e for e, stays in zip(value, kept, strict=True) if stays] if is_sequence else value[kept]
    )


def as_coordinates(value: Any, name: str, kind: str) -> Array:
    """A copy, in float32 unless it is an array of float64."""
    value = as_array(value)
    is_double = isinstance(value, np.ndarray) and value.dtype == np.float64
    try:
        array = np.array(value, np.float64 if is_double else np.float32)
    except (TypeError, ValueError):
        array = np.zeros(())
    if array.shape == (0,):
        return array.reshape((0, 0, 3) if kind == "keypoints" else (0, 4))
    if kind == "keypoints" and not (array.ndim in (1, 2, 3) and array.shape[-1] in (2, 3)):
        wanted = "K×2 or N×K×2, or with visibility as a third number"
    elif kind != "keypoints" and not (array.ndim in (1, 2) and array.shape[-1] >= 4):
        wanted = "N×4, or one box of 4"
    else:
        return array
    raise UsageError(
        f"field {name!r} is declared as {kind}, which are numbers of {wanted}, but it is a "
        f"{type(value).__name__} of shape {array.shape}. Reshape it with map()."
    )


def _check_boxes(boxes: Array, name: str, is_xywh: bool) -> None:
    """Moving would make boxes of another format look sound."""
    sides = boxes[..., 2:4] - (0 if is_xywh else boxes[..., :2])
    # Rows of -1 are padding.
    if (reversed_ := (sides < 0).any(axis=-1) & (boxes[..., :4] >= 0).any(axis=-1)).any():
        raise UsageError(
            f"the box {boxes[reversed_][0, :4].tolist()} of field {name!r} ends before it begins. "
            "'boxes' are x1, y1, x2, y2, and 'boxes_xywh' are x, y, width, height, as in COCO."
        )


def _refuse_fractions(values: Array, name: str, are_moved: bool) -> None:
    """An earlier crop may have left a point, or a sliver of a box, in the very first pixel."""
    if are_moved or not values.size or values.max() > 1:
        return
    if ((values > 0) & (values < 1)).any():
        raise ChainError(
            f"the coordinates in field {name!r} lie between 0 and 1, but geometric stages take "
            "pixels. Multiply them by the picture's size with map()."
        )


def _move_boxes(boxes: Array, name: str, is_xywh: bool, steps: _Steps) -> Array:
    """In place, to the upright hull of the moved corners, clipped. Gives which were emptied."""
    _check_boxes(boxes, name, is_xywh)
    emptied: Any = False
    for by, size in steps:
        lows = boxes[..., :2].astype(np.float64)
        highs = boxes[..., 2:4] + (lows if is_xywh else 0.0)
        was_empty = (highs <= lows).any(axis=-1)
        # Each of x and y adds its least to the low corner, and its greatest to the high one.
        parts = np.stack([lows, highs])[..., None, :] * by[:, :2]
        hull = np.stack([parts.min(axis=0), parts.max(axis=0)]).sum(axis=-1) + by[:, 2]
        lows, highs = hull.clip(0, size[::-1]).astype(boxes.dtype)
        boxes[..., :2], boxes[..., 2:4] = lows, highs - lows if is_xywh else highs
        emptied |= (highs <= lows).any(axis=-1) & ~was_empty
    return emptied


def _move_keypoints(points: Array, by: Array, size: list[int], pairs: _Pairs | None) -> None:
    """In place. They count pixels, so (0, 0) is the middle of the first."""
    moved = ((points[..., None, :2].astype(np.float64) + 0.5) * by[:, :2]).sum(axis=-1) + by[:, 2]
    if points.shape[-1] == 3:
        is_placed = points[..., 2:] > 0
        points[..., 2] *= ((moved >= 0) & (moved <= size[::-1])).all(axis=-1)
        moved = np.where(is_placed, moved, points[..., :2] + 0.5)
    points[..., :2] = moved - 0.5
    if by[0, 0] * by[1, 1] < by[0, 1] * by[1, 0]:
        exchange_sides(points, pairs)


def _checked_pairs(given: Any) -> _Pairs:
    try:
        pairs = np.array(given, np.int64).reshape(len(given), 2)
    except (TypeError, ValueError):
        pairs = np.array([-1])
    if (pairs < 0).any() or len(np.unique(pairs)) < pairs.size:
        raise UsageError(
            "meta['keypoint_pairs'] must list pairs of point numbers, each point once, as in "
            f"[[1, 2], [3, 4]]. It is {given!r}."
        )
    return pairs.tolist()
