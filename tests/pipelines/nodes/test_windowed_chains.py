"""``window=`` keeps a rank to its own shards through a chain, or the chain says that it cannot."""

import collections
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from tests.support import epoch, numbered, rows_of, seeded
from tests.support.servers import web_server

SHARDS, PER_SHARD = 64, 50
SIZE = SHARDS * PER_SHARD


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for number, name in enumerate("ab"):
        ids = np.arange(SIZE) + number * SIZE
        numbered(SIZE, id=ids, x=np.outer(ids, np.ones(40))).write(folder / name, PER_SHARD)
    return folder


@pytest.fixture
def server(stored):
    with web_server(stored) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("weights", [[1, 1], [3, 1]])
def test_eight_ranks_download_a_mix_about_once(server, stored, weights, tmp_path):
    def mixed(root, **options):
        parts = [fl.open(f"{root}/{name}", **options).shuffle(window=1) for name in "ab"]
        return fl.mix(parts, weights, size=SIZE * sum(weights) // weights[0])

    seen = []
    with warnings.catch_warnings(action="error", category=UserWarning):
        for rank in range(8):
            loader = mixed(server.url, cache_dir=tmp_path / str(rank)).loader(
                32, rank=rank, world_size=8
            )
            seen += [index for batch in loader for (index,) in rows_of(batch, ["id"])]
    assert sorted(seen) == sorted(epoch(mixed(stored)))
    assert sum(server.sent.values()) <= 1.2 * sum(p.stat().st_size for p in stored.glob("*/*"))


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(1, 4), st.integers(1, 9)), min_size=2),
    st.integers(1, 300),
    st.integers(0, 10**6),
)
def test_a_windowed_mix_has_the_draws_of_any_other(parts, size, number):
    def draws(**window):
        pipelines = [
            numbered(length, part=np.full(length, part)).shuffle(
                **({"lanes": lanes, **window} if window else {})
            )
            for part, (length, lanes, _) in enumerate(parts)
        ]
        mixed = fl.mix(pipelines, [weight for *_, weight in parts], size=size)
        return collections.Counter(epoch(mixed, number, "part"))

    assert draws(window=1) == draws()


def test_a_windowed_mix_gives_each_sample_once_in_a_round_of_its_part():
    parts = [numbered(n, id=np.arange(n) + 1000 * n).shuffle(window=1) for n in (101, 303)]
    mixed = fl.mix(parts, [1, 3])
    for number in range(3):
        assert sorted(epoch(mixed, number)) == sorted(epoch(parts[0]) + epoch(parts[1]))


COSTLY = {
    "Measuring 640 samples downloads": lambda p: p.apply("normalize", field="x", max_samples=640),
    "redraw.. takes": lambda p: p.shuffle(window=1).redraw(lambda sample: sample["id"] % 9),
    "Give window= to balance": lambda p: p.shuffle(window=1).balance(),
    "later step undoes window=": lambda p: fl.concat([p.shuffle(window=1), p.take(9)]).shuffle(),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", COSTLY)
def test_a_chain_that_fetches_everything_says_so(server, message):
    shards = fl.open(f"{server.url}/a", fetch="shards")
    with pytest.warns(UserWarning, match=message):
        next(iter(COSTLY[message](shards).loader(8, rank=0, world_size=8)))


@pytest.mark.slow
@pytest.mark.parametrize("message", list(COSTLY)[:3])
def test_ranges_make_such_a_chain_cheap_and_silent(server, stored, message):
    with warnings.catch_warnings(action="error", category=UserWarning):
        next(iter(COSTLY[message](fl.open(f"{server.url}/a")).loader(8, rank=0, world_size=8)))
    fetched = sum(size for name, size in server.sent.items() if name.endswith(".tar"))
    assert fetched < sum(tar.stat().st_size for tar in (stored / "a").glob("*.tar")) / 3


def test_measuring_after_the_window_stays_local(server):
    with warnings.catch_warnings(action="error", category=UserWarning):
        shuffled = fl.open(f"{server.url}/a").shuffle(window=1)
        shuffled.apply("normalize", field="x", max_samples=320)
    assert sum(name.endswith(".tar") for name in server.sent) <= 16
