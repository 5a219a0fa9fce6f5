"""What a factory's signature says about it."""

import contextlib
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline.core.errors import UsageError

PATH_NAME = re.compile(r"(.+_)?(path|dir|directory|folder|file|filename|root|url)s?")
PATH_TYPE = re.compile(r"\b(Pure)?(Posix)?Path(Like)?\b")


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        import annotationlib

        # Annotations are evaluated on this look, and may name what only type checkers import.
        with contextlib.suppress(NameError, AttributeError):
            return inspect.signature(function)
        return inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    return inspect.signature(function)


def parameters_of(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters, with annotations evaluated as far as they can be."""
    try:
        parameters = dict(_signature(factory).parameters)
    except ValueError:
        return {"arguments": inspect.Parameter("arguments", inspect.Parameter.VAR_KEYWORD)}
    function = factory.__init__ if isinstance(factory, type) else inspect.unwrap(factory)  # type: ignore[misc]
    scope = getattr(function, "__globals__", None) or vars(inspect.getmodule(factory) or typing)
    for name, parameter in parameters.items():
        if isinstance(parameter.annotation, str):
            # A name that is imported only for type checkers leaves its argument unchecked.
            with contextlib.suppress(Exception):
                parameters[name] = parameter.replace(annotation=eval(parameter.annotation, scope))
    return parameters


def path_kind(name: str, parameter: inspect.Parameter | None) -> str | None:
    """Whether text given for a parameter is a "path", one of some "paths", or a "path or text"."""
    kind = type_text(parameter.annotation) if parameter else ""
    if PATH_NAME.fullmatch(name) or re.search(r"list of \(?[\w |]*path", kind):
        return "paths"
    options = kind.split(" | ")
    if "path" not in options:
        return None
    return "path or text" if "str" in options else "path"


def type_text(annotation: Any) -> str:
    """An annotation in few words."""
    origin = typing.get_origin(annotation)
    parts = typing.get_args(annotation)
    if origin is typing.Annotated:
        return type_text(parts[0])
    if origin is typing.Literal:
        return " | ".join(map(repr, parts))
    if origin in (typing.Union, types.UnionType):
        options = (type_text(part) for part in parts if part is not type(None))
        return " | ".join(dict.fromkeys(options))
    if origin is tuple and parts and ... not in parts:
        return f"({', '.join(map(type_text, parts))})"
    if isinstance(origin, type) and issubclass(origin, Sequence) and parts:
        item = type_text(parts[0])
        return f"list of ({item})" if "|" in item else f"list of {item}"
    if isinstance(origin, type) and issubclass(origin, Mapping):
        return "dict"
    if annotation in (inspect.Parameter.empty, Any):
        return "any"
    name = getattr(origin or annotation, "__name__", str(annotation))
    return "path" if PATH_TYPE.fullmatch(name) else name


def is_iterated_only(factory: Callable[..., Any]) -> bool:
    if isinstance(factory, type):
        inherited = getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ())
        by_index = hasattr(factory, "__getitem__") or hasattr(factory, "read")
        return issubclass(factory, inherited) or (hasattr(factory, "__iter__") and not by_index)
    return inspect.isgeneratorfunction(factory)


def takes(function: Callable[..., Any], parameter: str) -> bool:
    """Whether a function names a parameter."""
    if not callable(function):
        raise UsageError(f"expected a function, not {function!r}. For a stage's name, use apply().")
    try:
        return parameter in _signature(function).parameters
    except ValueError:
        return False


def needs_arguments(function: Callable[..., Any]) -> bool:
    try:
        _signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # Some built-in functions have no signature.
        pass
    return False
