"""Ragged columns stay flat from shard to ``pad``, and everyone else sees arrays."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.testing import check_stage
from tests.support import assert_same, numbered, ranks, seeded, whole
from tests.support.plugins import claiming

pytestmark = pytest.mark.kernels

ROWS = [np.arange(n * 7 % 11, dtype=np.uint16) + n for n in range(300)]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return numbered(len(ROWS), tokens=ROWS).write(tmp_path_factory.mktemp("ragged"), 70)


def padded(rows, length=None, value=0):
    length = length or max(map(len, rows))
    margins = [[(0, length - len(row[:length]))] + [(0, 0)] * (row.ndim - 1) for row in rows]
    return np.stack(
        [np.pad(r[:length], m, constant_values=value) for r, m in zip(rows, margins, strict=True)]
    )


@seeded
@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=6),
    st.sampled_from([(), (3,), (0,), (2, 2)]),
    st.sampled_from(["?", "u1", "i8", "f2", "c16"]),
    st.none() | st.integers(1, 12),
)
def test_pad_agrees_with_numpy(lengths, inner, dtype, length):
    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 99, (each, *inner)).astype(dtype) for each in lengths]
    pipeline = fl.source([{"v": row} for row in rows])
    batch = whole(pipeline.apply("pad", field="v", length=length, value=1, truncate=True))
    assert_same(batch["v"], padded(rows, length, 1))
    assert_same(batch["v_length"], np.minimum(lengths, length or 99))


@pytest.mark.parametrize(
    ("world_size", "batch_size", "workers"), [(1, 1, 0), (1, 7, None), (3, 4, 2)]
)
def test_each_batch_is_padded_to_its_own_longest(shards, world_size, batch_size, workers):
    pipeline = shards.apply("pad", field="tokens").shuffle().apply("rename", tokens="x")
    for loader in ranks(pipeline, world_size, batch_size, workers=workers):
        for batch in [*loader, *loader]:
            assert list(batch) == [*pipeline[0], "__valid__"]
            rows = [ROWS[index] for index in batch["id"]]
            assert_same(batch["x"].numpy(), padded(rows))
            assert batch["tokens_length"].tolist() == list(map(len, rows))


def test_no_row_becomes_an_object_on_the_way_to_pad(shards, monkeypatch):
    monkeypatch.setattr(fl.Ragged, "__iter__", None)
    both = fl.mix([shards.balance(), shards.where("id", lambda ids: ids > 9)])
    pipeline = both.apply("rename", tokens="x").apply("one_hot", classes=3).apply("pad", field="x")
    batch = whole(pipeline)
    assert_same(batch["x"], padded([ROWS[index] for index in batch["id"]]))


def test_everyone_else_sees_arrays(shards, tmp_path):
    seen = []
    looking = shards.map_batch(lambda batch: seen.append(type(batch["tokens"])) or batch)
    whole(looking.apply("pad", field="tokens"))
    assert seen == [list]
    for column in (
        whole(shards)["tokens"],
        shards.column("tokens"),
        whole(shards.cache())["tokens"],
    ):
        assert type(column) is list
        assert_same(column, ROWS)
    assert_same(whole(shards.write(tmp_path))["tokens"], ROWS)
    assert_same(shards.read(np.array([1, 12]))["tokens"], np.stack([ROWS[1], ROWS[12]]))
    first = next(iter(shards.loader(3)))["tokens"]
    assert [(type(row), row.untyped_storage().nbytes()) for row in first] == [
        (torch.Tensor, row.nbytes) for row in ROWS[:3]
    ]


def test_a_sample_that_comes_twice_has_its_own_memory(shards):
    batch = shards.read(np.array([1, 1, 2]))
    batch["tokens"][0][:] = 0
    assert_same(batch["tokens"][1], ROWS[1])


def test_an_outside_stage_can_take_them_and_is_held_to_its_word(shards, plugin):
    def count(batch, keys):
        return {**batch, "n": batch["tokens"].shapes[:, 0]}

    def spoil(batch, keys):
        batch["tokens"].values[:] = 0
        return count(batch, keys)

    traits = {"feedline_takes_ragged": "tokens", "writes": "n"}
    plugin(
        stages={
            "count": lambda: claiming(count, **traits),
            "spoil": lambda: claiming(spoil, **traits),
        }
    )
    batch = whole(shards.apply("count"))
    assert (batch["n"].tolist(), type(batch["tokens"])) == (list(map(len, ROWS)), list)
    with pytest.raises(fl.SampleError, match="changed the field 'tokens'"):
        whole(shards.apply("spoil"))


def test_a_failure_comes_at_its_own_step(shards):
    rows = [*ROWS[:250], np.zeros(99, np.uint16), *ROWS[:9]]
    batches = iter(numbered(260, tokens=rows).apply("pad", field="tokens", length=20).loader(2))
    assert sum(len(next(batches)["id"]) for _ in range(125)) == 250
    with pytest.raises(fl.SampleError, match="sample 250.*longer than 20"):
        next(batches)


def test_a_model_is_never_run_before_its_step():
    calls = []
    loader = numbered(400).map_batch(lambda batch: calls.append(1) or batch).loader(2)
    assert [len(calls) for _ in loader] == list(range(1, 201))


def test_the_kit_holds_a_stage_to_its_way_through_several_steps(shards):
    def rank(batch, keys):
        return {**batch, "rank": np.arange(len(keys))}

    def across_steps(batch, keys, step_rows):
        return [
            {"rank": part} for part in np.split(np.arange(len(keys)), np.cumsum(step_rows)[:-1])
        ]

    check_stage("pad", shards, field="tokens")
    traits = {"thread_safe": True, "feedline_pure": True, "feedline_follows_batch": True}
    with pytest.raises(AssertionError, match="- steps: "):
        check_stage(lambda: claiming(rank, feedline_for_steps=across_steps, **traits), numbered(40))
