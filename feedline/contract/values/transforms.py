"""torchvision's transforms on our samples. Left to themselves, they pass over NumPy's arrays."""

import contextlib
import functools
import inspect
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feedline.contract.fields import BOXES, Records, boxes_beside
from feedline.contract.undeclared import Undeclared
from feedline.contract.values.copies import as_array, is_tensor
from feedline.contract.values.pictures import as_pil, is_pil
from feedline.core.batch import Array, Batch, Sample
from feedline.core.errors import ChainError, UsageError
from feedline.core.loaded import is_instance
from feedline.core.nested import Path, as_nested, entries, leaves, map_leaves, replaced, shown

_V2 = "torchvision.transforms.v2"
_MOVING = re.compile(
    "Crop|Flip|Resize|Rotation|Affine|Perspective|Pad|Elastic|Augment|AugMix|Zoom|Scale|Shortest"
    "|flip|crop|resize|rot90|rotate"
)
#: These would take an array for H×W×C.
_CONVERTERS = {"ToImage", "ToPILImage", "ToTensor", "PILToTensor"}
_MOST_CHANNELS = 4
_FORMATS = {"boxes": "XYXY", "boxes_xywh": "XYWH"}
#: Three points that are moved with the others, and show whether those were mirrored.
_COMPASS = np.array([[0, 0], [8, 0], [0, 8]], np.float32)


def _steps(transform: Any) -> Iterator[Any]:
    yield transform
    for step in getattr(transform, "transforms", ()):
        yield from _steps(step)


def _comes_from(step: Any, home: str) -> bool:
    return type(step).__module__.startswith(home)


def _is_users(step: Any) -> bool:
    return not _comes_from(step, "torchvision.transforms") or type(step).__name__ == "Lambda"


def is_transform(function: Any) -> bool:
    """In version 2, a user's own step expects what any function gets: the whole sample."""
    is_v2 = _comes_from(function, _V2)
    return _comes_from(function, "torchvision.transforms") and not (
        is_v2 and any(map(_is_users, _steps(function)))
    )


def _name_of(step: Any) -> str:
    """For a ``Lambda``, also those that its function uses."""
    function = getattr(step, "lambd", step)
    used = getattr(getattr(function, "__code__", None), "co_names", ())
    return " ".join([type(step).__name__, getattr(function, "__name__", ""), *used])


def _has_version_1(transform: Any) -> bool:
    return not all(_comes_from(step, _V2) for step in _steps(transform))


def _first_converter(transform: Any) -> str | None:
    names = (type(step).__name__ for step in _steps(transform))
    return next((name for name in names if name in _CONVERTERS), None)


def _is_plane(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 1


def _is_channels_first(picture: Array) -> bool:
    return (
        picture.ndim == 2
        or picture.shape[-3] <= _MOST_CHANNELS
        or picture.shape[-1] > _MOST_CHANNELS
    )


def _as_input(picture: Any, converter: str | None, is_v1: bool) -> Any:
    """In the form that the transform was written for."""
    if not _is_plane(picture):
        return picture
    if not _is_channels_first(picture):
        if converter in (None, "PILToTensor"):
            raise ChainError(
                f"this picture has the shape {picture.shape}, which looks like H×W×C, and "
                "torchvision would pass over it. Begin the transform with ToImage()."
            )
        return picture
    if converter in ("ToTensor", "PILToTensor") and (image := as_pil(picture)) is not None:
        return image
    if converter == "ToTensor":
        return np.moveaxis(picture, 0, -1) if picture.ndim == 3 else picture
    import torch
    from torchvision import tv_tensors

    tensor = torch.from_numpy(picture if picture.ndim > 2 else picture[None])
    return tensor if is_v1 else tv_tensors.Image(tensor)


def _in_version_2(step: Any) -> Any:
    """Version 1 takes a picture alone. Its steps have the same names and arguments in version 2."""
    import torch
    from torchvision.transforms import v2

    name = type(step).__name__
    if not _has_version_1(step):
        return step
    if name == "ToTensor":
        return v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    if _is_users(step) or not hasattr(v2, name):
        raise UsageError(
            f"the step {name} takes a picture alone, and would leave its masks or boxes behind. "
            "Use torchvision.transforms.v2, or put that step into a map() of its own."
        )
    parameters = inspect.signature(getattr(v2, name)).parameters
    arguments = {each: getattr(step, each) for each in parameters if hasattr(step, each)}
    if "transforms" in arguments:
        arguments["transforms"] = [*map(_in_version_2, step.transforms)]
    return getattr(v2, name)(**arguments)


class Transform:
    """Calls a transform on a sample, with each field wrapped as its kind, and no others."""

    def __init__(self, transform: Any, records: Records) -> None:
        self._transform, self.image = transform, records.holder("image")
        self._declared, self._masks = records.kinds(), records.masks()
        self._pairs, steps = records.main("keypoint_pairs"), [*_steps(transform)]
        self.moves = any(_MOVING.search(_name_of(step)) for step in steps)
        self._converter, self._is_v1 = _first_converter(transform), _has_version_1(transform)
        #: Whether a step finds the labels by a function of the user's, which needs the sample.
        self._needs_all = any(callable(getattr(step, "labels_getter", None)) for step in steps)
        self._undeclared = Undeclared(self.image, self._declared, self._masks)
        self._as_v2 = functools.cache(functools.partial(_in_version_2, transform))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_as_v2": functools.partial(_in_version_2, self._transform)}

    def refuse_what_stays(self, samples: list[Sample]) -> bool:
        if not (self.moves and self.image in samples[0]):
            return False
        untyped = ({p: v for p, v in entries(each) if not _is_typed(v)} for each in samples)
        return self._undeclared.refuse_any_in([as_nested(each) for each in untyped])

    def _kinds_in(self, values: dict[Path, Any]) -> dict[Path, str]:
        masks = ((name,) for name in self._masks if np.ndim(as_array(values.get((name,)))) > 1)
        kinds = dict.fromkeys(masks, "mask") | self._declared | {self._main_in(values): "image"}
        return {
            p: kind for p, kind in kinds.items() if kind != "fixed" and values.get(p) is not None
        }

    def _main_in(self, values: dict[Path, Any]) -> Path:
        if (self.image,) in values:
            return (self.image,)
        pictures = [p for p, v in values.items() if is_pil(v) or (_is_plane(v) and v.ndim > 2)]
        if len(pictures := [path for path in pictures if path not in self._declared]) != 1:
            raise ChainError(
                "it cannot tell which field holds the picture. Name that 'image', as in "
                "apply('rename', x='image')."
            )
        return pictures[0]

    def __call__(self, sample: Sample) -> Sample:
        values = dict(entries(sample))
        kinds, main = self._kinds_in(values), self._main_in(values)
        typed = {path: value for path, value in values.items() if _is_typed(value)}
        if self._is_v1 and not (self.moves and len(kinds | typed) > 1):
            picture = self._transform(_as_input(values[main], self._converter, is_v1=True))
            return _with(sample, {main: _as_output(picture, values[main])})
        size = as_array(values[main]).shape[-2:] if len(kinds) > 1 else ()
        given = {path: self._wrapped(values[path], kind, size) for path, kind in kinds.items()}
        given = typed | {path: value for path, value in given.items() if value is not None}
        moved, kept = self._run(sample, given)
        size = as_array(moved[main]).shape[-2:] if len(kinds) > 1 else ()
        for path, kind in kinds.items():
            if kind == "image":
                moved[path] = _as_output(moved[path], values[path])
            elif kind == "keypoints":
                moved[path] = self._as_keypoints(moved[path], values[path], size)
            elif path in moved and not is_tensor(values[path]):
                moved[path] = as_array(moved[path])
        return _with(sample, self._in_line(values | moved, kinds, kept))

    def _wrapped(self, value: Any, kind: str, size: tuple[int, ...]) -> Any:
        import torch
        from torchvision import tv_tensors

        if kind == "image":
            return _as_input(value, self._converter, is_v1=False)
        if _is_typed(value):
            return value
        if kind == "mask":
            return tv_tensors.Mask(as_array(value) if np.size(value) else torch.zeros(0, *size))
        if kind == "per_box":
            return torch.as_tensor(value) if self._needs_all and not _holds_text(value) else None
        numbers = np.array(as_array(value), np.float32)
        if kind in BOXES:
            if numbers.size and numbers.shape[-1] != 4:
                raise ChainError(
                    "torchvision takes boxes of four numbers. Use the built-in stages."
                )
            boxes = numbers.reshape(-1, 4)
            return tv_tensors.BoundingBoxes(boxes, format=_FORMATS[kind], canvas_size=size)
        if not hasattr(tv_tensors, "KeyPoints"):
            raise ChainError("this torchvision cannot move keypoints. Use the built-in stages.")
        points = np.vstack([numbers[..., :2].reshape(-1, 2), _COMPASS])
        return tv_tensors.KeyPoints(points, canvas_size=size)

    def _run(self, sample: Sample, given: dict[Path, Any]) -> tuple[dict[Path, Any], Array | None]:
        """The moved values and, if that can be told, the numbers of the boxes that are left."""
        import torch

        transform = self._as_v2() if self._is_v1 else self._transform
        if self._needs_all:
            result = dict(entries(transform(_with(sample, given))))
            return {path: result[path] for path in given}, None
        flat = {str(number): value for number, value in enumerate(given.values())}
        boxes = next(
            (each for each in given.values() if hasattr(each, "format") and is_tensor(each)), None
        )
        # SanitizeBoundingBoxes looks for this name, and drops its entries with their boxes.
        flat |= {} if boxes is None else {"labels": torch.arange(len(boxes))}
        result = transform(flat)
        kept = None if boxes is None or len(result["labels"]) == len(boxes) else result["labels"]
        moved = {path: result[str(number)] for number, path in enumerate(given)}
        return moved, None if kept is None else kept.numpy()

    def _as_keypoints(self, moved: Any, given: Any, size: tuple[int, ...]) -> Any:
        if _is_typed(given):
            return moved
        points, found = np.array(as_array(given), np.float32), moved.numpy()
        (a, b), (c, d) = found[-2:] - found[-3]
        if points.size:
            points[..., :2] = found[: -len(_COMPASS)].reshape(*points.shape[:-1], 2)
        if points.size and points.shape[-1] == 3:
            places = points[..., :2] + 0.5
            points[..., 2] *= ((places >= 0) & (places <= size[::-1])).all(axis=-1)
        if a * d < b * c:
            exchange_sides(points, self._pairs)
        return points

    def _in_line(
        self, values: dict[Path, Any], kinds: dict[Path, str], kept: Array | None
    ) -> dict[Path, Any]:
        """What goes with the boxes loses the entries of those that were dropped."""
        for path, kind in kinds.items():
            value, boxes = values[path], boxes_beside(kinds, path)
            if not boxes or not (
                kind == "per_box" or (kind == "keypoints" and np.ndim(value) == 3)
            ):
                continue
            if kept is not None:
                values[path] = [value[n] for n in kept] if isinstance(value, list) else value[kept]
            if len(values[path]) != len(values[boxes]):
                raise ChainError(
                    f"it drops boxes, and not their entries in {shown(path)!r}. Leave "
                    "labels_getter at its default."
                )
        return values


def exchange_sides(points: Array, pairs: Any) -> None:
    """In place, for keypoints that have been mirrored."""
    if not points.size:
        return
    if pairs is None and points.ndim > 1 and points.shape[-2] > 1:
        raise ChainError(
            "it mirrors keypoints, so left and right ones must be exchanged. List those, as in "
            "with_meta(keypoint_pairs=[[1, 2], [3, 4]]), or give [] if there are none."
        )
    if pairs:
        sides = np.array(pairs)
        if points.ndim < 2 or sides.max() >= points.shape[-2]:
            raise UsageError(
                f"meta['keypoint_pairs'] names point {sides.max()}, counted from 0, but the "
                f"keypoints have the shape {points.shape}."
            )
        points[..., sides.ravel(), :] = points[..., sides[:, ::-1].ravel(), :]


def _is_typed(value: Any) -> bool:
    return is_instance(value, "torchvision.tv_tensors", "TVTensor")


def _holds_text(value: Any) -> bool:
    return np.asarray(as_array(value)).dtype.kind not in "biuf"


def _as_output(picture: Any, given: Any) -> Any:
    """An array stays one."""
    if not isinstance(given, np.ndarray) or isinstance(picture, tuple):
        return picture
    return as_array(picture)


def _with(sample: Sample, values: dict[Path, Any]) -> Sample:
    return functools.reduce(lambda outer, path: replaced(outer, path, values[path]), values, sample)


def refuse_turned_axes(given: Batch, made: Batch) -> None:
    """Version 1's ``ToTensor`` is no module, so only its result shows what it was given."""
    for name in given.keys() & made.keys():
        shapes: list[Any] = [getattr(each[name][0], "shape", ()) for each in (given, made)]
        before, after = shapes
        is_picture = len(before) == len(after) == 3 and before[0] <= _MOST_CHANNELS < before[2]
        if is_picture and after[0] == before[2] and after[2] != before[0]:
            raise ChainError(
                f"ToTensor takes an array for H×W×C, and has turned field {name!r} from {before} "
                f"into {after}. Give the transform itself to map(), or put apply('to_pil') first."
            )


@contextlib.contextmanager
def taking_arrays() -> Iterator[None]:
    """For a user's function: a v2 transform takes a lone picture, and refuses other arrays."""
    from torch.nn.modules import module as hooks
    from torchvision.transforms import v2

    thread, calls = threading.get_ident(), list[Callable[[Any], Any] | None]()

    def is_ours(module: Any) -> bool:
        return isinstance(module, v2.Transform) and threading.get_ident() == thread

    def before(module: Any, arguments: tuple[Any, ...]) -> Any:
        if not is_ours(module):
            return None
        calls.append(None)
        converter, arrays = _first_converter(module), [*filter(_is_plane, leaves(arguments))]
        if not arrays or any(map(_is_users, _steps(module))):
            return None
        if len(arguments) == 1 and arguments[0] is arrays[0] and arrays[0].ndim > 2:
            calls[-1] = None if converter else as_array
            return (_as_input(arrays[0], converter, is_v1=False),)
        if converter:

            def converted(value: Any) -> Any:
                is_picture = _is_plane(value) and value.ndim > 2
                return _as_input(value, converter, is_v1=False) if is_picture else value

            return map_leaves(converted, arguments)
        sizes = {
            as_array(v).shape[-2:]
            for v in leaves(arguments)
            if is_pil(v) or (is_tensor(v) and v.ndim > 2)
        }
        if not sizes or any(each.shape[-2:] in sizes for each in arrays):
            raise ChainError(
                f"torchvision's {type(module).__name__} passes over NumPy's arrays, and would "
                "leave one as it is. Give the transform itself to map(), which wraps each field by "
                "its kind. Or wrap them, as tv_tensors.Image(value) or tv_tensors.Mask(value)."
            )
        return None

    def after(module: Any, arguments: tuple[Any, ...], result: Any) -> Any:
        back = calls.pop() if is_ours(module) and calls else None
        return back(result) if back and result is not None else None

    with (
        hooks.register_module_forward_pre_hook(before),
        hooks.register_module_forward_hook(after, always_call=True),
    ):
        yield
