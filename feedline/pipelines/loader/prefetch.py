"""Reading the steps of a pass ahead of the training loop, and yielding them in order."""

import contextlib
from collections.abc import Callable, Generator, Iterator

from feedline.core.batch import Batch
from feedline.pipelines.loader.processes import WorkerProcesses
from feedline.pipelines.loader.step_reader import Read, StepReader
from feedline.pipelines.loader.steps import Steps
from feedline.pipelines.reading import in_order, shared_request

# A read should be long enough to hide Python's share of it, and small enough to stay in cache.
_READ_SECONDS = 0.004
_PROCESS_READ_SECONDS = 0.02
_READ_BYTES = 4 * 2**20


class Prefetcher:
    """Remembers from pass to pass how many steps are best read at once."""

    def __init__(self, reader: StepReader, workers: int, processes: bool | str) -> None:
        self._reader = reader
        self._workers = workers
        self._processes = (
            WorkerProcesses(reader, workers, processes) if processes and workers else None
        )
        self._may_group = all(each.row_wise for each in reader.node.running())
        self._steps_at_once = 1

    def close(self) -> None:
        if self._processes:
            self._processes.stop()

    def batches(
        self, steps: Steps, finish: Callable[[Batch], Batch] | None
    ) -> Generator[Batch, None, None]:
        """``finish`` is applied to each batch ahead of time too."""
        with contextlib.ExitStack() as stack:
            threads = 0 if self._processes else self._workers
            request = stack.enter_context(shared_request(self._reader.node.running(), threads))
            crew = stack.enter_context(self._processes.lent()) if self._processes else None

            def read(span: tuple[int, int]) -> Read:
                done = crew.read(steps, *span) if crew else self._reader.read(steps, *span, request)
                self._learn(done)
                if finish:
                    done.batches = [finish(batch) for batch in done.batches]
                return done

            reads = in_order(
                read, self._spans(len(steps)), self._workers, crew.stop if crew else None
            )
            for each in stack.enter_context(contextlib.closing(reads)):
                yield from each.batches
                if each.error is not None:
                    raise each.error

    def _spans(self, total: int) -> Iterator[tuple[int, int]]:
        step = 0
        while step < total:
            # Shorter towards the end, so that no worker is left with a long last read.
            fair = (total - step) // (2 * self._workers) if self._workers else total - step
            count = max(1, min(self._steps_at_once, fair))
            yield step, count
            step += count

    def _learn(self, read: Read) -> None:
        if self._may_group and read.seconds:
            by_time = (_PROCESS_READ_SECONDS if self._processes else _READ_SECONDS) / read.seconds
            by_size = _READ_BYTES / max(read.nbytes, 1)
            growing = max(4 * len(read.batches), self._steps_at_once)
            self._steps_at_once = max(1, int(min(by_time, by_size, growing)))
