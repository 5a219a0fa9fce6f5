"""Batches that come from processes stay whole, and their memory goes with its users."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import numbered, python

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")


def large(size=120):
    return numbered(size).map(lambda sample: {"x": np.full(2**18, sample["id"])})


@pytest.fixture(autouse=True)
def _without_earlier_tests_batches():
    gc.collect()


def segments():
    return Path("/proc/self/maps").read_text().count("feedline-batches")


def assert_whole(batches):
    ends = [[int(each.min()), int(each.max())] for batch in batches for each in batch]
    assert ends == [[n, n] for n in range(len(ends))] != []


def test_batches_that_are_kept_are_never_overwritten():
    with large().loader(4, workers=1, processes=True) as loader:
        kept = [batch["x"][:, -9:] for batch in loader]
        assert segments() > 0
        assert_whole(batch["x"] for batch in loader)
    assert_whole(kept)
    del kept
    gc.collect()
    assert segments() == 0


def test_segments_are_used_again():
    with large(400).loader(8, workers=1, processes=True) as loader:
        assert max(segments() for _ in loader) < 8


def test_without_shared_memory_the_socket_serves(monkeypatch):
    def full(name):
        raise OSError("no room")

    monkeypatch.setattr(os, "memfd_create", full)
    with large(12).loader(4, workers=2, processes="fork") as loader:
        assert_whole(kept := [batch["x"] for batch in loader])
    assert segments() == 0
    kept[0] += 1


def test_a_collators_tensors_come_that_way_too():
    def time_major(samples):
        return torch.stack(samples, dim=1).T

    options = {"as_tuple": "x", "collate_fn": time_major, "processes": True}
    with large(12).loader(4, workers=2, **options) as loader:
        assert_whole(kept := list(loader))
        assert segments() > 0 < len(kept)


KILLED = """
import os, feedline as fl
data = fl.source("gaussian", size=99, shape=2**16).map(dict)
for batch in data.loader(4, workers=2, processes=True):
    line = next(line for line in open("/proc/self/maps") if "feedline-batches" in line)
    print(*line.split()[-2:], flush=True)
    os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_nothing_outlives_a_kill():
    """The workers hold the script's output open, so it returns only when they are gone too."""
    done = python("-c", KILLED, check=False)
    assert done.returncode == -9, done.stderr
    assert done.stdout.split() == ["/memfd:feedline-batches", "(deleted)"]
