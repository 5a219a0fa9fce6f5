"""Sizes and depths past the limits get a clear refusal, and those within them work."""

import pickle

import numpy as np
import pytest

import feedline as fl
from tests.support import epoch, numbered


def gaussian(size=9, **arguments):
    return fl.source("gaussian", size=size, **arguments)


def chained(step, start, times):
    for _ in range(times):
        start = step(start)
    return start


PAST_A_LIMIT = {
    "source": lambda: gaussian(10**19),
    "concat": lambda: fl.concat([gaussian(10**15)] * 2),
    "mix": lambda: fl.mix([gaussian()], size=10**16),
    "mix beyond int64": lambda: fl.mix([gaussian(), gaussian()], size=10**30),
    "balance": lambda: gaussian().balance(size=10**16),
    "windowed balance": lambda: gaussian(99).balance(size=10**12, window=2)[0],
    "repeat": lambda: gaussian().repeat(10**30),
    "windowed repeat": lambda: gaussian(99).repeat(10**12).shuffle(window=2)[0],
    "subset": lambda: gaussian(2**32).subset(range(2**31)),
    "position": lambda: gaussian().read([10**30]),
    "batch": lambda: next(iter(gaussian().loader(10**12))),
    "ranks": lambda: next(iter(gaussian().loader(4, rank=0, world_size=10**19))),
    "steps": lambda: len(gaussian().loader(4, steps=10**30)),
    "epoch": lambda: (loader := gaussian().loader(4)).set_epoch(10**30) or next(iter(loader)),
    "a dataset's epoch": lambda: gaussian().dataset().set_epoch(10**30),
    "processes": lambda: gaussian().loader(4, processes=True, workers=10**6),
    "maps": lambda: chained(lambda p: p.map(dict), gaussian(), 5000)[0],
    "mixes": lambda: chained(lambda p: fl.mix([p, gaussian()], size=9), gaussian(), 5000)[0],
    "stream": lambda: chained(lambda s: s.map(dict), fl.stream([{"x": 1}]), 5000),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_past_a_limit(name):
    with pytest.raises(fl.UsageError, match=r"limit|at most|more than|whole numbers"):
        PAST_A_LIMIT[name]()


def test_normalizing_samples_without_values():
    with pytest.raises(fl.FeedlineError, match="no values to measure"):
        fl.source("arrays", data={"image": np.zeros((5, 0, 7, 5))}).apply("normalize")


@pytest.mark.slow
def test_a_concat_built_up_in_a_loop(tmp_path):
    whole = numbered(2)
    for start in range(2, 2000, 2):
        whole = fl.concat([whole, numbered(2, id=np.arange(start, start + 2))])
    loader = whole.shuffle().loader(500, processes=True, workers=1)
    loader.load_state_dict(loader.state_dict())
    assert sorted(index for batch in loader for index in batch["id"].tolist()) == [*range(2000)]
    assert epoch(whole.write(tmp_path)) == [*range(2000)]


def test_a_deep_chain_is_read_and_written(tmp_path):
    deep = chained(lambda p: p.map(dict).take(4), numbered(4), 95)
    assert [batch["id"].tolist() for batch in deep.loader(4)] == [[0, 1, 2, 3]]
    assert epoch(deep.write(tmp_path)) == [0, 1, 2, 3]


@pytest.mark.slow
def test_the_longest_chain_is_pickled():
    deep = chained(lambda p: p.take(4), numbered(4), 395)
    assert epoch(pickle.loads(pickle.dumps(deep))) == [0, 1, 2, 3]


def test_excluded_samples_stay_out_at_the_last_positions():
    kept = numbered(1000, label=np.arange(1000) % 100).where("label", lambda label: label == 7)
    assert {*kept.read(2**63 - 1 - np.arange(50))["label"].tolist()} == {7}
