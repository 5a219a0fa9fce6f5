"""The copies of a source on which its ``open`` has been run."""

import copy
import gc
import os
import threading
import weakref
from typing import Any

from feedline.core.runtime.locks import Lock

_every: weakref.WeakSet["Handles"] = weakref.WeakSet()
_lock = Lock()


class Handles:
    """Each thread opens a shallow copy, so handles are never forked or pickled.

    Libraries such as LMDB refuse a second handle in a process. Then one is shared.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        #: By process and thread.
        self._copies: dict[tuple[int, int | None], Any] = {}
        _every.add(self)

    def opened(self) -> Any:
        place = os.getpid(), threading.get_ident()
        if (found := self._copies.get(place)) is None:
            with _lock:
                self._drop_those_of_the_dead()
                found = self._copies[place] = self._open()
        return found

    @staticmethod
    def _drop_those_of_the_dead() -> None:
        """Those of a parent process too, which count as open in this one."""
        living = {(os.getpid(), thread.ident) for thread in threading.enumerate()}
        for each in _every:
            each._copies = {at: made for at, made in each._copies.items() if at in living}

    def _new(self) -> Any:
        made = copy.copy(self._source)
        made.open()
        return made

    def _open(self) -> Any:
        try:
            return self._new()
        except Exception as error:
            for each in (each for each in _every if each._source is self._source and each._copies):
                # The system's failure, as for too many open files, is no library's refusal, and
                # threads that shared a file would move each other's position in it.
                if isinstance(error, OSError):
                    raise
                return next(iter(each._copies.values()))
            name = type(self._source).__qualname__
            others = [each for each in _every if type(each._source).__qualname__ == name]
            if not any(each._copies for each in others):
                raise
        # Another instance may hold the same file, as after a notebook's cell was run again.
        for each in others:
            each._copies = {}
        gc.collect()
        return self._new()
