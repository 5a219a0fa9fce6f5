import itertools
import pickle
import threading
import time

import numpy as np
import pytest
import torch

import feedline as fl
from tests.support import epoch, numbered, ranks


def ids(batches):
    return [index for batch in batches for index in batch["id"].tolist()]


@pytest.fixture
def feedline_threads():
    """Lists those that this test has started. Idle ones of earlier tests may linger."""
    before = set(threading.enumerate())
    return lambda: [t for t in set(threading.enumerate()) - before if "feedline" in t.name]


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        ("keep", [[[1, 1], [1]], [[1], [1]], [[1], [1]]]),
        ("pad", [[[1, 1], [1, 0]], [[1, 1], [0, 0]], [[1, 1], [0, 0]]]),
        ("drop", [[[1, 1]], [[1, 1]], [[1, 1]]]),
    ],
)
def test_tails(tail, expected):
    passes = [list(loader) for loader in ranks(numbered(7), 3, 2, tail=tail)]
    assert [[batch["__valid__"].tolist() for batch in each] for each in passes] == expected
    assert passes[0][0]["__valid__"].dtype == torch.bool
    assert all(set(ids(each)) <= set(range(7)) for each in passes)


def test_more_ranks_than_samples():
    batches = [list(loader) for loader in ranks(numbered(3), 5, 2)]
    assert [[b["__valid__"].tolist() for b in each] for each in batches] == [
        [[True]], [[True]], [[True]], [[False]], [[False]],
    ]  # fmt: skip


def test_dropping_everything_is_refused():
    with pytest.raises(fl.UsageError, match="leaves no batches"):
        list(numbered(3).loader(4, tail="drop"))


def test_columns_become_tensors_and_text_stays_a_list():
    ragged = [np.zeros(2), np.zeros(2), np.zeros(3), np.zeros(4)]
    first, second = numbered(4, text=list("abcd"), ragged=ragged).loader(2)
    assert (first["id"].dtype, first["text"]) == (torch.int64, ["a", "b"])
    assert first["ragged"].shape == (2, 2)
    assert [tuple(each.shape) for each in second["ragged"]] == [(3,), (4,)]


def test_a_pass_begins_at_its_first_next():
    pipeline = numbered(10).shuffle()
    loader = pipeline.loader(4)
    iter(loader), iter(loader)
    assert ids(loader) == epoch(pipeline, 0)
    list(itertools.islice(loader, 2))
    assert ids(loader) == epoch(pipeline, 2)


def test_set_epoch():
    pipeline = numbered(10).shuffle()
    loader = pipeline.loader(4)
    for number in (5, 5, 0):
        loader.sampler.set_epoch(number)
        assert (loader.epoch, ids(loader)) == (number, epoch(pipeline, number))
    assert ids(loader) == epoch(pipeline, 1)


def state_after(pipeline, steps, **options):
    loader = pipeline.loader(4, **options)
    batches = iter(loader)
    for _ in range(steps):
        next(batches)
    return loader.state_dict()


def test_set_epoch_keeps_the_position_of_a_loaded_state():
    pipeline = numbered(10).shuffle()
    loader = pipeline.loader(4)
    loader.load_state_dict(state_after(pipeline, 1, workers=3))
    loader.set_epoch(0)
    assert ids(loader) == epoch(pipeline, 0)[4:]


def test_a_state_from_the_last_batch():
    pipeline = numbered(10).shuffle()
    loader = pipeline.loader(4)
    loader.load_state_dict(state_after(pipeline, 3))
    assert (loader.epoch, ids(loader)) == (1, epoch(pipeline, 1))
    loader.load_state_dict(state_after(pipeline, 3))
    loader.set_epoch(0)
    assert ids(loader) == []
    assert ids(loader) == epoch(pipeline, 1)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: numbered(11).shuffle(), "source differs.*10 samples.*11 samples"),
        (lambda: numbered(10, 2).shuffle(), "source differs.*content"),
        (lambda: numbered(10).shuffle(seed=1), r"order differs.*seed=0.*seed=1"),
        (lambda: numbered(10), "order differs.*shuffle.*no further step"),
    ],
)
def test_a_foreign_state_says_what_differs(other, message):
    with pytest.raises(fl.CheckpointError, match=message):
        other().loader(4).load_state_dict(state_after(numbered(10).shuffle(), 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "Upgrade"),
        ({"position": 11}, "damaged"),
        ({"epoch": "0"}, "damaged"),
    ],
)
def test_a_broken_state_is_refused(change, message):
    loader = numbered(10).loader(4)
    with pytest.raises(fl.CheckpointError, match=message):
        loader.load_state_dict(loader.state_dict() | change)
    with pytest.raises(fl.CheckpointError, match="not the state"):
        loader.load_state_dict({"weight": 1})


def test_augmentation_is_no_part_of_the_fingerprint():
    loader = numbered(10).map(lambda sample: sample).shuffle().loader(4)
    loader.load_state_dict(state_after(numbered(10).shuffle(), 1))
    assert ids(loader) == epoch(numbered(10).shuffle())[4:]


def test_rank_variables_are_read_when_iteration_starts(monkeypatch):
    loader = numbered(6).loader(2)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert ids(loader) == [1, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2, "world_size": 2}, "outside a world of size 2"),
        ({"rank": -1, "world_size": 2}, "outside"),
        ({"world_size": 2}, "needs rank="),
        ({"tail": "padded"}, "Did you mean 'pad'"),
        ({"workers": -1}, "workers must be"),
        ({"steps": 0}, "steps must be"),
        ({"device": "abacus"}, "cannot be used"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(fl.UsageError, match=message):
        list(numbered(6).loader(2, **options))


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_private(workers, tmp_path):
    for pipeline in (numbered(600), numbered(600).write(tmp_path)):
        loader = pipeline.loader(4, workers=workers)
        held = list(loader)
        for batch in loader:
            batch["id"].zero_()
        assert ids(held) == ids(loader) == list(range(600))


@pytest.mark.parametrize("workers", [0, 3])
def test_a_failure_comes_at_its_own_step_and_names_the_sample(workers, feedline_threads):
    def fragile(sample):
        return {**sample, "inverse": 1 / int(sample["id"] - 333)}

    pipeline = numbered(500).shuffle()
    position, seen = epoch(pipeline).index(333), []
    with pytest.raises(fl.SampleError) as caught:
        seen.extend(pipeline.map(fragile).loader(4, workers=workers))
    assert len(seen) == position // 4
    assert f"map(fragile) failed at position {position} (sample 333 of arrays)" in str(caught.value)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert not feedline_threads()


def test_closing_and_abandoning_end_the_threads(feedline_threads):
    with numbered(5000).loader(2, workers=3) as loader:
        batches = iter(loader)
        next(batches)
        assert feedline_threads()
    assert not feedline_threads()
    for _ in loader:
        break
    assert not feedline_threads()


class OneHandle:
    """Like a source that seeks and then reads one file."""

    def __init__(self):
        self.threads = set()

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.place = index
        self.threads.add(threading.get_ident())
        time.sleep(0.0002)
        return {"id": self.place}


def test_foreign_code_runs_on_one_thread_unless_it_says_otherwise():
    source = OneHandle()
    assert ids(fl.source(source).loader(2, workers=3)) == list(range(200))
    assert len(source.threads) == 1
    source = OneHandle()
    source.thread_safe = True
    list(fl.source(source).loader(2, workers=3))
    assert len(source.threads) > 1


def test_open_runs_once_in_each_reading_thread():
    opened = []

    class Connected(OneHandle):
        thread_safe = True

        def open(self):
            opened.append(threading.get_ident())

    source = Connected()
    assert ids(fl.source(source).loader(2, workers=3)) == list(range(200))
    assert sorted(opened) == sorted(source.threads)


def test_an_iterator_that_has_not_begun_follows_a_loaded_state():
    loader = numbered(10).loader(4)
    batches = iter(loader)
    loader.load_state_dict(state_after(numbered(10), 1))
    assert ids(batches) == [4, 5, 6, 7, 8, 9]


def test_an_endless_pass():
    assert next(iter(numbered(5).loader(64, steps=2**63 - 1)))["__valid__"].all()


def test_a_pickled_loader_goes_on_from_the_same_place():
    loader = numbered(12).map(lambda sample: sample).shuffle().loader(2, workers=2)
    batches = iter(loader)
    next(batches)
    copy = pickle.loads(pickle.dumps(loader))
    assert copy.state_dict() == loader.state_dict()
    batches.close()
    assert ids(copy) == ids(loader)
