"""The pure ordering functions, beside references in plain Python."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import feedline as fl
from feedline.kernels.random import row_keys
from feedline.pipelines.ordering.permutation import WindowedOrder, shuffled
from feedline.pipelines.ordering.schedule import RUN_LENGTH, forks, schedule
from tests.support import as_released, epoch, numbered, seeded, with_noise

pytestmark = pytest.mark.kernels

WORD = 2**64
GOLDEN, MIX_1, MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
keys = st.integers(0, WORD - 1)


def scramble(value):
    value = (value ^ value >> 30) * MIX_1 % WORD
    value = (value ^ value >> 27) * MIX_2 % WORD
    return value ^ value >> 31


def subkey(key, number):
    return scramble(scramble((number + GOLDEN) % WORD) ^ key)


def permute(index, size, key):
    def round_bits(half, number):
        mixed = (half ^ (key + number * GOLDEN) % WORD) * MIX_1 % WORD
        return (mixed ^ mixed >> 32) * MIX_2 % WORD >> 32

    lows = 2 ** max((size - 1).bit_length() // 2, 1)
    highs = max(-(-size // lows), 2)
    while size > 1:
        high, low = divmod(index, lows)
        for number in range(0, 24 if size < 16 else 12 if size < 1024 else 4, 2):
            low ^= round_bits(high, number) % lows
            high = (high + (round_bits(low, number + 1) * highs >> 32)) % highs
        if (index := high * lows + low) < size:
            break
    return index


def test_scramble_is_splitmix64():
    assert scramble(GOLDEN) == 0xE220A8397B1DCDAF  # Its published first output for seed 0.


@seeded
@given(keys, st.lists(st.integers(0, 2**62), min_size=1, max_size=20))
def test_row_keys_equal_the_reference(key, numbers):
    assert row_keys(key, np.array(numbers)).tolist() == [subkey(key, n) for n in numbers]


@seeded
@given(keys, st.integers(1, 3000) | st.integers(1, 10**15), st.lists(st.integers(0, 2**60)))
def test_shuffle_equals_the_reference(key, size, positions):
    expected = [p - p % size + permute(p % size, size, subkey(key, p // size)) for p in positions]
    assert shuffled(np.array(positions, np.int64), size, np.uint64(key)).tolist() == expected


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 7, 64, 97, 1023, 1024, 1025, 4096, 65_537])
def test_shuffle_is_a_bijection(size):
    for key in range(3):
        positions = np.arange(2 * size, 3 * size)
        assert np.array_equal(np.sort(shuffled(positions, size, np.uint64(key))), positions)


def test_every_order_of_five_is_equally_likely():
    orders = shuffled(np.arange(5 * 24_000), 5, np.uint64(1)).reshape(-1, 5) % 5
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 120
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("stride", [1, 2, 256])
def test_neighbours_in_a_large_shuffle_are_unrelated(stride):
    order = shuffled(np.arange(100_000), 100_000, np.uint64(5)) * 20 // 100_000
    pairs = np.bincount(order[:-stride] * 20 + order[stride:], minlength=400)
    assert stats.chisquare(pairs).pvalue > 1e-3


def dealt(weights, count):
    """The parts of the first draws, by the rule of recursive halving."""
    if len(weights) == 1:
        return [0] * count
    cut = len(weights) // 2
    share = Fraction(int(Fraction(sum(weights[:cut]), sum(weights)) * WORD), WORD)
    lefts = int(count * share + Fraction(1, 2))
    return dealt(weights[:cut], lefts) + [cut + p for p in dealt(weights[cut:], count - lefts)]


@seeded
@given(keys, st.lists(st.integers(1, 50), min_size=1, max_size=9), st.integers(1, 6))
def test_schedule_equals_recursive_halving_at_window_ends(key, weights, windows):
    count = windows * RUN_LENGTH
    shares = forks(np.array(weights, float))
    parts, counters = schedule(np.arange(count), 10**6, shares, np.uint64(key))
    assert sorted(parts.tolist()) == dealt(weights, count)
    for part in range(len(weights)):
        assert sorted(counters[parts == part]) == list(range((parts == part).sum()))


def test_schedule_holds_five_thousand_shares():
    weights = np.random.default_rng(0).uniform(1, 10, 5000)
    parts, _ = schedule(np.arange(64_000), 10**9, forks(weights), np.uint64(0))
    assert np.abs(np.bincount(parts, minlength=5000) - 64_000 * weights / weights.sum()).max() < 3


@seeded
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=30).filter(any),
    st.integers(1, 5),
    st.integers(1, 9),
    keys,
)
def test_windowed_order_is_a_bijection(blocks, window, lanes, key):
    order = WindowedOrder.plan(np.array(blocks), window, lanes, key)
    assert sorted(order(np.arange(sum(blocks)))) == list(range(sum(blocks)))


class Blocked:
    blocks = np.random.default_rng(0).integers(50, 150, 256)
    block_of = np.repeat(np.arange(256), blocks)

    def __len__(self):
        return len(self.block_of)

    def read(self, indices):
        return {"id": indices, "block": self.block_of[indices], "label": indices % 7 // 6}


def fetches(blocks, held):
    """How many blocks a cache of the latest ``held`` would fetch."""
    cache, count = {}, 0
    for block in blocks:
        count += cache.pop(block, None) is None
        cache[block] = True
        if len(cache) > held:
            del cache[next(iter(cache))]
    return count


@pytest.mark.parametrize("world_size", [1, 2, 4, 8])
@pytest.mark.parametrize("stage", ["shuffle", "balance"])
def test_windowed_ranks_fetch_each_block_about_once(stage, world_size):
    blocks = epoch(getattr(fl.source(Blocked()), stage)(window=2), 1, "block")
    held = 4 * 8 // world_size
    assert sum(fetches(blocks[rank::world_size], held) for rank in range(world_size)) < 1.05 * 256
    scattered = epoch(getattr(fl.source(Blocked()), stage)(), 1, "block")
    assert fetches(scattered, 32) > 20 * 256


PINNED = {
    "shuffle": (lambda p: p.shuffle(seed=1), "id"),
    "windowed shuffle": (lambda p: p.shuffle(seed=1, window=2, lanes=2), "id"),
    "balance": (lambda p: p.balance(seed=2), "id"),
    "windowed balance": (lambda p: p.balance(seed=2, window=2, lanes=2), "id"),
    "mix": (lambda p: fl.mix([p, p.shuffle()], [1, 2]), "id"),
    "split": (lambda p: p.split({"a": 0.9, "b": 0.1}, seed=3)["b"], "id"),
    "split of 0.1": (lambda p: as_released(PINNED["split"][0](p), "4abc4dd"), "id"),
    "redraw": (lambda p: p.redraw(lambda sample: sample["label"] == 1), "id"),
    "keys": (lambda p: p.map(with_noise), "noise"),
}
EXPECTED = {
    "shuffle": [605, 285, 1513, 1738, 618, 1859, 1464],
    "windowed shuffle": [754, 210, 1136, 1753, 156, 1017, 551],
    "balance": [458, 611, 113, 1845, 107, 143, 93],
    "windowed balance": [284, 39, 255, 461, 743, 45, 435],
    "mix": [1143, 31, 215, 13, 493, 406, 261],
    "split": [17, 28, 34, 36, 1980, 17, 238],
    "split of 0.1": [3, 14, 17, 30, 1994, 3, 226],
    "redraw": [63, 207, 807, 3, 735, 879, 1221],
    "keys": [214148, 804868, 446847, 305824, 57315, 847165, 181932],
}


@pytest.mark.parametrize("name", PINNED)
def test_known_orders_never_change(name):
    """Changing one of these breaks every saved checkpoint."""
    build, field = PINNED[name]
    pipeline = build(fl.concat([numbered(size) for size in (700, 300, 2000)]))
    found = pipeline.read([0, 1, 2, 3, 299, 3000, 10**9])[field] % 10**6
    assert found.tolist() == EXPECTED[name]
