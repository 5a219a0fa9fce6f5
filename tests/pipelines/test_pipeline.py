"""The stages other than shuffle and balance."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from tests.support import assert_same, epoch, numbered, seeded, with_noise


def test_a_pipeline_is_a_printable_sequence():
    base = numbered(5)
    shuffled = base.shuffle(seed=2).take(3)
    steps = "source('arrays').shuffle(seed=2).take(3)"
    assert repr(shuffled) == f"<Pipeline of 3 samples ({', '.join(shuffled[0])}): {steps}>"
    assert [sample["id"] for sample in base] == [0, 1, 2, 3, 4]
    assert base[-1]["id"] == 4
    assert base.read([7, 0])["id"].tolist() == [2, 0]
    assert base.read([])["id"].shape == (0,)
    with pytest.raises(IndexError):
        base[5]
    with pytest.raises(fl.UsageError, match="none negative"):
        base.read([-1])


def test_take_and_repeat():
    shuffled = numbered(10).shuffle()
    assert epoch(shuffled.take(4), 3) == epoch(shuffled, 3)[:4]
    assert epoch(shuffled.repeat(2), 1) == epoch(shuffled, 2) + epoch(shuffled, 3)
    assert len(shuffled.take(99)) == 10


def test_concat_gives_each_sample_once():
    left, right = numbered(3).shuffle(), numbered(4)
    assert epoch(fl.concat([left, right]), 2) == epoch(left, 2) + epoch(right, 2)


def test_mix_is_exact_and_cycles_short_parts():
    parts = [numbered(size, part=np.full(size, size)) for size in (1000, 10, 7)]
    mixed = fl.mix(parts, weights=[3, 1, 0], size=400)
    batch = mixed.read(np.arange(800))
    drawn = Counter(zip(batch["part"].tolist(), batch["id"].tolist(), strict=True))
    assert drawn == {(1000, i): 1 for i in range(600)} | {(10, i): 20 for i in range(10)}
    assert len(fl.mix(parts)) == 1017


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fl.mix([]), "one or more pipelines"),
        (lambda: fl.mix([numbered(2)], [1, 2]), "2 weights for 1"),
        (lambda: fl.mix([numbered(2)], [-1]), "negative"),
        (lambda: fl.mix([numbered(2), numbered(2)], {0: 9, 1: 1}), "not a dict"),
        (lambda: list(fl.concat([numbered(2), numbered(2, x=[1, 2])])), "same fields"),
    ],
)
def test_bad_combinations(build, message):
    with pytest.raises(fl.UsageError, match=message):
        build()


@seeded
@given(st.integers(3, 200), st.integers(0, 9), st.sampled_from([None, "label"]))
def test_split_parts_are_disjoint_complete_and_fixed(size, seed, stratify):
    fractions = {"train": 0.7, "valid": 0.2, "test": 0.1}
    parts = numbered(size).split(fractions, seed=seed, stratify=stratify)
    assert sorted(i for part in parts.values() for i in epoch(part)) == list(range(size))
    for name, part in parts.items():
        assert abs(len(part) - size * fractions[name]) <= 2
        assert sorted(epoch(part.shuffle(), 5)) == epoch(part)


def test_split_stratifies():
    valid = numbered(1200, 6).split({"train": 0.9, "valid": 0.1}, stratify="label")["valid"]
    assert Counter(epoch(valid, 0, "label")) == {0: 70, 1: 10, 2: 10, 3: 10, 4: 10, 5: 10}


def test_split_keeps_groups_whole():
    parts = numbered(100, owner=np.arange(100) // 5).split({"a": 0.5, "b": 0.5}, group="owner")
    left, right = (set(epoch(part, 0, "owner")) for part in parts.values())
    assert (len(left), len(right), left & right) == (10, 10, set())


def test_copies_in_shards_stay_together(tmp_path):
    copies = numbered(40).map(with_noise).balance(size=300).write(tmp_path / "first", 70)
    again = copies.shuffle().write(tmp_path / "second")
    for shards in (copies, again):
        left, right = (set(epoch(part)) for part in shards.split({"a": 0.5, "b": 0.5}).values())
        assert not left & right
    left, right = (set(epoch(p)) for p in copies.split({"a": 0.5, "b": 0.5}, group=False).values())
    assert left & right


@pytest.mark.parametrize("stage", ["shuffle", "balance"])
def test_split_after_reordering_is_refused(stage):
    with pytest.raises(fl.UsageError, match=rf"follows {stage}\(\).*Split first"):
        getattr(numbered(10), stage)().map(with_noise).split({"a": 0.5, "b": 0.5})


@pytest.mark.parametrize(
    ("fractions", "message"),
    [({"a": 0.5, "b": 0.6}, "add up to 1.1"), ({"a": 1, "b": 0}, "'b' would be empty")],
)
def test_bad_fractions(fractions, message):
    with pytest.raises(fl.UsageError, match=message):
        numbered(10).split(fractions)


@pytest.mark.parametrize(
    ("chain", "copies"),
    [
        (lambda p: p, 1),
        (lambda p: p.shuffle(), 1),
        (lambda p: p.shuffle(window=1).map(with_noise).shuffle(), 1),
        (lambda p: p.shuffle().repeat(2), 2),
        (lambda p: fl.concat([p.shuffle(), p]).shuffle(), 2),
    ],
)
def test_where_is_exact_in_every_epoch(chain, copies):
    chosen = chain(numbered(40)).where("label", lambda label: label == 1)
    expected = [sample["id"] for sample in numbered(40) if sample["label"] == 1]
    for number in range(3):
        assert sorted(epoch(chosen, number)) == sorted(expected * copies)


def test_where_after_shuffle_stays_shuffled():
    chosen = numbered(40).shuffle().where("id", lambda ids: ids < 30)
    assert epoch(chosen, 0) != epoch(chosen, 1)


def test_subsets_keep_blocks(tmp_path):
    shards = numbered(30).write(tmp_path, 10)
    assert shards.where("id", lambda ids: (ids < 4) | (ids > 22)).blocks == [4, 7]
    part = shards.split({"a": 0.5, "b": 0.5})["a"]
    assert part.blocks == np.bincount(np.array(epoch(part)) // 10).tolist()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.where("label", lambda label: label > 9), "matches none"),
        (lambda p: p.where("label", lambda label: True), "one boolean a sample"),
        (lambda p: p.where("label", lambda label: label in (1, 2)), "whole column"),
        (lambda p: p.where("label", 1), "takes a function"),
        (lambda p: p.balance().where("id", lambda i: i > 0), r"follows balance\(\)"),
        (lambda p: p.shuffle().take(3).where("id", lambda i: i > 0), r"use split\(\)"),
    ],
)
def test_bad_where(build, message):
    with pytest.raises(fl.UsageError, match=message):
        build(numbered(10))


def test_redraw_keeps_the_accepted_and_replaces_the_rest_evenly():
    drawn = np.array(epoch(numbered(20).repeat(300).redraw(lambda sample: sample["id"] < 5)))
    drawn = drawn.reshape(300, 20)
    assert (drawn[:, :5] == np.arange(5)).all()
    np.testing.assert_allclose(np.bincount(drawn[:, 5:].ravel()), [900] * 5, rtol=0.1)


def test_redraw_has_a_cap():
    with pytest.raises(fl.SampleError, match="rejected 7 samples in a row"):
        numbered(5).redraw(lambda sample: False, max_tries=7)[0]


def test_map_batch_gets_one_key_a_row():
    keyed = numbered(9).map_batch(lambda batch, keys: {**batch, "key": keys})
    keys = keyed.read(np.arange(9))["key"]
    assert keys.dtype == np.uint64
    assert keys.tolist() == [keyed[index]["key"] for index in range(9)]


def test_a_map_that_works_in_place_harms_no_source():
    class Holder:
        rows = np.zeros((3, 2))

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return {"x": self.rows[index]}

    def bump(sample):
        sample["x"] += 1
        return sample

    for source in (fl.source(Holder()), fl.source("arrays", data={"x": Holder.rows})):
        assert_same(source.map(bump).read([0, 0, 3])["x"], np.ones((3, 2)))
    assert not Holder.rows.any()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.map(lambda sample: None), "return statement missing"),
        (lambda p: p.map_batch(lambda batch: {"id": batch["id"][:0]}), "Keep the row count"),
        (lambda p: p.map(lambda s: {**s, "label": 9}, writes="id"), "changed the field 'label'"),
        (lambda p: p.map(lambda s: {f"f{s['id']}": 1}), "same fields"),
    ],
)
def test_stages_that_break_the_contract(build, message):
    with pytest.raises(fl.SampleError, match=message):
        list(build(numbered(4)))


def test_a_torch_dataset_is_a_source():
    dataset = torch.utils.data.TensorDataset(torch.eye(3), torch.arange(3))
    batch = fl.source(dataset, fields=["x", "label"]).read([2, 0])
    assert_same(batch, {"x": np.eye(3, dtype=np.float32)[[2, 0]], "label": np.array([2, 0])})
    with pytest.raises(fl.FeedlineError, match="fields="):
        fl.source(dataset)[0]


def test_an_empty_source_is_refused():
    for build in (lambda: fl.source([]), lambda: fl.source("gaussian", size=0)):
        with pytest.raises(fl.UsageError, match="is empty"):
            build()


def test_a_source_may_name_the_field_that_split_keeps_together():
    class Overlapping(list):
        split_group = "scene"

    source = fl.source(Overlapping({"scene": f"s{n // 5}"} for n in range(50)))
    left, right = (
        {s["scene"] for s in part} for part in source.split({"a": 0.6, "b": 0.4}).values()
    )
    assert (len(left), len(right), left & right) == (6, 4, set())


@pytest.mark.parametrize(
    "order", [lambda p: p, lambda p: p.balance(window=1), lambda p: p.shuffle()]
)
def test_redraw_makes_no_twins(order):
    drawn = order(numbered(300).map(with_noise, writes="noise"))
    drawn = drawn.redraw(lambda sample: sample["id"] % 10 == 0)
    assert len({*epoch(drawn, 0, "noise"), *epoch(drawn, 1, "noise")}) == 600


def test_redraw_augments_each_attempt_afresh():
    rare = numbered(2).map(with_noise).redraw(lambda sample: sample["noise"] % 20 == 0)
    assert not (rare.read(np.arange(40))["noise"] % 20).any()


def test_sibling_subsets_of_a_shuffle_share_no_draws():
    noisy = numbered(100).shuffle().map(with_noise, writes="noise")
    even, odd = (noisy.where("id", lambda ids, rest=rest: ids % 2 == rest) for rest in (0, 1))
    assert not {*epoch(even, 0, "noise")} & {*epoch(odd, 0, "noise")}
    assert [number + 1 for number in epoch(even)] != epoch(odd)


def test_where_keeps_the_draws_beneath_a_shuffle():
    noisy = numbered(20).map(with_noise, writes="noise")
    kept = noisy.shuffle().where("id", lambda ids: ids < 10)
    assert sorted(epoch(kept, 0, "noise")) == sorted(epoch(noisy, 0, "noise")[:10])


def test_large_integers_are_never_rounded_by_their_neighbours():
    large = 2**60 + 1
    parts = [numbered(1, n=np.array([large], dtype)) for dtype in (np.int64, np.uint64)]
    assert [int(n) for n in fl.concat(parts).read([0, 1])["n"]] == [large, large]
    assert fl.source([{"n": large}, {"n": 0.5}]).read([0, 1])["n"] == [large, 0.5]


def test_a_datasets_own_helpers_are_not_taken_for_ours():
    class Own(torch.utils.data.Dataset):
        block_bytes = extra_columns = read_encoded = 5

        def __len__(self):
            return 4

        def open(self, name):
            return int(name)

        def read(self, number):
            return {"id": number}

        def __getitem__(self, index):
            return {"id": 100 * self.read(index)["id"]}

    class Batched(Own):
        def read(self, indices):
            return {"id": -indices}

    assert next(iter(fl.source(Own()).loader(4)))["id"].tolist() == [0, 100, 200, 300]
    assert epoch(fl.source(Batched())) == [0, -1, -2, -3]


@pytest.mark.parametrize("what", ["gaussian", [{"x": 1, "label": 0}]])
def test_fields_is_not_ignored_for_samples_that_have_names(what):
    with pytest.raises(fl.FeedlineError, match="select"):
        fl.source(what, fields=["label"])[0]


def test_arguments_for_what_is_a_pipeline_already_are_refused():
    data = fl.source("gaussian", size=4)
    with pytest.raises(fl.UsageError, match="no use for fields"):
        fl.source(data, fields="x")
    assert fl.source(data) is data
