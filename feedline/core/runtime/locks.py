"""Locks that a forked child never finds held.

A fork copies every lock as it is, but none of the other threads, so a lock that one of them held
would stay held for good. All locks of Feedline come from here.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

Value = TypeVar("Value")


class Lock:
    """A re-entrant lock, for use in a ``with`` statement."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _all_locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def _renew_if_orphaned(self) -> None:
        # The thread that forked lives on in the child, and will release what it holds.
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


_all_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _renew_orphaned_locks() -> None:
    for lock in _all_locks:
        lock._renew_if_orphaned()


os.register_at_fork(after_in_child=_renew_orphaned_locks)


class cached_property(Generic[Value]):
    """As that of ``functools``, without the lock that it has before Python 3.12.

    Two threads may both compute the value. Both then get the one that was stored first.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type) -> Value: ...

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
