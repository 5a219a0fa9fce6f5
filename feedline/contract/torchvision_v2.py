"""torchvision's v2 transforms pass over arrays, so they would move boxes without their picture."""

import sys
import warnings
from typing import Any

import numpy as np

from feedline.contract.pictures import is_pil
from feedline.core.batch import Sample, same_values
from feedline.core.errors import UsageError
from feedline.core.nested import CONTAINERS, leaves

_KINDS = {"image": "Image", "mask": "Mask", "coarse": "Mask"}
_REMEDY = "In a function of your own, wrap it as tv_tensors.Image(value) or as its own kind first."


def is_transform(function: Any) -> bool:
    module = sys.modules.get("torchvision.transforms.v2")
    return isinstance(function, getattr(module, "Transform", ()))


def for_transform(sample: Sample) -> Sample:
    """The sample with the fields whose meaning is known as torchvision's kinds of tensor."""
    from torchvision import tv_tensors

    wrapped = {
        name: getattr(tv_tensors, _KINDS[name])(sample[name])
        for name in _planes_in(sample)
        if name in _KINDS
    }
    if passed_over := [name for name in _planes_in(sample) if name not in _KINDS]:
        message = f"a torchvision transform passes over the array in field {passed_over[0]!r}."
        if not wrapped and not any(map(is_pil, sample.values())):
            raise UsageError(f"{message} Rename it to 'image' or 'mask'. Or: {_REMEDY}")
        warnings.warn(f"{message} {_REMEDY}", stacklevel=2)
    return sample | wrapped


def annotations_in(sample: Sample) -> list[Any]:
    """The boxes, masks and keypoints inside nested fields, which stay torchvision's tensors."""
    module = sys.modules.get("torchvision.tv_tensors")
    if module is None:
        return []
    nested = [value for value in sample.values() if isinstance(value, CONTAINERS)]
    return [leaf for leaf in leaves(nested) if isinstance(leaf, module.TVTensor)]


def warn_if_left_behind(before: Sample, after: Sample) -> None:
    """``after`` is what a function returned for ``before``, not yet copied."""
    pictures = _planes_in(before)
    untouched = pictures and all(after.get(name) is before[name] for name in pictures)
    if untouched and not same_values(annotations_in(before), annotations_in(after)):
        warnings.warn(
            f"map() changed a sample's boxes, masks or keypoints but not {pictures[0]!r}, which is "
            f"an array: torchvision's transforms pass over those. {_REMEDY} If only the "
            "annotations are meant to change, say so with writes=.",
            stacklevel=2,
        )


def _planes_in(sample: Sample) -> list[str]:
    return [n for n, value in sample.items() if isinstance(value, np.ndarray) and value.ndim > 1]
