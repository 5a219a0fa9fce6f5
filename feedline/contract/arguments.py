"""Checking and converting arguments against a factory's signature."""

import ast
import contextlib
import inspect
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.contract.argument_types import Incidental, Unspoken
from feedline.contract.secrets import masked
from feedline.contract.signatures import (
    PATH_NAME,
    PATH_TYPE,
    parameters_of,
)
from feedline.contract.usual_names import advice_on_argument
from feedline.core.digest import literal
from feedline.core.errors import UsageError, listing, unknown
from feedline.storage.urls import redacted

# Adding a name here would move identities. ``secrets.py`` has further ones, and what they need.
_SECRET = re.compile(
    r"(.+_)?(password|secret|credentials|storage_options)|((access|api|auth)_)?token|api_key"
)
_EMPTY = inspect.Parameter.empty


class CommandLineText(str):
    """Text from a command line, which may stand for a number, a list or just itself."""


@dataclass(frozen=True)
class Bound:
    #: Every given argument, converted.
    values: dict[str, Any]
    #: Those that say what the data is: no paths or secrets, and none that equals its default,
    #: so that a factory can gain an argument without changing what saved states mean.
    identifying: dict[str, Any]
    #: Those that are left out of ``identifying`` only for equalling their defaults.
    defaults: dict[str, Any]


def bind(
    owner: str, factory: Callable[..., Any], given: Mapping[str, Any], later: Sequence[str] = ()
) -> Bound:
    """``later`` names parameters that the caller will supply itself."""
    parameters = parameters_of(factory)
    named = {
        name: parameter
        for name, parameter in parameters.items()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        and name not in later
    }
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    for name in given:
        if name not in named and not takes_any:
            raise unknown("argument", name, named, owner, advice_on_argument(name, named))
    if missing := [name for name, p in named.items() if p.default is _EMPTY and name not in given]:
        raise UsageError(f"{owner} needs the argument {listing(f'{name}=' for name in missing)}")

    values, identifying, defaults = {}, {}, {}
    for name, value in sorted(given.items()):
        parameter = named.get(name) or inspect.Parameter("_", inspect.Parameter.KEYWORD_ONLY)
        values[name] = value = _convert(owner, name, value, parameter)
        if _is_incidental(name, value, parameter):
            continue
        if _is_default(value, parameter):
            defaults[name] = value
        else:
            identifying[name] = redacted(value) if isinstance(value, str) else value
    return Bound(values, identifying, defaults)


def _is_default(value: Any, parameter: inspect.Parameter) -> bool:
    default, marks = parameter.default, getattr(parameter.annotation, "__metadata__", ())
    if any(isinstance(mark, Unspoken) and mark.value == value for mark in marks):
        return True
    if isinstance(value, float) and isinstance(default, int):
        return value == default
    return default is not _EMPTY and literal(value) == literal(default)


def _is_incidental(name: str, value: Any, parameter: inspect.Parameter) -> bool:
    if Incidental in getattr(parameter.annotation, "__metadata__", ()) or _SECRET.fullmatch(name):
        return True
    items = value if isinstance(value, list | tuple) and value else [value]
    if all(isinstance(item, os.PathLike) for item in items):
        return True
    meant_as_path = PATH_NAME.fullmatch(name) or PATH_TYPE.search(str(parameter.annotation))
    return bool(meant_as_path) and all(isinstance(item, str) for item in items)


def _convert(owner: str, name: str, value: Any, parameter: inspect.Parameter) -> Any:
    import pydantic

    annotation = parameter.annotation
    if value is None and parameter.default is None:
        return None
    if annotation is _EMPTY or isinstance(annotation, str):
        is_text = isinstance(parameter.default, str) or PATH_NAME.fullmatch(name)
        if isinstance(value, CommandLineText):
            return str(value) if is_text else _guess(str(value), parameter.default)
        return value
    try:
        config = pydantic.ConfigDict(arbitrary_types_allowed=True)
        adapter = pydantic.TypeAdapter(tuple[annotation], config=config)  # type: ignore[valid-type]
    except Exception:  # A type that cannot be checked at run time, such as a plain Protocol.
        return _guess(str(value), None) if isinstance(value, CommandLineText) else value

    reasons = []
    for reading in _readings(str(value)) if isinstance(value, CommandLineText) else [value]:
        try:
            return adapter.validate_python((reading,))[0]
        except pydantic.ValidationError as error:
            reasons.append(dict.fromkeys(problem["msg"] for problem in error.errors()))
    reason = "; or ".join(text[0].lower() + text[1:] for text in reasons[0])
    shown = literal(str(value) if isinstance(value, CommandLineText) else value)
    raise UsageError(f"{owner} cannot take {masked(f'{name}={shown}')}: {reason}.")


def _readings(text: str) -> Iterator[Any]:
    """What some typed text could mean, likeliest first."""
    yield _parse(text)
    yield text
    yield [_parse(part.strip()) for part in text.strip("[]()").split(",")]


def _guess(text: str, default: Any) -> Any:
    return list(_readings(text))[-1] if isinstance(default, list | tuple) else _parse(text)


def _parse(text: str) -> Any:
    for parser in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parser(text)
    return text
