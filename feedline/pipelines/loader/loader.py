"""Passes, epochs and checkpoints."""

import contextlib
import weakref
from collections.abc import Generator, Iterator, Mapping
from typing import Any, Self

from feedline.core.errors import UsageError, unknown, whole_number
from feedline.pipelines.lineage import Lineage
from feedline.pipelines.loader.prefetch import Prefetcher
from feedline.pipelines.loader.ranks import Placement
from feedline.pipelines.loader.state import Cursor, from_state, to_state
from feedline.pipelines.loader.steps import Steps
from feedline.pipelines.nodes.node import Node
from feedline.pipelines.reading import thread_count

_TAILS = ("keep", "pad", "drop")


class Loader:
    """This rank's batches, as dicts of tensors. Each pass over it is the next epoch.

    Every rank gets the same number of batches, and no collective is ever called.
    Make one with ``Pipeline.loader``.
    """

    def __init__(
        self,
        node: Node,
        lineage: Lineage,
        batch_size: int,
        workers: int | None,
        tail: str,
        steps: int | None,
        placement: Placement,
        device: Any,
    ) -> None:
        if tail not in _TAILS:
            raise unknown("tail", tail, _TAILS, "loader()")
        self.batch_size = whole_number("batch_size", batch_size)
        self._size = node.size
        self._lineage = lineage
        self._tail = tail
        self._steps = None if steps is None else whole_number("steps", steps)
        self._placement = placement
        self._device = _checked_device(device)
        self._prefetcher = Prefetcher(node, thread_count(node, workers))
        self._passes: weakref.WeakSet[Generator[dict[str, Any], None, None]] = weakref.WeakSet()

        self._cursor = Cursor(0, 0, 0)
        # Whether the next pass goes on from the cursor. Otherwise it starts the epoch after.
        self._stays = True
        # A loaded state that no pass has used yet; set_epoch() of its epoch comes back to it.
        self._loaded: Cursor | None = None

    def __repr__(self) -> str:
        return f"<Loader of {self.batch_size} samples a batch: {self._lineage.text}>"

    def __len__(self) -> int:
        """The batches in a whole pass. A pass that resumes a state yields only the rest."""
        return len(self._plan(Cursor(0, 0, 0)))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        batches = self._run_pass()
        self._passes.add(batches)
        return batches

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End any unfinished pass and its threads. The loader can be used again."""
        for batches in list(self._passes):
            batches.close()

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way; once its last batch is out, that of the next."""
        return self._cursor.epoch + (self._is_finished(self._cursor) and not self._stays)

    @property
    def sampler(self) -> "_Sampler":
        """Where trainers look for ``set_epoch``."""
        return _Sampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. That of a state just loaded keeps its position."""
        epoch = whole_number("epoch", epoch, least=0)
        latest = self._loaded or self._cursor
        if self._loaded is not None and epoch == latest.epoch:
            self._cursor = latest
        elif epoch == latest.epoch + 1 and latest.step:
            self._cursor = self._after(latest)
        elif self._steps is None:
            self._cursor = Cursor(epoch, epoch * self._size, 0)
        else:
            width = self._plan(latest).width
            began = latest.position - latest.step * width
            position = began + (epoch - latest.epoch) * self._steps * width
            self._cursor = Cursor(epoch, max(position, 0) if epoch else 0, 0)
        self._stays = True

    def state_dict(self) -> dict[str, Any]:
        """A small JSON-able dict, the same on all ranks, that counts delivered batches."""
        return to_state(self._cursor, self._steps, self._lineage.order)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, under any world size, worker count and batch size."""
        cursor = from_state(state, self._steps, self._lineage.order, self._size)
        self.close()
        self._cursor = self._loaded = cursor
        self._stays = not self._is_finished(cursor)

    def _is_finished(self, cursor: Cursor) -> bool:
        if self._steps is not None:
            return cursor.step >= self._steps
        return cursor.position >= (cursor.epoch + 1) * self._size

    def _after(self, cursor: Cursor) -> Cursor:
        epoch = cursor.epoch + 1
        return Cursor(epoch, epoch * self._size if self._steps is None else cursor.position, 0)

    def _plan(self, cursor: Cursor) -> Steps:
        rank, world_size = self._placement.resolve()
        width = world_size * self.batch_size
        if self._steps is not None:
            first, stop = cursor.position, cursor.position + (self._steps - cursor.step) * width
        else:
            first, stop = cursor.epoch * self._size, (cursor.epoch + 1) * self._size
            if self._tail == "drop" and self._size < width:
                raise UsageError(
                    f"tail='drop' leaves no batches: a step takes {width:,} samples, and an epoch "
                    f"has {self._size:,}. Lower batch_size, or use tail='keep' or steps=."
                )
        return Steps(first, cursor.position, stop, rank, world_size, self.batch_size, self._tail)

    def _run_pass(self) -> Generator[dict[str, Any], None, None]:
        """A generator, so that nothing happens before the first ``next()``."""
        from feedline.pipelines.loader.tensors import to_tensors

        start = self._cursor if self._stays else self._after(self._cursor)
        steps = self._plan(start)
        self._cursor = start if len(steps) else start._replace(position=steps.stop)
        self._stays, self._loaded = False, None
        with contextlib.closing(self._prefetcher.batches(steps)) as batches:
            for step, batch in enumerate(batches):
                tensors = to_tensors(batch, self._device)
                if not self._stays:  # Unless set_epoch() has chosen the next pass meanwhile.
                    done = start.step + step + 1
                    self._cursor = Cursor(start.epoch, steps.position_after(step), done)
                yield tensors


class _Sampler:
    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch


def _checked_device(device: Any) -> Any:
    if device is None:
        return None
    import torch

    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise UsageError(f"device={device!r} cannot be used here: {error}") from None
