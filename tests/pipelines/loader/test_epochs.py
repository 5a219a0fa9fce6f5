"""Epochs are whole on every rank, whatever a program does around its loop."""

from itertools import chain, zip_longest

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.pipelines.loader import passes
from tests.stored.pinned import with_filler
from tests.support import epoch, global_rows, numbered, one_pass, ranks, seeded, with_noise

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")


@pytest.fixture(autouse=True)
def no_earlier_loaders():
    passes._beginnings.clear()


def ids(batches):
    return [each for batch in batches for each in batch["id"].tolist()]


def look(loader):
    return next(iter(loader))["id"].tolist()


@settings(seeded, max_examples=150)
@given(st.integers(1, 6), st.integers(2, 5), st.integers(0, 40), st.sampled_from([0, 2]), st.data())
def test_each_sample_comes_once_with_no_mask(world_size, batch_size, more, workers, data):
    passes._beginnings.clear()
    pipeline = numbered(world_size + more).shuffle()
    loaders = ranks(pipeline, world_size, batch_size, workers=workers)

    def some_look():
        for rank in data.draw(st.lists(st.integers(0, world_size - 1), max_size=2)):
            look(loaders[rank])

    for number in range(2):
        seen = []
        while len(seen) < len(pipeline):
            some_look()
            for batches in zip(*loaders, strict=True):
                dealt = zip_longest(*(batch["id"].tolist() for batch in batches))
                seen += [each for each in chain(*dealt) if each is not None]
                some_look()
                if data.draw(st.booleans()):
                    state = loaders[0].state_dict()
                    loaders = ranks(pipeline, world_size, data.draw(st.integers(2, 5)))
                    for loader in loaders:
                        loader.load_state_dict(state)
                    break
        assert seen == epoch(pipeline, number)


@seeded
@given(st.integers(1, 60), st.integers(1, 7), st.integers(1, 4))
def test_borrowing_deals_the_same_positions_in_as_many_steps(size, world_size, batch_size):
    passes._beginnings.clear()
    pipeline = numbered(size).shuffle().map(with_noise)
    ours = one_pass(loaders := ranks(pipeline, world_size, batch_size))
    plain = one_pass(map(with_filler, ranks(pipeline, world_size, batch_size)))
    assert (len(ours), [*chain(*ours)]) == (len(plain), [*chain(*plain)])
    for step, rows in enumerate(ours):
        positions = np.concatenate([each.positions_at(step) for each in loaders])
        assert {*pipeline.read(positions)["id"]} >= {row[0] for row in rows}


def test_tracks_borrow_nothing():
    steps = zip(*ranks(numbered(13).tracks(6), 3, 2), strict=True)
    assert [len(global_rows(step)) for step in steps] == [6, 6, 1]


@pytest.mark.parametrize("options", [{}, {"steps": 3}])
def test_a_loop_of_single_batches_gets_new_ones_and_later_passes_lose_nothing(options):
    pipeline = numbered(100).shuffle()
    loader, untouched = (pipeline.loader(4, **options) for _ in range(2))
    pairs = [(look(loader), look(loader)) for _ in range(20)]
    assert len({tuple(batch) for pair in pairs for batch in pair}) == 40
    assert ids(loader) == ids(untouched)


def test_a_look_leaves_a_loaded_state_and_set_epoch_as_they_were():
    pipeline = numbered(10).shuffle()
    loader = pipeline.loader(2)
    loader.load_state_dict(loader.state_dict() | {"epoch": 1, "position": 14, "step": 2})
    look(loader)
    loader.set_epoch(1)
    look(loader)
    assert ids(loader) == epoch(pipeline, 1)[4:]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_look_at_a_stream_costs_no_sample(workers):
    starts = []

    def numbers():
        starts.append(1)
        return ({"id": n} for n in range(99))

    loader = fl.stream(numbers, seed_globals=False).loader(2, steps=3, workers=workers)
    for number in range(3):
        first = look(loader)
        assert look(loader) == first
        assert ids(loader) == [*range(6 * number, 6 * number + 6)]
    assert workers or len(starts) == 1
    for number in range(3, 6):
        loader.set_epoch(number)
        assert look(loader)[0] == 12 + 2 * number


@pytest.mark.parametrize("options", [{"as_tuple": "id"}, {"collate_fn": len}])
@pytest.mark.parametrize(("batch_size", "tail"), [(1, "keep"), (2, "pad")])
def test_an_evaluation_that_would_hide_filler_is_refused(options, batch_size, tail):
    for loader in ranks(numbered(5), 2, batch_size, tail=tail, **options):
        with pytest.raises(fl.UsageError, match="as filler.*'__valid__'"):
            next(iter(loader))
    for training in ranks(numbered(5).shuffle(), 2, batch_size, tail=tail, **options):
        assert len(list(training)) == len(training)
        with torch.no_grad(), pytest.raises(fl.UsageError, match="as filler"):
            list(training)
    loaders = ranks(numbered(5), 2, batch_size, tail=tail, as_tuple=("id", "__valid__"))
    counted = [each[valid] for loader in loaders for each, valid in loader]
    assert sorted(torch.cat(counted).tolist()) == [0, 1, 2, 3, 4]


def test_an_evaluation_that_counts_filler_is_told():
    first, second = ranks(numbered(5), 2, 1)
    with pytest.warns(fl.FeedlineWarning, match="counted those twice"):
        ids(second)
    assert ids(first) == [0, 2, 4]
    assert [int(batch["id"]) for batch in second if batch["__valid__"]] == [1, 3]
    assert [each["id"].sum() for each in map(dict, second)] == [1, 3, 3]


def test_a_new_loader_in_each_epoch_is_told_at_the_second_repeat():
    def train(data, times, epochs=1, then=lambda loader: None):
        for _ in range(times):
            then(loader := data.loader(4))
            for _ in range(epochs):
                list(loader)

    shuffled = numbered(9).shuffle()
    train(shuffled, 2)
    train(shuffled, 5, epochs=2)
    train(shuffled, 5, then=lambda loader: loader.set_epoch(0))
    train(numbered(9), 5)
    with torch.no_grad():
        train(shuffled, 5)
    with pytest.warns(fl.FeedlineWarning, match="third loader") as caught:
        train(shuffled, 5)
    assert len(caught) == 1


REPEATS = {
    "sample of a subset": lambda p, twice: twice(p).sample(np.ones(2 * len(p)), size=90),
    "subsets": lambda p, twice: twice(twice(twice(p))),
    "reorder": lambda p, twice: twice(p).reorder(lambda epoch, rng: rng.integers(6, size=40)),
    "balance": lambda p, twice: twice(p).balance(size=90),
    "concats": lambda p, twice: fl.concat([fl.concat([p, p])] * 3),
    "uneven concats": lambda p, twice: fl.concat([p, fl.concat([p, fl.concat([p, p])])]),
    "mixes": lambda p, twice: fl.mix([fl.mix([p, p]), fl.concat([p, p]), twice(p)]),
}


@pytest.mark.parametrize("name", REPEATS)
def test_every_repeat_is_augmented_afresh(name):
    def twice(pipeline):
        return pipeline.subset(np.arange(2 * len(pipeline)) // 2)

    pipeline = REPEATS[name](numbered(10).map(with_noise, writes="noise"), twice)
    noise = pipeline.read(np.arange(3 * len(pipeline)))["noise"]
    assert len(set(noise)) == len(noise)


def test_a_look_within_a_pass_over_a_stream():
    stream = fl.stream(lambda: ({"id": n} for n in range(99)), seed_globals=False)
    loader = stream.loader(2, steps=3)
    for number in range(2):
        assert ids(each for each in loader if look(loader)) == [*range(6 * number, 6 * number + 6)]
    ahead = stream.loader(2, steps=3, workers=1)
    with pytest.raises(fl.UsageError, match="under way"):
        [look(ahead) for step, _ in enumerate(ahead) if step]
