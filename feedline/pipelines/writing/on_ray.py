"""The parts of a write as Ray tasks."""

import contextlib
import importlib.machinery
import os
import pickle
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar
from unittest import mock

import cloudpickle

from feedline.contract.hooks import KINDS
from feedline.contract.registry import registry
from feedline.core.errors import FeedlineError, ShardError, UsageError
from feedline.core.serialising import pickled_with_code
from feedline.core.terminal import progress
from feedline.pipelines.plan.node import Node, walk
from feedline.shards.writing.set_writer import SetWriter, explaining_failures

Result = TypeVar("Result")

MOST_TASKS = 1024
# What says how to reach the data. Those that describe one machine, such as its cache, stay behind.
_CARRIED_VARIABLES = re.compile(
    r"FEEDLINE_TIMEOUT|AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION"
    r"|ENDPOINT_URL(_S3)?|NO_SIGN_REQUEST|EC2_METADATA_DISABLED)"
)


def write_on_ray(
    writer: SetWriter, node: Node, workers: int | None, options: Mapping[str, Any]
) -> None:
    """A task that Ray runs again, after its worker has died, continues from its finished shards.

    Each task gets a copy of ``writer``, and ``node`` is the pipeline that it writes.
    """
    parts = min(workers or MOST_TASKS, writer.plan.shard_count)
    run_on_ray("writing", _write_part, _with_user_code(writer, node), parts, options)


def run_on_ray(
    doing: str,
    work: Callable[[Any, int, int], Result],
    pickled: bytes,
    parts: int,
    options: Mapping[str, Any],
) -> list[Result]:
    """``work`` is given what was pickled, its part and the number of parts."""
    try:
        import ray
    except ImportError:
        raise UsageError("executor='ray' needs Ray. Install the ray extra of Feedline.") from None
    try:
        task: Any = ray.remote(_run_part).options(**options)
    except (TypeError, ValueError) as error:
        raise UsageError(f"Ray does not take these ray_options: {error}") from None
    # Not as a runtime_env, which Ray shows on its dashboard and in its logs.
    payload = ray.put((_variables_beside(options), pickled))
    pending, results = [task.remote(work, payload, part, parts) for part in range(parts)], []
    try:
        with progress(f"{doing.capitalize()} parts on Ray", parts) as advance:
            while pending:
                done, pending = ray.wait(pending)
                results += ray.get(done)
                advance(len(done))
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), FeedlineError):
            raise cause from error
        if isinstance(cause, ModuleNotFoundError):
            raise ShardError(
                f"Ray's workers cannot import {cause.name}. Install it there, or send it with "
                "ray.init(runtime_env={'py_modules': [...]}). The same write then continues."
            ) from error
        raise ShardError(f"{doing} on Ray failed. Run the same again. {error}") from error
    finally:
        for each in pending:
            ray.cancel(each, force=True)
    return results


def _run_part(
    work: Callable[[Any, int, int], Result],
    payload: tuple[dict[str, str], bytes],
    part: int,
    parts: int,
) -> Result:
    variables, pickled = payload
    # Ray gives this process other tasks afterwards.
    with mock.patch.dict(os.environ, variables):
        return work(pickle.loads(pickled), part, parts)


def _write_part(writer: SetWriter, part: int, parts: int) -> None:
    with explaining_failures(writer.folder):
        writer.write_part(part, parts, workers=0)


def _variables_beside(options: Mapping[str, Any]) -> dict[str, str]:
    given = (options.get("runtime_env") or {}).get("env_vars") or {}
    carried = filter(_CARRIED_VARIABLES.fullmatch, os.environ)
    return {name: os.environ[name] for name in carried if name not in given}


def _with_user_code(writer: SetWriter, root: Node) -> bytes:
    """Workers have the installed packages, but not the modules that lie beside a user's script."""
    modules = _uninstalled_modules()
    try:
        return _pickled(writer, modules.values())
    except (TypeError, pickle.PicklingError):
        # A helper holds something like a lock, so the workers must import the helpers themselves.
        things: list[Any] = [each.factory for kind in KINDS for each in registry().entries(kind)]
        things += [each for node in walk(root) for each in node.traits.code.objects]
        homes = {getattr(each, "__module__", None) for each in things}
        return _pickled(writer, [module for name, module in modules.items() if name in homes])


def _uninstalled_modules() -> dict[str, ModuleType]:
    installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    files = {
        name: vars(module).get("__file__") or ""
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and vars(module).get("__name__") == name
    }
    compiled = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    imported_there = {name.partition(".")[0] for name in files if files[name].endswith(compiled)}
    imported_there |= {"feedline", "__main__"}
    return {
        name: sys.modules[name]
        for name, file in files.items()
        if os.path.isabs(file)
        and not file.startswith(installed)
        and name.partition(".")[0] not in imported_there
    }


def _pickled(writer: SetWriter, by_value: Iterable[ModuleType]) -> bytes:
    with contextlib.ExitStack() as undo:
        for module in by_value:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        return pickled_with_code(writer)
