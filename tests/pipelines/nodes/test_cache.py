import pickle

import numpy as np
import pytest

import feedline as fl
from tests.support import assert_same, epoch, numbered, whole, with_noise

pytestmark = pytest.mark.kernels

RNG = np.random.default_rng(0)
SIZE = 150


def mixed_forms():
    rows = RNG.integers(0, 256, (SIZE, 40_001), np.uint8)
    rows[::3], rows[1::6] = 7, np.arange(40_001) % 5
    rows[::6, [1, 129, 257, 20_000, 40_000]] = 200
    rows[::12, 5] = 3
    return rows


@pytest.mark.parametrize(
    "column",
    [
        mixed_forms(),
        RNG.normal(size=(SIZE, 3, 50)).astype(np.float32),
        RNG.random((SIZE, 2000)) < 0.01,
        np.arange(SIZE) ** 8 * (-1) ** np.arange(SIZE),
        np.arange(SIZE, dtype=np.uint64) << np.uint64(56),
        np.zeros((SIZE, 0)),
        [f"word {index} " * index for index in range(SIZE)],
        [{"index": [index]} for index in range(SIZE)],
        [np.full(200 + index // 100, index) for index in range(SIZE)],
    ],
)
def test_any_column_comes_back_exactly(column):
    source = numbered(SIZE, value=column)
    cached, order = source.cache(), RNG.integers(0, 3 * SIZE, 200)
    for pipeline in (cached, pickle.loads(pickle.dumps(cached))):
        assert_same(pipeline.read(order), source.read(order))
    assert_same(cached.column("value"), source.column("value"))


def test_what_comes_before_runs_no_more():
    calls = []
    cached = numbered(100).map(lambda sample: calls.append(1) or sample).cache()
    calls.clear()
    cached.read([0])["id"][0] = 99
    assert sorted(epoch(cached.shuffle())) == list(range(100))
    assert len(list(cached.balance().loader(10, workers=2))) == 10
    assert not calls


def test_caching_changes_no_order_and_no_draw(tmp_path):
    def rest(pipeline):
        return pipeline.shuffle().map(with_noise)

    assert_same(whole(rest(numbered(50).cache()).write(tmp_path)), whole(rest(numbered(50))))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda p: p.shuffle(), r"shuffle\(\)"),
        (lambda p: p.balance(), r"balance\(\)"),
        (lambda p: p.map(with_noise), r"the random map\(with_noise\)"),
        (lambda p: p.map(lambda s: {"x": np.random.random()}), "code that changes the field 'x'"),
        (lambda p: p.apply("seldom"), "code that changes the field 'id'"),
    ],
)
def test_randomness_is_refused(plugin, build, cause):
    def seldom(batch, keys):
        return {"id": np.where(batch["id"] == 400, keys % 1000, batch["id"])}

    plugin(stages={"seldom": lambda: seldom})
    with pytest.raises(fl.UsageError, match=f"cache.. follows {cause}.*Put cache.. before"):
        build(numbered(500)).cache()


def test_the_budget():
    with pytest.raises(fl.UsageError, match=r"need about 26\d\.\d TB.*budget is 2.0 GB"):
        fl.source("gaussian", size=10**12).cache(budget="2GB")
    with pytest.raises(fl.UsageError, match="number of bytes"):
        numbered(3).cache(budget="lots")
    compressible = numbered(100, x=np.tile(np.arange(100.0), (100, 100)))
    assert len(compressible.cache(budget="100kB")) == 100


def test_padding_to_the_longest_is_not_frozen():
    with pytest.raises(fl.UsageError, match="follows the batch"):
        numbered(2, words=[[1], [2, 3]]).apply("pad", field="words").cache()


def test_a_bad_sample_before_a_batch_function_is_an_error_and_shifts_no_rows():
    def fails_once(sample):
        return sample | {"inverse": 1 / (int(sample["id"]) - 50)}

    with pytest.raises(fl.SampleError, match="position 50"):
        numbered(100).map(fails_once).map_batch(lambda batch: batch).cache()
