"""Recipes: a source and its stages in a TOML file. They name code, and never hold any."""

import functools
import glob
import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from feedline.contract.arguments import bind
from feedline.contract.registry import registry
from feedline.contract.signatures import is_iterated_only, parameters_of, path_kind
from feedline.core.errors import UsageError, unknown
from feedline.pipelines import entry
from feedline.pipelines.pipeline import Pipeline
from feedline.pipelines.staging import named_entry
from feedline.pipelines.stream import Stream, stream
from feedline.storage.text_files import read_text
from feedline.storage.urls import is_remote

_METHODS = (
    "balance",
    "batch",
    "bucket",
    "cache",
    "pack",
    "repeat",
    "repeat_each",
    "sample",
    "shuffle",
    "split",
    "subset",
    "take",
    "tracks",
    "views",
    "where",
    "with_meta",
)
_COMBINATIONS = ("concat", "join", "mix")
_DEEPEST = 16


@overload
def load(path: str | os.PathLike[str], /, *, part: str, **overrides: Any) -> Pipeline: ...


@overload
def load(
    path: str | os.PathLike[str], /, **overrides: Any
) -> Pipeline | Stream | dict[str, Pipeline]: ...


def load(
    path: str | os.PathLike[str], /, **overrides: Any
) -> Pipeline | Stream | dict[str, Pipeline]:
    """Build a pipeline from a recipe: a TOML file that names a source and a list of stages.

    A stage is a registered one, or ``balance``, ``batch``, ``bucket``, ``cache``, ``pack``,
    ``repeat``, ``repeat_each``, ``sample``, ``shuffle``, ``split``, ``subset``, ``take``,
    ``tracks``, ``views``, ``where`` or ``with_meta``. ``split`` also takes ``part``, to pick one
    part, and ``where`` takes ``field`` with ``values``, ``min`` or ``max``. The sources ``mix``,
    ``concat`` and ``join`` take ``parts``, a list of recipes, inline or by file name. A recipe
    holds no code.

    Args:
        path: The recipe file. Paths inside it are relative to its folder.
        **overrides: Values that replace the recipe's. ``name=value`` sets an argument of the
            source, ``**{"stage.name": value}`` one of a stage, and ``**{"0.name": value}`` one of
            the first of the source's ``parts``. ``part`` picks a part of a ``split``. Paths
            given here are relative to the current folder.

    Returns:
        A pipeline; a dict of them if the recipe splits and no ``part`` is picked; or a stream if
        the source can only be iterated.

    Raises:
        UsageError: If the file cannot be read, is no valid recipe, or has a name or an argument
            that cannot be used.

    Example:
        >>> with open("train.toml", "w") as file:
        ...     print('source = { name = "gaussian", size = 100 }', file=file)
        ...     print('stages = ["shuffle", { name = "repeat", k = 2 }]', file=file)
        >>> len(fl.load("train.toml")), len(fl.load("train.toml", size=10, **{"repeat.k": 3}))
        (200, 30)
    """
    return _load(Path(path).expanduser(), overrides, 0)


def methods() -> dict[str, Callable[..., Any]]:
    """What recipes name as stages beside the registered ones. Each takes the pipeline first."""
    return {name: _ADAPTED.get(name) or getattr(Pipeline, name) for name in _METHODS}


def combinations() -> dict[str, Callable[..., Any]]:
    """What recipes name as sources beside the registered ones. Each takes the parts first."""
    return {name: getattr(entry, name) for name in _COMBINATIONS}


def registered_source(name: str, arguments: Mapping[str, Any]) -> Pipeline | Stream:
    """A pipeline, or a stream if the source can only be iterated."""
    start = stream if is_iterated_only(registry().find("source", name).factory) else entry.source
    return start(name, **arguments)


def _load(path: Path, overrides: dict[str, Any], depth: int) -> Any:
    text = read_text(path, remedy="Save it as UTF-8.")
    try:
        return _build(tomllib.loads(text), path.absolute().parent, overrides, depth)
    except tomllib.TOMLDecodeError as error:
        hint = " Put a path with backslashes in single quotes." if "\\" in text else ""
        raise UsageError(f"{path} is not valid TOML: {error}.{hint}") from None
    except UsageError as error:
        raise UsageError(str(error) if str(path) in str(error) else f"{path}: {error}") from error


def _build(recipe: Any, folder: Path, overrides: dict[str, Any], depth: int) -> Any:
    if depth > _DEEPEST:
        raise UsageError("its parts include each other without end")
    if isinstance(recipe, str) and (folder / recipe).is_dir():
        source = f'{{ name = "shards", path = "{recipe}" }}'
        raise UsageError(
            f"the part {recipe!r} is a folder. For shards, give {{ source = {source} }}"
        )
    if isinstance(recipe, str):
        return _load(folder / Path(recipe).expanduser(), overrides, depth + 1)
    if not isinstance(recipe, dict):
        raise UsageError(f"a part is a recipe's file name or a table with a source, not {recipe!r}")
    if others := recipe.keys() - {"source", "stages"}:
        raise unknown("key", min(others), ("source", "stages"))
    if "source" not in recipe or not isinstance(recipe.get("stages", []), list):
        raise UsageError(
            'it needs source = { name = "..." }, and may have stages = [{ name = "..." }]'
        )
    name, arguments = named_entry(recipe["source"], "the source")
    stages = [named_entry(each, f"stage {n}") for n, each in enumerate(recipe.get("stages", []), 1)]
    parts = arguments.pop("parts", None) if name in _COMBINATIONS else []
    if not isinstance(parts, list):
        raise UsageError(f"{name} needs parts = [...], a list of recipes")
    routed = _route(overrides, [stage for stage, _ in stages], len(parts))

    if name in _COMBINATIONS:
        built = [_build(each, folder, routed[str(n)], depth + 1) for n, each in enumerate(parts)]
        join: Any = getattr(entry, name)
        result = join(built, **bind(name, join, arguments | routed[""], ["pipelines"]).values)
    else:
        factory = registry().find("source", name).factory
        result = registered_source(name, _anchored(factory, arguments, folder) | routed[""])
    for stage, given in stages:
        result = _add_stage(result, stage, given, routed[stage], folder)
    return result


def _route(overrides: dict[str, Any], stages: list[str], parts: int) -> dict[str, dict[str, Any]]:
    """The overrides of each stage and of each part by its number, and under "" of the source."""
    routed: dict[str, dict[str, Any]] = {key: {} for key in ("", *stages, *map(str, range(parts)))}
    for key, value in overrides.items():
        key = "split.part" if key == "part" and "split" in stages else key
        owner, name = key.split(".", 1) if "." in key else ("", key)
        if owner not in routed:
            raise unknown("stage", owner, filter(None, routed), f"the override {key}=")
        routed[owner][name] = value
    return routed


def _add_stage(
    data: Any, name: str, given: dict[str, Any], overrides: dict[str, Any], folder: Path
) -> Any:
    if isinstance(data, dict):
        return {
            part: _add_stage(each, name, given, overrides, folder) for part, each in data.items()
        }
    if name not in _METHODS:
        if name not in (known := registry().names("stage")):
            raise registry().lacks("stage", name, [*_METHODS, *known])
        arguments = _anchored(registry().find("stage", name).factory, given, folder) | overrides
        seed = bind(name, _seed, {"seed": arguments.pop("seed", None)}).values
        return data.apply(name, **seed, **arguments)
    if not hasattr(data, name):
        raise UsageError(f"a stream has no {name}. Write it to shards first.")
    method: Any = _ADAPTED.get(name) or getattr(type(data), name)
    first = next(iter(parameters_of(method)))
    arguments = bind(name, method, given | overrides, [first]).values
    if name == "views":
        lists = arguments["branches"].items()
        arguments["branches"] = {n: functools.partial(_branch, each, folder) for n, each in lists}
    return method(data, **arguments)


def _branch(stages: Sequence[Any], folder: Path, view: Pipeline) -> Pipeline:
    for each in stages:
        view = _add_stage(view, *named_entry(each, "a stage of a view"), {}, folder)
    return view


def _seed(seed: int | None = None) -> None:
    """The signature of what ``apply`` takes beside a stage's own arguments."""


def _split(
    data: Pipeline,
    fractions: Mapping[str, float],
    part: str | None = None,
    seed: int | None = None,
    stratify: str | None = None,
    group: Any = None,
    key: str | None = None,
    contiguous: bool = False,
    gap: int = 0,
) -> Pipeline | dict[str, Pipeline]:
    """Divide the samples into parts that are the same in every epoch.

    Args:
        fractions: Each part's name and its share or count, as in ``{ train = 0.8, valid = 0.2 }``.
        part: The part to go on with. Without it, later stages apply to each part.
        seed: Seeds the division.
        stratify: A field whose classes get the same shares in every part.
        group: A field whose equal values stay together, or false to keep nothing together.
        key: A field of lasting ids. A sample's part then stays the same when the data changes.
        contiguous: Whether the parts are unbroken runs, in the order of the fractions.
        gap: With ``contiguous``, how many samples to leave out between two parts.
    """
    parts = data.split(
        fractions,
        seed=seed,
        stratify=stratify,
        group=group,
        key=key,
        contiguous=contiguous,
        gap=gap,
    )
    if part is not None and part not in parts:
        raise unknown("part", part, parts)
    return parts if part is None else parts[part]


def _where(
    data: Pipeline,
    field: str,
    values: Sequence[Any] | None = None,
    min: float | None = None,
    max: float | None = None,
) -> Pipeline:
    """Keep the samples whose value in a field meets all the conditions that are given.

    Args:
        field: The field, or a further column of the source.
        values: The values to keep.
        min: The lowest value to keep.
        max: The highest value to keep.
    """
    if values is None and min is None and max is None:
        raise UsageError("where needs values = [...], min or max")

    def predicate(column: Any) -> Any:
        keep = np.ones(len(column), bool) if values is None else np.isin(column.tolist(), values)
        return keep & (min is None or column >= min) & (max is None or column <= max)

    return data.where(field, predicate)


def _views(
    data: Pipeline, branches: Mapping[str, Sequence[Any]], seed: int | None = None
) -> Pipeline:
    """Put each sample through several lists of stages, with other random draws in each.

    Args:
        branches: Each view's name and its stages. A field that they write comes as
            ``<name>_<field>``, and the others once.
        seed: Seeds the branches.
    """
    return data.views(branches, seed=seed)


#: Methods whose arguments or results TOML cannot express as they are.
_ADAPTED: dict[str, Callable[..., Any]] = {"split": _split, "views": _views, "where": _where}


def _anchored(
    factory: Callable[..., Any], arguments: dict[str, Any], folder: Path
) -> dict[str, Any]:
    """The arguments, with their paths made relative to the recipe's folder."""

    def anchor(value: Any, kind: str | None) -> Any:
        if isinstance(value, list):
            return [anchor(each, kind) for each in value] if kind == "paths" else value
        if not (kind and isinstance(value, str)):
            return value
        if is_remote(value) or value.startswith(("~", "pipe:")):
            return value
        if kind == "path or text" and not (folder / value).is_file():
            return value
        return os.path.join(glob.escape(str(folder)) if glob.has_magic(value) else folder, value)

    parameters = parameters_of(factory)
    return {
        name: anchor(value, path_kind(name, parameters.get(name)))
        for name, value in arguments.items()
    }
