"""torchvision's v2 transforms pass over arrays, so they would move boxes without their picture."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feedline.contract.values.pictures import is_pil
from feedline.core.batch import Sample, same_values
from feedline.core.errors import UsageError, warn
from feedline.core.nested import is_container, leaves

_KINDS = {"image": "Image", "mask": "Mask", "coarse": "Mask"}
# These take an array themselves, as H×W×C.
_CONVERTERS = {"ToImage", "ToPILImage", "ToTensor"}
_RANDOM = re.compile("Random|Jitter|Augment|AugMix|Gaussian|Elastic")
_MOST_CHANNELS = 4
_REMEDY = (
    "In a function of your own, wrap it first, as tv_tensors.Image(value) if it is C×H×W or as "
    "its own kind."
)


def wrapping(function: Any) -> Callable[[Sample], Any] | None:
    """For a transform that is torchvision's throughout: a call that gives it tensors."""
    module = sys.modules.get("torchvision.transforms.v2")
    if module is None or not isinstance(function, module.Transform):
        return None
    kinds = set(map(type, _steps(function)))
    names = {kind.__name__ for kind in kinds}
    if "Lambda" in names or not all(k.__module__.startswith("torchvision.") for k in kinds):
        return None  # Users' own steps expect what any function gets.
    return functools.partial(_call, function, not names.isdisjoint(_CONVERTERS))


def random_step(function: Any) -> str | None:
    """The name of a step that draws from torch's generator, if this is torchvision's transform."""
    if not type(function).__module__.startswith("torchvision."):
        return None
    for step in _steps(function):
        name = type(step).__name__
        is_certain_flip = name.endswith("Flip") and getattr(step, "p", None) in (0, 1)
        if _RANDOM.search(name) and not is_certain_flip:
            return name
    return None


def _steps(transform: Any) -> Iterator[Any]:
    yield transform
    for step in getattr(transform, "transforms", ()):
        yield from _steps(step)


def _call(transform: Callable[[Sample], Any], converts: bool, sample: Sample) -> Any:
    from torchvision import tv_tensors

    wrapped = {
        name: getattr(tv_tensors, kind)(sample[name])
        for name, kind in _KINDS.items()
        if _is_channels_first(sample.get(name), converts)
    }
    others = {name: value for name, value in sample.items() if name not in wrapped}
    passed_over = [name for name, value in others.items() if any(map(_is_plane, leaves(value)))]
    if passed_over and not converts:
        message = f"a torchvision transform passes over the array in field {passed_over[0]!r}."
        has_picture = "image" in wrapped or any(map(is_pil, sample.values()))
        if annotations_in(sample) and not has_picture:
            raise UsageError(f"{message} Name a C×H×W picture 'image'. Or: {_REMEDY}")
        warn(f"{message} {_REMEDY}")
    return transform(sample | wrapped)


def _is_channels_first(value: Any, beyond_doubt: bool) -> bool:
    if not _is_plane(value):
        return False
    if value.ndim == 2:
        return not beyond_doubt
    first, last = (side <= _MOST_CHANNELS for side in (value.shape[-3], value.shape[-1]))
    return first and not last if beyond_doubt else first or not last


def annotations_in(sample: Sample) -> list[Any]:
    """The boxes, masks and keypoints inside nested fields, which stay torchvision's tensors."""
    module = sys.modules.get("torchvision.tv_tensors")
    if module is None:
        return []
    nested = [value for value in sample.values() if is_container(value)]
    return [leaf for leaf in leaves(nested) if isinstance(leaf, module.TVTensor)]


def warn_if_left_behind(before: Sample, after: Sample) -> None:
    """``after`` is what a function returned for ``before``, not yet copied."""
    pictures = [name for name, value in before.items() if _is_plane(value)]
    untouched = pictures and all(after.get(name) is before[name] for name in pictures)
    old, new = annotations_in(before), annotations_in(after)
    # Dropping some is no move.
    if untouched and [a.shape for a in old] == [a.shape for a in new] and not same_values(old, new):
        warn(
            f"map() changed a sample's boxes, masks or keypoints but not {pictures[0]!r}, which is "
            f"an array: torchvision's transforms pass over those. {_REMEDY} If only the "
            "annotations are meant to change, say so with writes=."
        )


def _is_plane(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 1
