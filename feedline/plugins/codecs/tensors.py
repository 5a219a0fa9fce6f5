"""The kind of a tensor, which tells a torchvision transform what to do to it."""

from typing import Any

from feedline.core.batch import Array

# Only these are ever built from what a shard says.
_TORCHVISION_KINDS = ("Image", "Video", "Mask", "BoundingBoxes", "KeyPoints")
_ATTRIBUTES = ("format", "canvas_size", "clamping_mode")


def kind_of(tensor: Any) -> tuple[str, dict[str, Any]]:
    """Its kind's name, and the arguments that make such a tensor of an array."""
    for kind in type(tensor).__mro__:
        if kind.__module__.startswith("torchvision.") and kind.__name__ in _TORCHVISION_KINDS:
            arguments = {n: getattr(tensor, n) for n in _ATTRIBUTES if hasattr(tensor, n)}
            if "format" in arguments:
                arguments["format"] = arguments["format"].name
            if "canvas_size" in arguments:
                arguments["canvas_size"] = tuple(map(int, arguments["canvas_size"]))
            return kind.__name__, arguments
    return "Tensor", {}


def as_kind(array: Array, kind: str, arguments: dict[str, Any]) -> Any:
    import torch

    # By its spelling: NumPy has two types for uint64, and torch takes only one of them.
    tensor = torch.from_numpy(array.view(array.dtype.str))
    if kind == "Tensor":
        return tensor
    if kind not in _TORCHVISION_KINDS:
        raise ValueError(f"it holds a tensor of the unknown kind {kind!r}. Upgrade Feedline.")
    from torchvision import __version__, tv_tensors

    # The default, and what torchvision did to upright boxes before it had the argument.
    given = {n: value for n, value in arguments.items() if (n, value) != ("clamping_mode", "soft")}
    try:
        return getattr(tv_tensors, kind)(tensor, **given)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            f"torchvision {__version__} cannot make its {kind} with {arguments}. "
            "Upgrade torchvision."
        ) from error
