"""Orders that shape a step: like lengths, and rows that continue."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from tests.support import epoch, numbered, ranks, seeded


def texts(count):
    sizes = np.random.default_rng(0).integers(1, 200, count)
    tokens, words = [np.ones(size, np.int16) for size in sizes], ["a" * size for size in sizes]
    return numbered(count, length=sizes, tokens=tokens, words=words, seconds=sizes / 7)


BEFORE = {
    "shuffle": lambda data: data.shuffle(),
    "balance": lambda data: data.balance(),
    "mix": lambda data: fl.mix([data.shuffle(), data.take(3)]),
    "in order": lambda data: data,
}


@seeded
@given(
    st.integers(2, 150),
    st.integers(1, 9),
    st.integers(1, 6),
    st.sampled_from(sorted(BEFORE)),
    st.sampled_from(["length", "tokens", "words", "seconds"]),
)
def test_a_pool_is_sorted_and_cut_into_runs(count, size, pool, before, by):
    data = BEFORE[before](texts(count))
    bucketed, full = data.bucket(by, size, pool), len(data) // size * size
    for number in (0, 3):
        given, ours = (
            list(zip(epoch(each, number, "length"), epoch(each, number), strict=True))
            for each in (data, bucketed)
        )
        assert ours[full:] == given[full:]
        starts = range(0, max(full - size * pool, 0) + 1, size * pool)
        for span in map(slice, starts, [*starts[1:], full]):
            expected = np.reshape(sorted(given[span], key=lambda row: row[0]), (-1, size, 2))
            assert sorted(np.reshape(ours[span], (-1, size, 2)).tolist()) == sorted(
                expected.tolist()
            )


def test_runs_come_in_another_order_each_epoch():
    bucketed = texts(400).bucket("tokens", 8)
    first, second = (epoch(bucketed, number, "length") for number in (0, 1))
    assert sorted(first) != first != second


def test_random_lengths_are_sorted_as_they_turn_out():
    def cropped(sample, rng):
        return sample | {"tokens": np.ones(rng.integers(1, 99))}

    bucketed = texts(64).map(cropped).shuffle().bucket("tokens", 8)
    runs = np.reshape([len(each) for each in bucketed.read(range(64, 128))["tokens"]], (8, 8))
    assert [size for run in sorted(runs.tolist()) for size in run] == sorted(runs.flat)
    with pytest.raises(fl.UsageError, match="would be alike"):
        bucketed.repeat_each(2)
    assert epoch(bucketed.map(cropped).repeat_each(2)) == np.repeat(epoch(bucketed), 2).tolist()


def test_ranks_keep_their_own_blocks_under_a_window(tmp_path):
    windowed = texts(640).write(tmp_path, 40).shuffle(window=1, lanes=4)
    before, after = epoch(windowed), epoch(windowed.bucket("tokens", 16))
    assert before != after
    assert [sorted(after[rank::4]) for rank in range(4)] == [sorted(before[n::4]) for n in range(4)]


def test_bucket_says_when_it_cannot_sort():
    with pytest.warns(UserWarning, match="the length 3 in every sample"):
        numbered(9, image=np.zeros((9, 3, 4))).bucket("image", 2)
    with pytest.raises(fl.UsageError, match="unknown field 'token'"):
        texts(9).bucket("token", 2)


@seeded
@given(st.integers(1, 90), st.integers(1, 4), st.integers(1, 5))
def test_each_row_continues_the_row_before(count, world_size, batch_size):
    width = world_size * batch_size
    loaders = ranks(numbered(count).tracks(width), world_size, batch_size, tail="pad")
    for _ in range(2):
        rows = [[] for _ in range(width)]
        for rank, loader in enumerate(loaders):
            for batch in loader:
                for row in batch["__valid__"].nonzero().flatten().tolist():
                    rows[row * world_size + rank].append(int(batch["id"][row]))
        assert rows == [each.tolist() for each in np.array_split(np.arange(count), width)]


def test_tracks_follow_cut_documents_but_no_other_random_order():
    data = texts(30)
    line = data.pack("tokens", 16, whole=False)
    assert (
        epoch(line.tracks(2), 1, "position_ids")[::2]
        == epoch(line, 1, "position_ids")[: (len(line) + 1) // 2]
    )
    for refused in (data.shuffle(), data.balance(), line.shuffle(), data.pack("tokens", 16)):
        with pytest.raises(fl.UsageError, match="no sample continues"):
            refused.tracks(2)


OUT_OF_STEP = {
    "a step has 3 rows": lambda data: data.bucket("tokens", 4).loader(3),
    "a step has 8 rows": lambda data: data.bucket("tokens", 4).loader(4, rank=0, world_size=2),
    "a step has 2 rows": lambda data: data.tracks(4).loader(2),
    "like lengths, but a later stage": lambda data: data.bucket("tokens", 4).shuffle().loader(4),
    "before, but a later stage": lambda data: fl.mix([data.tracks(4), data]).loader(4),
    r"take\(28\)": lambda data: data.tracks(4).loader(4, steps=9),
}


@pytest.mark.parametrize("message", OUT_OF_STEP)
def test_a_loader_whose_steps_do_not_fit_says_so(message):
    if "tracks(" in repr(loader := OUT_OF_STEP[message](texts(30))):
        with pytest.raises(fl.UsageError, match=message):
            next(iter(loader))
        return
    with pytest.warns(UserWarning, match=message) as caught:
        next(iter(loader))
    assert caught[0].filename == __file__


def test_steps_that_fit_are_silent():
    data = texts(30)
    with warnings.catch_warnings(action="error"):
        list(data.shuffle().bucket("tokens", 8).apply("pad", field="tokens").loader(4))
        list(data.tracks(4).take(28).loader(2, rank=1, world_size=2, steps=9))
