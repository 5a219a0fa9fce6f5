"""Draws by weight, by fitted weights, and in orders that the user lists."""

from collections import Counter

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from tests.support import epoch, numbered, seeded, with_noise

pytestmark = pytest.mark.kernels


def in_blocks(weights, count=3):
    pieces = np.array_split(np.arange(len(weights)), min(count, len(weights)))
    columns = ({"id": ids, "weight": np.asarray(weights, float)[ids]} for ids in pieces)
    return fl.concat(fl.source("arrays", data=each) for each in columns)


@seeded
@given(
    st.lists(st.sampled_from([0, 1e-9, 0.1, 1, 1, 2, 7.3]), min_size=1, max_size=150).filter(any),
    st.integers(1, 400),
    st.sampled_from([None, 1]),
    st.sampled_from([0, 1, 10**7]),
)
def test_each_sample_comes_its_expected_number_of_times_rounded(weights, size, window, number):
    drawn = in_blocks(weights).map(with_noise, writes="noise").sample("weight", size, window=window)
    counts = np.bincount(epoch(drawn, number), minlength=len(weights))
    expected = np.round(np.array(weights) / sum(weights) * size, 11)
    assert ((np.floor(expected) <= counts) & (counts <= np.ceil(expected))).all()
    noise = epoch(drawn, number, "noise") + epoch(drawn, number + 1, "noise")
    assert len(set(noise)) == 2 * size


@pytest.mark.parametrize("window", [None, 2])
def test_rounding_is_unbiased_and_follows_no_pattern(window):
    weights = np.random.default_rng(0).random(100) ** 2
    drawn = in_blocks(weights).sample(weights, 40, window=window)
    epochs = drawn.read(np.arange(40 * 2000))["id"].reshape(2000, 40)
    means = np.bincount(epochs.ravel(), minlength=100) / 2000
    np.testing.assert_allclose(means, weights / weights.sum() * 40, atol=0.045)
    halves = numbered(100).sample(np.ones(100), 50, window=window)
    assert len({frozenset(epoch(halves, number)) for number in range(50)}) == 50


@pytest.mark.parametrize("kind", [list, np.float32, np.uint8, torch.tensor])
def test_whole_repeat_factors_are_met_exactly(kind):
    factors = (np.arange(3000) % 7).tolist()
    drawn = numbered(3000).sample(kind(factors), sum(factors))
    assert np.bincount(epoch(drawn, 5)).tolist() == factors


def test_a_windowed_sample_keeps_each_lane_to_a_block_at_a_time():
    drawn = in_blocks(np.arange(1600) % 3, 16).sample("weight", window=1, lanes=2)
    for lane in np.reshape(epoch(drawn, 1), (-1, 2)).T:
        assert np.count_nonzero(np.diff(lane // 100)) <= 8


def test_a_state_is_held_to_the_weights():
    state = numbered(3).sample([1, 2, 3]).loader(1).state_dict()
    numbered(3).sample([2.0, 4.0, 6.0]).loader(1).load_state_dict(state)
    with pytest.raises(fl.CheckpointError, match="weights"):
        numbered(3).sample([1, 2, 4]).loader(1).load_state_dict(state)


def least_distance(shares, target, cap):
    """By Charnes and Cooper's linear program for a ratio."""
    size, count = shares.shape
    totals, slack = scipy.sparse.csr_array(shares.T), -scipy.sparse.eye(count)
    caps = [scipy.sparse.eye(size), None, np.full((size, 1), -cap)]
    upper = scipy.sparse.bmat([[totals, slack, None], [-totals, slack, None], caps])
    equal = [
        np.r_[shares.sum(axis=1), np.zeros(count), 0],
        np.r_[np.ones(size), np.zeros(count), -size],
    ]
    cost, bounds = (
        np.r_[np.zeros(size), np.full(count, 0.5), 0],
        np.r_[target, -target, np.zeros(size)],
    )
    return scipy.optimize.linprog(cost, upper, bounds, equal, [1, 0]).fun


@pytest.mark.parametrize("cap", [1, 3, None])
@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize(("count", "blending"), [(3, 0.3), (8, 3), (8, 30), (25, 3)])
def test_fitted_shares_are_near_a_linear_programs_and_are_delivered(count, blending, has_gaps, cap):
    rng, usual = np.random.default_rng(count), np.geomspace(1, 0.004, count)
    shares = rng.dirichlet(usual / usual.sum() * blending, 600).round(5).astype(np.float32)
    shares *= rng.uniform(0.05, 1, (600, 1)) if has_gaps else 1
    target = np.linspace(1, 2, count) * shares.any(axis=0)
    target /= target.sum()
    balanced = numbered(600, shares=shares).balance("shares", target, max_repeats=cap)
    expected = np.array(balanced.meta["expected_shares"])
    assert abs(expected - target).sum() / 2 < least_distance(shares, target, cap or 20) + 0.05
    delivered = balanced.read(np.arange(600 * 50))["shares"].sum(axis=0, dtype=float)
    np.testing.assert_allclose(delivered / delivered.sum(), expected, atol=0.005)
    assert max(Counter(epoch(balanced)).values()) <= (cap or 20)


def test_max_repeats_caps_plain_classes_and_shares_the_rest_evenly():
    labels = np.repeat(["a", "b", "c"], [900, 99, 1]).tolist()
    balanced = fl.source("arrays", data={"label": labels}).balance(max_repeats=20)
    expected = {"a": 0.49, "b": 0.49, "c": 0.02}
    assert balanced.meta["expected_shares"] == pytest.approx(expected, abs=0.02)
    assert balanced.column("label").count("c") == 20


def test_several_fields_balance_jointly():
    data = numbered(120, site=["x"] * 100 + ["y"] * 20)
    batch = data.balance(["site", "label"]).read(range(120))
    assert set(Counter(zip(batch["site"], batch["label"].tolist(), strict=True)).values()) == {20}
    batch = data.balance(["site", "label"], {("y", 2): 1, ("x", 0): 3}).read(range(120))
    pairs = Counter(zip(batch["site"], batch["label"].tolist(), strict=True))
    assert pairs == {("y", 2): 30, ("x", 0): 90}


def test_shares_balance_jointly_with_a_class():
    shares = np.tile([[0.9, 0.1], [0.9, 0.1], [0.9, 0.1], [0.2, 0.8]], (25, 1))
    data = numbered(100, site=np.arange(100) // 80, shares=shares).balance(["site", "shares"])
    expected = dict.fromkeys(["(0, 0)", "(0, 1)", "(1, 0)", "(1, 1)"], 0.25)
    assert data.meta["expected_shares"] == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize("name", [int, "abc".__getitem__])
def test_lists_of_labels_are_rows_of_booleans(name):
    has = np.random.default_rng(0).random((60, 3)) < [0.6, 0.2, 0.1]
    lists = [[name(label) for label in np.flatnonzero(row)] * 2 for row in has]
    data = numbered(60, has=has, lists=lists)
    assert epoch(data.balance("lists", background=0.2)) == epoch(
        data.balance("has", background=0.2)
    )


@pytest.mark.parametrize("scale", [True, 0.5])
def test_rows_with_no_class(scale, recwarn):
    rows = np.zeros((100, 2), bool)
    rows[:30, 0] = rows[25:40, 1] = True
    data = numbered(100, rows=rows * scale)
    assert max(epoch(data.balance("rows", background=0))) < 40
    assert sum(index >= 40 for index in epoch(data.balance("rows", background=0.25))) in (
        24,
        25,
        26,
    )
    assert not recwarn
    with pytest.raises(fl.UsageError, match=r"60 of 100 samples have no class.*background=0\.1"):
        data.balance("rows")
    assert epoch(data.balance(background=0.1)) == epoch(data.balance())
    assert not recwarn


def test_subset_gives_those_samples_in_that_order():
    data = numbered(10).map(with_noise)
    assert epoch(data.subset([7, 2, 5]), 3, "noise") == data.read([37, 32, 35])["noise"].tolist()
    assert len(set(epoch(data.subset([4, 4, 4]), 0, "noise"))) == 3
    assert (
        epoch(data.subset(np.arange(10) > 7)) == epoch(data.subset(torch.tensor([8, 9]))) == [8, 9]
    )
    first = epoch(data.shuffle())[:4]
    assert [epoch(data.shuffle().subset(range(4)), number) for number in (0, 1)] == [first] * 2
    assert in_blocks([1] * 9).subset([0, 1, 8, 7, 2]).blocks == [2, 2, 1]


def test_a_mask_of_integers_is_refused():
    with pytest.raises(fl.UsageError, match="For a mask, give booleans"):
        numbered(4).subset([0, 1, 1, 0])
    assert epoch(numbered(4).take(2).subset([0, 1, 1, 0])) == [0, 1, 1, 0]
    assert epoch(numbered(4).subset([0, 1, 1])) == [0, 1, 1]


def test_reorder_takes_a_torch_sampler():
    def batches(number, rng):
        order = torch.utils.data.RandomSampler(range(10), generator=torch.manual_seed(number))
        return torch.utils.data.BatchSampler(order, 4, drop_last=False)

    with torch.random.fork_rng():
        reordered = numbered(10).reorder(batches)
        for number in (0, 3):
            assert epoch(reordered, number) == [i for each in batches(number, None) for i in each]


def test_reorder_draws_anew_for_each_epoch_seed_and_repeat():
    data, draw = numbered(5).map(with_noise), lambda number, rng: rng.integers(5, size=(6, 5))
    orders = [epoch(data.reorder(draw, seed=seed), n) for seed in (0, 1) for n in (0, 1)]
    assert len(set(map(tuple, orders))) == 4
    assert len(set(data.reorder(draw).read(range(90))["noise"].tolist())) == 90


def test_an_epoch_of_another_length_is_an_error_that_is_not_skipped():
    loader = numbered(9).reorder(lambda number, rng: range(2 + number)).loader(2, on_error="skip")
    assert len(list(loader)) == 1
    with pytest.raises(fl.UsageError, match=r"epoch 1.* gave 3 indices.* must have 2"):
        list(loader)


@pytest.mark.parametrize(
    "before",
    [
        lambda p: p.map(with_noise).shuffle(),
        lambda p: p.shuffle().map(with_noise),
        lambda p: fl.mix([p.map(with_noise).balance(), p.map(with_noise)]),
        lambda p: p.redraw(lambda sample, rng: rng.random() < 0.5).map(with_noise),
        lambda p: p.map(with_noise).repeat_each(3),
    ],
)
def test_repeat_each_repeats_the_sample_and_not_its_augmentation(before):
    data = before(numbered(20))
    repeated = data.repeat_each(3)
    assert epoch(repeated, 2) == np.repeat(epoch(data, 2), 3).tolist()
    assert len(set(epoch(repeated, 2, "noise"))) == len(repeated)


def test_repeats_are_chosen_and_split_together():
    repeated = numbered(20).shuffle().repeat_each(2).where("label", lambda label: label == 1)
    assert Counter(epoch(repeated, 1)) == dict.fromkeys([3, 9, 15], 2)
    parts = numbered(20).repeat_each(3).split({"a": 0.5, "b": 0.5})
    assert not set(epoch(parts["a"])) & set(epoch(parts["b"]))
    with pytest.raises(fl.UsageError, match="would be alike.*after that step"):
        numbered(5).map(with_noise).redraw(lambda sample: True).repeat_each(2)
    assert len(numbered(5).map(lambda s, rng: s).redraw(lambda s: True).repeat_each(2)) == 10


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.sample([1, 2]), "2 weights for 4 samples"),
        (lambda p: p.sample([1, -1, 1, 1]), "cannot be negative"),
        (lambda p: p.sample(np.full(4, np.nan)), "finite"),
        (lambda p: p.sample("rows"), "weights in field 'rows' must be numbers"),
        (lambda p: p.shuffle().sample([1, 2, 3, 4]), "unclear which samples its weights mean"),
        (lambda p: p.balance().sample("id"), r"sample\(\) follows balance\(\)"),
        (lambda p: p.sample("id").split({"a": 1}), r"split\(\) follows sample\(\)"),
        (lambda p: p.balance("rows", background=1), "background must be a share"),
        (lambda p: p.balance("rows", background=0, max_repeats=1), "Raise that to 2"),
        (lambda p: p.balance("rows", background=0.9, max_repeats=1), "lower background="),
        (lambda p: p.balance("negative"), "finite and not negative"),
        (lambda p: p.balance("counts"), "make floats of them"),
        (lambda p: p.balance(["rows", "has"]), "only one field with several classes"),
        (lambda p: p.balance(np.ones(4)), r"by must be the name of a field.*sample\(\)"),
        (lambda p: p.balance(max_repeats=0), "max_repeats must be"),
        (lambda p: p.where(["id"], bool), "must be the name of a field"),
        (lambda p: p.column(0), "must be the name of a field"),
        (lambda p: p.subset([]), "no indices"),
        (lambda p: p.subset([0, 4]), "index 4, but the 4 samples count from 0 to 3"),
        (lambda p: p.subset([-1]), "index -1"),
        (lambda p: p.subset([0.5]), "whole numbers"),
        (lambda p: p.subset([True, False]), "whole numbers"),
        (lambda p: p.subset({1, 2}), "a set has none"),
        (lambda p: p.reorder([1, 2]), r"use subset\(\)"),
        (lambda p: p.reorder(lambda epoch: [0]), "raised TypeError"),
        (lambda p: p.reorder(lambda epoch, rng: [0], size=2), "must have 2"),
        (lambda p: p.reorder(lambda e, r: np.random.default_rng().integers(4, size=99)), "two"),
        (lambda p: p.shuffle().reorder(lambda epoch, rng: [0]), "unclear which samples"),
        (lambda p: p.repeat_each(0), "the k of repeat_each"),
    ],
)
def test_bad_arguments(build, message):
    rows = np.array([[0.5, 0.5], [0.1, 0], [0, 0], [0, 0]])
    data = numbered(4, rows=rows, negative=-rows, has=rows > 0, counts=np.full((4, 2), 2))
    with pytest.raises(fl.UsageError, match=message):
        build(data)
