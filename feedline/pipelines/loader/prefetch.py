"""Reading the steps of a pass ahead of the training loop, and yielding them in order."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from feedline.contract.values.global_seeds import alone
from feedline.core.batch import Batch
from feedline.core.errors import StoreError, UsageError
from feedline.core.runtime.chunks import ChunkSizer
from feedline.core.runtime.machine import default_threads, memory_share
from feedline.core.runtime.parallel import in_order, jobs_under_way
from feedline.core.runtime.traffic import Traffic
from feedline.pipelines.loader.lookahead import Lookahead
from feedline.pipelines.loader.processes import WorkerProcesses
from feedline.pipelines.loader.step_reader import Read, StepReader, may_read_ahead
from feedline.pipelines.loader.whole_batches import AnySteps
from feedline.pipelines.plan.reading import shared_request
from feedline.pipelines.plan.tree import code_of

_STINT_READS, _STINT_SECONDS = 12, 0.06
# Cores that the workers keep busy. Below, they wait for the loop or the disk; above, they pay off.
_DOUBTFUL_CORES = 0.6, 1.6
_LEAST_PATIENCE, _MOST_PATIENCE = 3, 50
#: Trials of the slower way may take about this share of the time.
_TRIAL_SHARE = 0.01
# One trial on a shared machine may be off by a third, so the earlier ones count too.
_TRIAL_WEIGHT = 0.3
# A stint so much slower than the next of its kind went on something else, like opening files.
_DISTURBED = 1.5
_MOST_GAIN = 0.5
# A read should be long enough to hide Python's share of it, yet short enough to start soon.
_READ_SECONDS = 0.008
_PROCESS_READ_SECONDS = 0.02
_READ_BYTES = 16 * 2**20
# Making hundreds of tensors at once sets off Python's garbage collector.
_MOST_STEPS = 48
# Threads cost more than they save on a step this quick, in handing over the interpreter's lock.
_LIGHT_SECONDS = 15e-6
# Starting threads takes a millisecond or two, which quick steps in a short pass do not earn back.
_QUICK_STEP_SECONDS, _SHORT_PASS_SECONDS = 0.0006, 0.03
# A first read also opens files.
_FIRST_READ_ALLOWANCE = 10
# With so many steps for each worker, making the first without them costs little.
_MANY_STEPS = 8
_MOST_THREADS = 32
#: Of a rank's memory, what the reads of more threads than the usual may hold.
_MEMORY_SHARE = 0.25


@dataclass
class _Stint:
    """Consecutive reads that are timed together, all with threads or all without."""

    reads: int = 0
    steps: int = 0
    seconds: float = 0
    busy_seconds: float = 0


class Pacer:
    """Sets ``uses_threads``: whether threads deliver steps faster than the caller's own thread.

    Work that holds the interpreter's lock gains nothing from threads, and pays for handing it over.
    Yet beside a busy training loop they still hide it. Only a trial can tell, so now and then this
    tries the other way for one stint, and compares.
    """

    def __init__(self) -> None:
        self.uses_threads = True
        self._stint = _Stint()
        #: Stints until the next trial. The first is slowed by loading kernels and opening files.
        self._patience = 2
        #: The logarithm of how much faster threads have been, over the trials.
        self._gain = 0.0
        #: The seconds a step in the stint before a trial, and then in the trial.
        self._timings: list[float] = []
        self._has_begun = False
        #: While guessing, how many times slower than a quick one a step may be.
        self._allowance = 0

    def begin(self, steps: int, workers: int) -> None:
        """A trial takes longer than many a pass, so the first reads decide how to begin."""
        if not self._has_begun:
            self._has_begun = True
            self.uses_threads = steps < _MANY_STEPS * workers
            self._allowance = 0 if self.uses_threads else _FIRST_READ_ALLOWANCE

    def guess(self, step_seconds: float, steps: int) -> None:
        if self._allowance:
            quick = min(_QUICK_STEP_SECONDS, _SHORT_PASS_SECONDS / steps)
            self.uses_threads = step_seconds > quick * self._allowance
            self._allowance = 0 if self.uses_threads else 1

    def note(self, steps: int, seconds: float, busy_seconds: float) -> None:
        """A read was delivered ``seconds`` after the last, and took so much processor time."""
        stint = self._stint
        stint.reads += 1
        stint.steps += steps
        stint.seconds += seconds
        stint.busy_seconds += busy_seconds
        if stint.reads >= _STINT_READS and stint.seconds >= _STINT_SECONDS and stint.steps:
            self._stint, self._allowance, self._has_begun = _Stint(), 0, True
            self._judge(stint.seconds / stint.steps, stint.busy_seconds / stint.seconds)

    def _judge(self, step_seconds: float, busy_cores: float) -> None:
        """A trial lies between two stints of the usual way, so that warming up favours neither."""
        if not self._timings:
            self._patience -= 1
            if self.uses_threads and not _DOUBTFUL_CORES[0] < busy_cores < _DOUBTFUL_CORES[1]:
                # Another program may take a core for a moment, so doubt has to last.
                self._patience = max(self._patience, _LEAST_PATIENCE)
            if self._patience > 0:
                return
        self._timings.append(step_seconds)
        if len(self._timings) < 3:
            self.uses_threads = not self.uses_threads
            return
        (before, trial, after), self._timings = self._timings, []
        usual = after if before > _DISTURBED * after else (before + after) / 2
        gain = math.log(trial / usual) * (1 if self.uses_threads else -1)
        gain = min(max(gain, -_MOST_GAIN), _MOST_GAIN)
        self._gain += _TRIAL_WEIGHT * (gain - self._gain)
        self.uses_threads = self._gain >= 0
        # What is won by luck, or by a change in the loop, is soon put to the test again. Threads
        # are trusted sooner, since they can lose only a little and win a core each.
        margin = min(abs(gain), abs(self._gain)) if gain * self._gain > 0 else 0
        if self.uses_threads:
            margin = max(margin, gain)
        self._patience = min(max(round(margin / _TRIAL_SHARE), _LEAST_PATIENCE), _MOST_PATIENCE)


class Prefetcher:
    """Remembers from pass to pass how steps are best read."""

    def __init__(
        self, reader: StepReader, workers: int, processes: bool | str, adapts: bool
    ) -> None:
        self._reader = reader
        self._workers = workers
        self._choices = processes, adapts
        self._processes = (
            WorkerProcesses(reader, workers, processes) if processes and workers else None
        )
        self._adapts = adapts and workers > 0 and not processes
        self._code = code_of(reader.node)
        self._merges_steps = self._code.row_wise or may_read_ahead(reader.node)
        seconds = _PROCESS_READ_SECONDS if self._processes else _READ_SECONDS
        #: Its rows are steps.
        self._sizer = ChunkSizer(1, _MOST_STEPS, _READ_BYTES, seconds)
        #: Whether steps are so quick that threads cannot pay, whatever the pacer says.
        self._is_light = False
        self._pacer = Pacer()
        #: More than ``workers`` once the size of a step is known, if cores and memory allow.
        self._threads, self._largest_step = workers, 0.0
        collation = reader.collation
        self._draws = (*self._code.draws, *([collation.draws] if collation else []))
        #: The first read is made while the loop waits, to see whether the user's code draws.
        self._is_untried = bool(self._draws and workers and not self._processes)
        #: The first step from a remote store is read alone, since it may be all that is wanted.
        self._is_opening = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self._reader, self._workers, *self._choices)

    def with_workers(self, workers: int) -> "Prefetcher":
        if workers == self._workers:
            return self
        self.close()
        return Prefetcher(self._reader, workers, *self._choices)

    @property
    def _threads_now(self) -> int:
        if self._is_untried or self._is_opening or self._is_light or not self._pacer.uses_threads:
            return 0
        return 0 if self._code.may_draw and not self._processes else self._threads

    @property
    def _collates_ahead(self) -> bool:
        """On threads only if they were asked for, since ``collate_fn`` is of unknown safety."""
        collation = self._reader.collation
        if self._processes or collation is None:
            return True
        return not (self._adapts or self._is_untried or collation.draws.may_draw)

    def close(self) -> None:
        if self._processes:
            self._processes.stop()

    def batches(
        self, steps: AnySteps, finish: Callable[[Batch, int | None], list[Batch]], traffic: Traffic
    ) -> Generator[Batch, None, None]:
        """``finish(columns, batch_size)`` cuts what was read into batches, ahead of time too."""
        reader, step, delivered, total = self._reader, 0, 0, len(steps)
        # Delivered reads, kept for a worker to free: freeing a tensor releases the GIL, which would
        # stall the training loop. Workers free them after reading, not before, or the loop would
        # take the GIL and delay the read.
        spent: collections.deque[Read] = collections.deque()
        with contextlib.ExitStack() as stack:
            # Processes are forked before any thread of this pass exists.
            pool = stack.enter_context(self._processes.lent()) if self._processes else None
            threads = 0 if pool else self._workers
            request = stack.enter_context(shared_request(self._code, threads))
            lookahead = traffic.counted(Lookahead, reader.node, steps)
            stack.callback(lookahead.close)
            self._is_opening = is_remote = lookahead.is_remote
            if self._adapts and self._merges_steps and not is_remote:
                self._pacer.begin(total, self._workers)

            def spans(threads: int) -> Iterator[tuple[int, int]]:
                nonlocal step
                while step < total and threads == self._threads_now:
                    near = lookahead.most_steps_ahead // jobs_under_way(self._threads)
                    count = max(1, min(self._read_length(steps.most_together(step), threads), near))
                    count, self._is_opening = 1 if self._is_opening else count, False
                    step += count
                    traffic.counted(lookahead.advance, delivered, step)
                    yield step - count, count

            def finished(done: Read) -> Read:
                if not (rows := done.rows):
                    return done
                done = done if pool else self._reader.collated(done, rows)
                done.batches = [b for each in done.batches for b in finish(each, rows.batch_size)]
                self._learn(done, total)
                return done

            def supplied(span: tuple[int, int]) -> Read:
                try:
                    if is_remote:
                        lookahead.wait_for(*span)
                    supplies = lookahead.supplies(*span) if pool else {}
                    rows = steps.rows(*span)
                except (StoreError, UsageError) as error:
                    return Read(error=error)
                done = pool.read(rows, supplies) if pool else reader.read(rows, request)
                done.rows = rows
                return done

            def read(span: tuple[int, int]) -> Read:
                began = time.thread_time()
                with alone(self._draws) if self._is_untried else contextlib.nullcontext():
                    done = traffic.counted(supplied, span)
                with contextlib.suppress(IndexError):
                    while len(spent) > 1:
                        spent.popleft()
                done = finished(done) if is_ahead else done
                done.busy_seconds = time.thread_time() - began
                return done

            def in_the_loop(done: Read) -> Read:
                with alone(self._draws) if self._is_untried else contextlib.nullcontext():
                    done = done if is_ahead else finished(done)
                self._is_untried = False
                return done

            while step < total:
                threads, is_ahead = self._threads_now, self._collates_ahead
                abort = pool.stop if pool else None
                reads = in_order(read, spans(threads), threads, abort)
                with contextlib.closing(reads):
                    ready = map(in_the_loop, reads) if self._draws else reads
                    for each in self._paced(ready, threads) if self._adapts else ready:
                        yield from each.batches
                        spent.append(each)
                        delivered += len(each.batches)
                        if each.error is not None:
                            raise each.error

    def _paced(self, reads: Iterator[Read], threads: int) -> Iterator[Read]:
        """The time of a read includes that of the loop, which threads may overlap with it."""
        began = time.perf_counter()
        for read in reads:
            yield read
            before, began = began, time.perf_counter()
            if threads == self._threads_now and not self._is_light:
                self._pacer.note(len(read.batches), began - before, read.busy_seconds)

    def _read_length(self, steps_left: int, threads: int) -> int:
        """Down to half towards the end, so that no worker is left with a long last read."""
        fair = steps_left // max(1, 2 * threads)
        return min(max(fair, self._sizer.rows // 2), self._sizer.rows, steps_left)

    def _learn(self, read: Read, total: int) -> None:
        if self._adapts and read.nbytes > self._largest_step:
            self._largest_step = read.nbytes
            fitting = _MEMORY_SHARE * memory_share() / (2 * max(read.nbytes, _READ_BYTES))
            self._threads = max(self._workers, min(int(fitting), default_threads(_MOST_THREADS)))
        if self._merges_steps and read.seconds:
            steps = len(read.batches)
            self._sizer.learn(steps, read.nbytes * steps, read.seconds * steps)
            limit = _LIGHT_SECONDS * (4 if self._is_light else 1)
            self._is_light = self._adapts and read.seconds < limit
            self._pacer.guess(read.seconds, total)
