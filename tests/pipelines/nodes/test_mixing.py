"""Rare parts mix as under a shuffle, and the weights of a mix may change."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.pipelines.ordering.phases import Phase, Phases
from tests.support import epoch, seeded

pytestmark = pytest.mark.kernels


def classes(count, each):
    return fl.source("arrays", data={"label": np.arange(count * each) % count})


def parts(count, size=100_000):
    ids = np.arange(size)
    return [fl.source("arrays", data={"part": ids * 0 + n, "id": ids}) for n in range(count)]


def meetings(labels):
    """For each pair of 1,000 classes, the number of batches of 256 that hold both."""
    batches = labels.reshape(-1, 256)
    holds = np.zeros((len(batches), 1000), np.float32)
    holds[np.arange(len(batches))[:, None], batches] = 1
    return (holds.T @ holds)[np.triu_indices(1000, 1)]


def test_classes_meet_as_they_do_under_a_shuffle():
    data, positions = classes(1000, 512), np.arange(256 * 4000)
    ours, plain = (meetings(p.read(positions)["label"]) for p in (data.balance(), data.shuffle()))
    assert ours.min() > 0
    np.testing.assert_allclose([ours.mean(), ours.std()], [plain.mean(), plain.std()], rtol=0.1)


@pytest.mark.parametrize("size", [256, None])
def test_seeds_give_other_classes_in_a_batch(size):
    data = classes(1000, 8)
    first, second = (set(data.balance(size=size, seed=s).read(range(256))["label"]) for s in (1, 2))
    assert len(first & second) < 100


@pytest.mark.slow
def test_each_of_1024_ranks_gets_every_class_at_its_share():
    balanced, steps = classes(1000, 64).balance(), np.arange(25_000) * 1024
    counts = np.array([np.bincount(balanced.read(steps + r)["label"]) for r in range(1024)])
    assert counts.min() > 0
    assert 0.9 < counts.var() / 25 < 1.1  # As for independent draws.


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 1])
def test_each_of_1024_ranks_gets_the_rare_part_at_its_share(window):
    both = [part.shuffle(window=window) for part in parts(2)]
    mixed = fl.mix(both, [255, 1], size=256_000).apply("select", fields="part")
    counts = mixed.read(np.arange(1024 * 6400))["part"].reshape(-1, 1024).sum(axis=0)
    assert counts.sum() == pytest.approx(25 * 1024, abs=20)
    assert counts.min() > 5
    assert counts.var() / 25 < 1.2


@pytest.mark.parametrize("weights", [[1] * 1000, [255, 1], [5000, 300, 300, 20, 1, 1]])
def test_each_epoch_keeps_its_exact_shares(weights):
    balanced = classes(len(weights), 3).balance(weights=weights, size=3 * sum(weights))
    for number in (0, 1, 10**9):
        assert np.bincount(epoch(balanced, number, "label")).tolist() == [3 * w for w in weights]


@pytest.mark.parametrize("each", [5, 40])
def test_any_two_samples_of_a_rare_class_follow_each_other_about_as_often(each):
    ids = np.arange(100 * each)
    balanced = fl.source("arrays", data={"id": ids, "label": ids // each}).balance()
    drawn = balanced.read(np.arange(400_000))["id"]
    drawn = drawn[np.argsort(drawn // each, kind="stable")] % each
    pairs = np.bincount(drawn[:-1] * each + drawn[1:]).reshape(each, each)
    others = pairs[~np.eye(each, dtype=bool)]
    assert np.abs(others - others.mean()).max() < 5 * np.sqrt(others.mean())


def test_a_rare_part_leaves_the_order_of_a_common_one_alone():
    batch = fl.mix(parts(3), [100_000, 1, 1]).read(np.arange(100_000))
    common = batch["id"][batch["part"] == 0]
    assert common.tolist() == list(range(len(common)))


def test_a_class_repeats_early_by_no_more_than_a_run():
    weights = 1 / np.arange(1, 301)
    mixed = fl.mix(parts(300, 20_000), weights).read(np.arange(100_000))
    for part in range(300):
        ids = mixed["id"][mixed["part"] == part]
        assert np.abs(ids - np.arange(len(ids))).max() <= 512


phases = st.lists(
    st.tuples(
        st.integers(1, 900),
        st.lists(st.sampled_from([0, 1, 1, 3, 40, 500]), min_size=4, max_size=4).filter(any),
        st.sampled_from([1, 1, 3, 8]),
    ),
    min_size=2,
    max_size=4,
)


@seeded
@given(phases, st.sampled_from([1, 7, 64, 333, 5000]), st.integers(0, 2**64 - 1))
def test_a_change_neither_skips_nor_repeats_a_draw_nor_alters_the_past(given, size, key):
    starts = np.cumsum([0] + [length for length, _, _ in given]).tolist()
    made = [Phase(s, np.array(w, float), n) for s, (_, w, n) in zip(starts, given, strict=False)]
    last = Phase(starts[-1], np.ones(4), 1)
    schedule = Phases([*made, last], size, key)
    picks, draws = schedule.choose(np.arange(starts[-1] + 25_000))
    assert len(set(zip(picks.tolist(), draws.tolist(), strict=True))) == len(picks)
    for part in range(4):
        assert np.isin(np.arange(5500), draws[picks == part]).all()
    for count, phase in enumerate(made, 1):
        past = np.arange(starts[count])
        shorter = Phases(made[:count], size, key).choose(past)
        np.testing.assert_array_equal(shorter, (picks[past], draws[past]))
        assert phase.weights[picks[phase.start : starts[count]]].all()
        stops = [draws[past][picks[past] == part].max(initial=-1) + 1 for part in range(4)]
        assert schedule.used_before(len(past)).stops.tolist() == stops


def test_weights_change_at_their_position():
    mixed = fl.mix(parts(2), {0: [9, 1], 640: [1, 9], "1_500": [1, 0]}, size=1000)
    picks = mixed.read(np.arange(3000))["part"]
    assert [picks[:640].sum(), picks[640:1000].sum(), picks[1500:].sum()] == [64, 324, 0]
    assert "weights={0: [9.0, 1.0], 640: [1.0, 9.0], 1500: [1.0, 0.0]}" in repr(mixed)


def state_at(pipeline, position):
    loader = pipeline.loader(position)
    next(iter(loader))
    return json.loads(json.dumps(loader.state_dict()))


def with_draws(sample, rng):
    return {**sample, "draw": int(rng.integers(2**62))}


@pytest.mark.parametrize("window", [None, 1])
@pytest.mark.parametrize("first", [[9, 1, 0], [0, 255, 1]])
def test_a_running_job_takes_new_weights(first, window):
    shared = [part.shuffle(window=window).map(with_draws) for part in parts(1, 5000) * 3]
    old, new = fl.mix(shared, first), fl.mix(shared, {0: first, 333: [1, 2, 3]})
    loader = new.loader(100)
    loader.load_state_dict(state_at(old, 333))
    seen = old.read(range(333))["draw"].tolist() + next(iter(loader))["draw"].tolist()
    assert seen == new.read(range(433))["draw"].tolist()
    assert len(set(seen)) == 433


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        ([9, 1], [1, 9], r"position 0 its mix\(\) had \[9, 1\], where this one has \[1, 9\]"),
        ([9, 1], {0: [9, 1], 99: [1, 9]}, r"position 99 .* has \[1, 9\].* from position 100 on"),
        ({0: [9, 1], 50: [1, 1]}, [9, 1], r"position 50 its mix\(\) had \[1, 1\]"),
        ({0: [9, 1], 50: [1, 1]}, {0: [9, 1], 60: [1, 1]}, "position 50"),
    ],
)
def test_a_mismatch_names_the_weights(saved, loaded, message):
    with pytest.raises(fl.CheckpointError, match=message):
        fl.mix(parts(2), loaded).loader(1).load_state_dict(state_at(fl.mix(parts(2), saved), 100))


@pytest.mark.parametrize(
    ("after", "earliest"),
    [
        (lambda p: p.map(with_draws).repeat(2), 100),
        (lambda p: p.shuffle(), 1000),
        (lambda p: p.take(500), 100),
        (lambda p: fl.mix([p, parts(1)[0]], [1, 0]), 128),
    ],
)
def test_later_steps_decide_how_far_a_mix_has_been_read(after, earliest):
    def build(weights):
        return after(fl.mix(parts(2), weights, size=1000))

    state = state_at(build({0: [9, 1], 5000: [1, 1]}), 100)
    loader = build({0: [18, 2], earliest: [1, 9]}).loader(1)
    loader.load_state_dict(state)
    assert loader.state_dict()["position"] == 100
    with pytest.raises(fl.CheckpointError, match="other weights"):
        build({0: [9, 1], earliest - 30: [1, 9]}).loader(1).load_state_dict(state)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({5: [1, 1]}, "one list for position 0"),
        ({0: [1, 1], "0": [1, 2]}, "one list for position 0"),
        ({0: [1, 1], -5: [1, 2]}, "a position in weights"),
        ({0: [1, 1], 5: [1]}, "1 weights for 2 pipelines"),
        ({0: [1, 1], 5: [0, 0]}, "all zero"),
        ({0: 9, 1: 1}, "a list of numbers, in order"),
    ],
)
def test_bad_changes(weights, message):
    with pytest.raises(fl.UsageError, match=message):
        fl.mix(parts(2), weights)
