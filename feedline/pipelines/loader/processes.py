"""Worker processes, each at the end of a socket of its own.

A shared queue, as in the standard pools, hangs when a worker is killed halfway through a
result. A socket that only the worker holds ends with it.
"""

import contextlib
import multiprocessing
import os
import pickle
import queue
import secrets
import select
import signal
import socket
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

import cloudpickle

from feedline.contract.values.global_seeds import seed_generators
from feedline.contract.values.reach import stamp_of
from feedline.core.errors import FeedlineError, UsageError, explain, unknown
from feedline.core.runtime.traffic import Traffic, count_traffic
from feedline.core.serialising import pickled_with_code
from feedline.pipelines.loader.lookahead import Supplies, hold
from feedline.pipelines.loader.shared_memory import Inbox, Outbox
from feedline.pipelines.loader.step_reader import Read, StepReader
from feedline.pipelines.loader.steps import Rows

_BUFFER_BYTES = 4 * 2**20
_our_ends: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_our_ends() -> None:
    """A forked child that kept these would stop workers from noticing that we have died."""
    for end in list(_our_ends):
        if (descriptor := end.detach()) >= 0:
            os.close(descriptor)


os.register_at_fork(after_in_child=_close_our_ends)


class _ProcessPool:
    """Any thread may call ``read``, which takes a free worker."""

    def __init__(self, reader: StepReader, count: int, context: Any) -> None:
        self._workers: list[tuple[Any, socket.socket]] = []
        self._free: queue.SimpleQueue[tuple[Any, socket.socket, Inbox]] = queue.SimpleQueue()
        self.stop = weakref.finalize(self, _stop, self._workers, os.getpid())
        work = reader if context.get_start_method() == "fork" else _pickled(reader)
        for _ in range(count):
            ours, theirs = socket.socketpair()
            _our_ends.add(ours)
            with theirs:
                theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
                inherited = work if work is reader else None
                process = context.Process(target=_serve, args=(theirs, inherited), daemon=True)
                process.start()
            self._workers.append((process, ours))
            self._free.put((process, ours, Inbox(ours)))
        if not isinstance(work, bytes):
            return
        # Not as an argument: starting would block on it, for good if the child died meanwhile.
        for process, ours in self._workers:
            with _watching(process):
                ours.sendall(pickle.dumps(work))
                ours.recv(1)

    def read(self, rows: Rows, supplies: Supplies) -> Read:
        process, connection, inbox = worker = self._free.get()
        try:
            with _watching(process):
                job = inbox.returned(), rows, supplies
                connection.sendall(pickle.dumps(job, pickle.HIGHEST_PROTOCOL))
                reply: tuple[Read, Any, Traffic] = inbox.receive()
        finally:
            self._free.put(worker)
        read, cause, traffic = reply
        count_traffic(traffic.requests, traffic.fetched_bytes)
        if read.error is not None:
            read.error.__cause__ = cause
        return read


@contextlib.contextmanager
def _watching(process: Any) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, pickle.UnpicklingError):
        process.join(2)
        code = process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        raise FeedlineError(
            f"worker process {process.pid} {how}. It may have run out of memory or crashed in a "
            "library; workers=0 shows where. Under spawn or forkserver, a script needs "
            "`if __name__ == '__main__':`."
        ) from None


def _stop(workers: list[tuple[Any, socket.socket]], owner: int) -> None:
    if os.getpid() != owner:
        return
    for process, connection in workers:
        process.kill()
        process.join()
        connection.close()


class WorkerProcesses:
    """Keeps a pool from one finished pass to the next, unless the user's code has changed."""

    def __init__(self, reader: StepReader, count: int, start_method: bool | str) -> None:
        valid = [True, *multiprocessing.get_all_start_methods()]
        if start_method not in valid:
            raise unknown("processes", start_method, valid)
        self._reader, self._count = reader, count
        self._method = start_method if isinstance(start_method, str) else None
        self._idle: _ProcessPool | None = None
        self._stamp: int | None = None

    @contextlib.contextmanager
    def lent(self) -> Iterator[_ProcessPool]:
        if (stamp := stamp_of(*self._reader.users_code)) != self._stamp:
            self.stop()
        pool, self._idle, self._stamp = self._idle, None, stamp
        pool = pool or _ProcessPool(
            self._reader, self._count, multiprocessing.get_context(self._method)
        )
        try:
            yield pool
        except BaseException:
            pool.stop()
            raise
        self._idle = pool

    def stop(self) -> None:
        if self._idle:
            self._idle.stop()
            self._idle = None


def _pickled(reader: StepReader) -> bytes:
    try:
        return pickled_with_code(reader)
    except Exception as error:
        raise UsageError(
            f"this pipeline cannot be sent to worker processes ({explain(error)}). Open files and "
            "connections in the source's open(), not in its constructor."
        ) from error


def _exit_with_parent(connection: socket.socket) -> None:
    """A worker in the middle of a long read would not notice that its parent was killed."""
    hanging_up = select.poll()
    hanging_up.register(connection, select.POLLHUP)
    hanging_up.poll()
    os._exit(0)


def _serve(connection: socket.socket, reader: StepReader | None) -> None:
    # Ctrl-C reaches the whole process group; the parent decides what becomes of us.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, args=[connection], daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError), connection.makefile("rb") as channel:
        if reader is None:
            reader = pickle.loads(pickle.load(channel))
            connection.sendall(b"!")
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        # With seed_globals=False, forked workers would otherwise all draw the same numbers.
        seed_generators(secrets.randbits(63))
        outbox = Outbox(connection)
        while True:
            returned, rows, supplies = pickle.load(channel)
            outbox.take_back(returned)
            hold(reader.node, supplies)
            read = (traffic := Traffic()).counted(reader.read, rows)
            read = reader.collated(read, rows)
            cause = read.error and read.error.__cause__
            if read.error is not None:
                read.error, cause = _portable(read.error), cause and _portable(cause)
            outbox.send((read, cause, traffic))
            del read, supplies


def _portable(error: BaseException) -> BaseException:
    """An exception that survives pickling, with the traceback that pickling would lose."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    try:
        copy: BaseException = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = RuntimeError(explain(error))
    copy.add_note(f"In a worker process:\n{frames}")
    return copy
