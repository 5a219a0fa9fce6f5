"""Hundreds of requests that wait can be stopped, and leave the GIL to the one that works."""

import contextlib
import threading
import time
from concurrent.futures import Future

import pytest

from feedline.core.runtime import parallel
from feedline.storage.remote.connections import Connection
from feedline.storage.remote.in_flight import MOST_IN_FLIGHT
from feedline.storage.remote.retrying import Deadline

WAITS = {
    "an answer": lambda: Connection("s3://a/b", Deadline(60, time.monotonic()))._wait(Future(), 0),
    "a retry": lambda: parallel.pause(3600),
}


class CountedEvent(threading.Event):
    looks = 0

    def is_set(self):
        self.looks += 1
        return super().is_set()


@pytest.mark.parametrize("awaited", WAITS)
def test_together_they_look_up_a_few_hundred_times_a_second(awaited):
    stopping, together = CountedEvent(), threading.Barrier(MOST_IN_FLIGHT + 1)

    def request():
        together.wait()
        with contextlib.suppress(parallel.Stopped):
            WAITS[awaited]()
        together.wait()

    for _ in range(MOST_IN_FLIGHT):
        threading.Thread(target=parallel.stoppable(request, stopping), daemon=True).start()
    began = time.monotonic()
    together.wait()
    time.sleep(0.5)
    stopping.set()
    together.wait(60)
    # A slow machine only makes the looks rarer.
    assert 0 < stopping.looks <= 320 * (time.monotonic() - began)
