"""The parts of a write as Ray tasks."""

import contextlib
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any

import cloudpickle

from feedline.contract.hooks import KINDS
from feedline.contract.registry import registry
from feedline.core.errors import FeedlineError, ShardError, UsageError
from feedline.core.progress import progress
from feedline.pipelines.nodes.node import Node
from feedline.pipelines.nodes.tree import walk

_MOST_TASKS = 1024


def write_on_ray(job: Any, node: Node, shard_count: int, workers: int | None) -> None:
    """A task that Ray runs again, after its worker has died, continues from its finished shards.

    ``job.writer()`` gives each task its writer, and ``node`` is the pipeline that it writes.
    """
    try:
        import ray
    except ImportError:
        raise UsageError("executor='ray' needs Ray. Install the ray extra of Feedline.") from None
    with _user_code_by_value(node):
        payload = ray.put(cloudpickle.dumps(job))
    parts = min(workers or _MOST_TASKS, shard_count)
    task: Any = ray.remote(_write_part)
    pending = [task.remote(payload, part, parts) for part in range(parts)]
    try:
        with progress("Writing parts on Ray", parts) as advance:
            while pending:
                done, pending = ray.wait(pending)
                ray.get(done)
                advance(len(done))
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), FeedlineError):
            raise cause from error
        raise ShardError(f"writing on Ray failed; the same write continues it. {error}") from error
    finally:
        for each in pending:
            ray.cancel(each, force=True)


def _write_part(payload: bytes, part: int, parts: int) -> None:
    with pickle.loads(payload).writer() as writer:
        writer.write_part(part, parts, workers=0)


@contextlib.contextmanager
def _user_code_by_value(root: Node) -> Iterator[None]:
    """Workers have the installed packages, but not the modules that lie beside a user's script."""
    things: list[Any] = [entry.factory for kind in KINDS for entry in registry().entries(kind)]
    things += [each for node in walk(root) for each in node.code.objects]
    installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    names = {getattr(each, "__module__", None) or "" for each in things}
    names -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    with contextlib.ExitStack() as undo:
        for name in sorted(name for name in names if name.partition(".")[0] != "feedline"):
            file = getattr(sys.modules.get(name), "__file__", None)
            if file and not file.startswith(installed):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield
